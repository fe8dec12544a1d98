"""Two studies with the same plan and real processes. One is left in peace, and the other is not."""

import json
import signal
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from fedct.federation.roster import invite_site
from fedct.federation.server_status import server_status
from fedct.federation.study import Event
from fedct.storage.model_file import load_model
from fedct.tracking import open_store
from tests.federation.machines import Machine, free_address, wait_for
from tests.federation.relay import Relay

ROUNDS = 6
# Both the server's optimiser and the sites' have a state to lose.
STUDY = f"{{methods: corediff, preset: tiny, rounds: {ROUNDS}, min_sites: 2, strategy: nesterov}}"
START = ("server", "start", "--config", "study.yaml", "--exit-when-done")


@pytest.fixture(scope="module")
def studies(tmp_path_factory, scans, with_empty_store):
    folder = tmp_path_factory.mktemp("resume")
    with ExitStack() as stack:

        def set_up(name):
            """mayo calls through a relay. Every round needs it, so a held upload keeps the round open."""
            server, mayo, ucsf = (stack.enter_context(Machine(folder / name / n)) for n in ("s", "m", "u"))
            address = free_address()
            relay = stack.enter_context(closing(Relay(address)))
            with_empty_store(server.home)
            (server.folder / "study.yaml").write_text(STUDY)
            invite_site("ucsf", ucsf.folder / "invite", address=address, home=server.home)
            invite_site("mayo", mayo.folder / "invite", address=relay.address, home=server.home)
            return server, mayo, ucsf, relay

        def join(machine, name):
            words = ("--site", name, "--invite", "invite", "--data", scans, "--min-patients", 1)
            return machine.start("client", "join", *words)

        def kill(process):
            process.kill()
            process.wait()

        def pass_round(number):
            wait_for(lambda: relay.held).pop().set()
            wait_for(lambda: server_status(home=server.home)["round"] == number)

        calm = set_up("calm")[:3]
        calm_processes = [calm[0].start(*START), join(calm[1], "mayo"), join(calm[2], "ucsf")]
        server, mayo, ucsf, relay = set_up("stormy")
        relay.holding = True
        serving, at_mayo, at_ucsf = server.start(*START), join(mayo, "mayo"), join(ucsf, "ucsf")
        wait_for(lambda: relay.held).pop().set()

        wait_for(lambda: f"Round 2/{ROUNDS}: training" in mayo.log)
        kill(at_mayo)  # in the middle of training
        relay.cut()
        at_mayo = join(mayo, "mayo")
        pass_round(2)

        wait_for(lambda: relay.held)
        kill(at_mayo)  # in the middle of an upload
        relay.cut()
        at_mayo = join(mayo, "mayo")
        pass_round(3)

        wait_for(lambda: relay.held and not server_status(home=server.home)["sites"]["ucsf"]["awaited"])
        kill(serving)  # with one update in hand, and half of the other
        relay.cut()
        serving = server.start(*START)
        pass_round(4)

        wait_for(lambda: relay.held)
        relay.down, complaints = True, mayo.log.count("the link broke")
        relay.cut()
        wait_for(lambda: mayo.log.count("the link broke") > complaints)
        at_ucsf.send_signal(signal.SIGINT)
        ucsf.finish(at_ucsf, exit_code=1)
        at_ucsf = ucsf.start("client", "join", "--site", "ucsf")
        relay.down = relay.holding = False

        processes = [serving, at_mayo, at_ucsf, *calm_processes]
        for machine, process in zip([server, mayo, ucsf, *calm], processes, strict=True):
            machine.finish(process)
        yield SimpleNamespace(calm=calm[0], server=server, mayo=mayo, ucsf=ucsf)


def test_kills_and_a_cut_link_leave_the_model_as_it_would_have_been(studies):
    name = "server/studies/001/corediff.safetensors"
    final = load_model(studies.calm.home / name).id
    assert load_model(studies.server.home / name).id == final
    assert load_model(studies.mayo.home / "sites/mayo/models/corediff.safetensors").id == final


def test_no_round_is_counted_or_logged_twice(studies):
    events = Event.read_journal(studies.server.home / "server/studies/001/history.jsonl")
    rounds = [(event.step, event.sites) for event in events if event.kind == "round"]
    assert rounds == [(step, ("mayo", "ucsf")) for step in range(ROUNDS)]
    client, experiment = open_store(studies.server.home / "server/mlflow.db")
    runs = {run.info.run_name: run.info.run_id for run in client.search_runs([experiment])}
    assert len(client.search_runs([experiment])) == 3 and runs.keys() == {"mayo", "ucsf", "study 001"}
    steps = [metric.step for metric in client.get_metric_history(runs["mayo"], "corediff/psnr")]
    assert sorted(steps) == list(range(ROUNDS + 1))


def test_a_repeated_round_is_answered_with_the_stored_update(studies):
    for name, repeated in (("mayo", {3, 4}), ("ucsf", {4})):
        site = getattr(studies, name)
        lines = map(json.loads, (site.home / f"sites/{name}/sent.jsonl").read_text().splitlines())
        sent = [(one["fields"]["update"]["round"], one["sha256"]) for one in lines if one["kind"] == "update"]
        assert {update[0] for update in sent if sent.count(update) > 1} >= repeated
        assert len(set(sent)) == ROUNDS and site.log.count(": trained corediff") <= ROUNDS
