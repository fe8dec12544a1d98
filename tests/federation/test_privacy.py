"""Private sites in a study: with real processes, and against a coordinator whose messages a test writes."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fedct.core.hardware import CPU
from fedct.errors import FedctError, InputError
from fedct.federation import site_privacy
from fedct.federation.client import join_study
from fedct.federation.envelope import Envelope
from fedct.federation.messages import Welcome
from fedct.federation.roster import invite_site
from fedct.federation.server_status import server_status
from fedct.federation.site_policy import SitePolicy
from fedct.federation.site_state import SiteState
from fedct.federation.site_worker import SiteWorker
from fedct.federation.weights import flatten
from fedct.privacy.settings import PrivacySettings
from fedct.progress import silent
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import load_model
from fedct.storage.privacy_ledger import Ledgers
from fedct.tracking import open_store
from fedct.workflows.site_data import DataSettings, load_site_data
from tests.federation.machines import Machine, by, free_address, wait_for
from tests.federation.test_policy import RECIPE, reply, task
from tests.privacy.oracle import outside_epsilon

STEPS = "steps: 30, sample_rate: 0.5, directions: 8"
SITES = {
    "mayo": f"privacy: {{{STEPS}, weight: 7}}",
    "ucsf": f"privacy: {{{STEPS}, noise_multiplier: 1.2}}",  # enough for half of the rounds
    "open": "min_patients: 1",
}


@pytest.fixture(scope="module")
def study(tmp_path_factory, scans, with_empty_store, with_public_base):
    """Six rounds. mayo is killed in the fourth, ucsf runs out of budget, and one site has no privacy."""
    folder, address = tmp_path_factory.mktemp("private"), free_address()
    with ExitStack() as stack:
        server, *sites = (stack.enter_context(Machine(folder / name)) for name in ("server", *SITES))
        with_empty_store(server.home)
        for machine in (server, *sites):
            with_public_base(machine.home)
        for site, (name, settings) in zip(sites, SITES.items(), strict=True):
            invite_site(name, site.folder / "invite", address=address, home=server.home)
            (site.folder / "site.yaml").write_text(settings)

        def join(site):
            name = site.folder.name
            words = ("--site", name, "--invite", "invite", "--data", scans, "--config", "site.yaml")
            return site.start("client", "join", *words, *(() if name == "open" else ("--epsilon", 8)))

        words = (
            "--preset",
            "tiny",
            "--method",
            "corediff",
            "--rounds",
            6,
            "--min-sites",
            3,
            "--address",
            address,
        )
        processes = [server.start("server", "start", *words, "--exit-when-done"), *map(join, sites)]
        wait_for(lambda: "Round 4/6: training" in sites[0].log or processes[1].poll())
        processes[1].kill(), processes[1].wait()
        processes[1] = join(sites[0])
        for machine, process in zip((server, *sites), processes, strict=True):
            machine.finish(process)
        yield SimpleNamespace(server=server, **dict(zip(SITES, sites, strict=True)))


def charges(machine):
    return Ledgers(SiteFolder.named(machine.folder.name, machine.home)).read("default").charges


def test_three_rounds_a_kill_and_three_more_cost_the_epsilon_of_six(study):
    paid = charges(study.mayo)
    assert [(one.noise_multiplier, one.steps) for one in paid] == [(paid[0].noise_multiplier, 5)] * 6
    status = study.mayo.run("client", "status")
    assert status["epsilon"] == pytest.approx(
        outside_epsilon([(paid[0].noise_multiplier, 0.5, 30)]), rel=0.02
    )
    assert 7.95 < status["epsilon"] <= 8 and (status["delta"], status["unit"]) == (1e-5, "patient")


def test_a_site_stops_at_its_budget_and_still_gets_the_model_that_the_others_finish(study):
    status, paid = server_status(home=study.server.home), len(charges(study.ucsf))
    assert 0 < paid < 6 and outside_epsilon([(1.2, 0.5, 5 * paid)]) <= 8 < outside_epsilon(
        [(1.2, 0.5, 5 * paid + 5)]
    )
    assert [status["sites"][name]["rounds"] for name in SITES] == [6, paid, 6]
    assert status["sites"]["ucsf"]["fault"] == "has spent its privacy budget"
    assert not status["sites"]["mayo"]["faults"] and not status["sites"]["open"]["faults"]
    final = load_model(Path(status["model"]))
    assert load_model(study.ucsf.home / "sites/ucsf/models/corediff.safetensors").id == final.id
    assert final.provenance["initial_model"] == load_model(next(study.server.home.glob("bases/core*"))).id


def test_no_loss_score_or_count_leaves_a_private_site(study):
    for name, weight in (("mayo", 7), ("ucsf", None)):
        lines = (getattr(study, name).home / "sites" / name / "sent.jsonl").read_text().splitlines()
        sent = [json.loads(line)["fields"] for line in lines]
        updates = [one["update"] for one in sent if "update" in one]
        assert not any("scores" in one for one in sent) and updates
        assert {one.get("training_slices") for one in updates} == {weight}
        assert {key for one in updates for key in one} <= {
            "study",
            "round",
            "layout_sha256",
            "privacy",
            "training_slices",
        }


def test_mlflow_shows_epsilon_delta_and_the_unit(study):
    client, experiment = open_store(study.server.home / "server/mlflow.db")
    runs = [run for run in client.search_runs([experiment]) if "corediff/epsilon" in run.data.metrics]
    assert len(runs) == 2
    for run in runs:
        assert 0 < run.data.metrics["corediff/epsilon"] <= 8 and run.data.metrics["corediff/delta"] == 1e-5
        assert run.data.tags["privacy_unit"] == "patient" and "corediff/psnr" not in run.data.metrics


def test_a_site_that_had_privacy_goes_on_neither_without_it_nor_without_its_ledger(study, tmp_path):
    home = shutil.copytree(study.mayo.home, tmp_path / "copy")
    (plain := tmp_path / "site.yaml").write_text("min_steps: 10")
    with pytest.raises(InputError, match="void its guarantee"):
        join_study("mayo", config=plain, home=home)
    shutil.rmtree(home / "sites/mayo/ledgers")
    for _ in range(2):
        with pytest.raises(FedctError, match="is missing"):
            join_study("mayo", home=home)
        (home / "sites/mayo/cohorts.json").unlink(missing_ok=True)


@pytest.fixture
def site(scans, home, with_public_base):
    """Each call is a fresh start of the same site, greeted for a study of three rounds."""
    with_public_base(home)
    state = SiteState(SiteFolder.named("mayo"))

    def start(privacy=PrivacySettings(8, steps=6, sample_rate=1, directions=4), max_epsilon=None, study="a1"):  # noqa: B008
        def load(degradation):
            return load_site_data(scans, DataSettings(), degradation, private=True)

        worker = SiteWorker(state, SitePolicy(privacy=privacy), load, CPU, silent)
        recipes, rounds = {"corediff": asdict(RECIPE)}, {"corediff": (1, 3)}
        worker.prepare(
            Welcome(authority="", recipes=recipes, study=study, rounds=rounds, max_epsilon=max_epsilon)
        )
        return worker

    return SimpleNamespace(
        start=start, state=state, charges=lambda: Ledgers(state.folder).read("default").charges
    )


def test_an_update_cannot_leave_before_the_ledger_has_it_and_is_paid_for_once(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(site_privacy.StudyPrivacy, "pay", lambda *_: open("/"))  # noqa: PTH123, SIM115
        answer = site.start().handle(task())
    assert reply(answer).failure == "failed" and answer.values is None and not site.charges()
    first, again = site.start().handle(task()), site.start().handle(task())
    assert torch.equal(first.values, again.values) and len(site.charges()) == 1


def test_a_round_that_was_trained_in_the_clear_is_not_sent_as_private(site):
    clear, private = site.start(privacy=None).handle(task()), site.start().handle(task())
    assert not torch.equal(clear.values, private.values) and len(site.charges()) == 1
    assert site_privacy.unprotected_updates(site.state) == 1


@pytest.mark.parametrize(("demand", "expected"), [(100, 8), (4, 4)])
def test_a_coordinator_can_tighten_a_sites_privacy_but_never_get_more(site, demand, expected):
    worker = site.start(max_epsilon=demand)
    answers = [reply(worker.handle(task(number=1 + n % 3, seed=n))) for n in range(5)]
    assert [one.failure for one in answers] == [None] * 3 + ["budget_spent"] * 2
    assert 0.99 * expected < answers[2].update.privacy.epsilon <= expected and not worker.error


def test_a_private_site_scores_nothing_and_keeps_its_model_if_nobody_trained_the_next(site):
    worker, path = site.start(), site.state.folder.model("corediff")
    worker.handle(delivery := task(final=True))
    before, record = path.read_bytes(), json.loads(delivery.record)
    record["work"]["provenance"] = {"sites": 0}
    overflowing = Envelope(json.dumps(record).encode(), 0 * delivery.values + 1e3)
    assert reply(worker.handle(overflowing)).failure is None and path.read_bytes() == before


def test_one_join_spends_on_one_study(site):
    (worker := site.start()).handle(task())
    recipes, rounds = {"corediff": asdict(RECIPE)}, {"corediff": (1, 3)}
    with pytest.raises(InputError, match="another study"):
        worker.prepare(Welcome(authority="", recipes=recipes, study="b2", rounds=rounds, max_epsilon=None))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("device: cpu", "void"),
        ("privacy:", "must hold settings"),
        ("{epsilon: 8, privacy: {epsilon: 1}}", "both"),
    ],
)
def test_no_site_file_ends_or_weakens_privacy_by_accident(site, tmp_path, text, message):
    site.state.settings(options={"epsilon": 8})[1].write(site.state.preferences)
    (config := tmp_path / "site.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        site.state.settings(config)


def test_a_demand_is_declined_without_a_budget_and_a_hopeless_one_before_any_task(site):
    with pytest.raises(InputError, match="--epsilon"):
        site.start(privacy=None, max_epsilon=8)
    with pytest.raises(InputError, match="hopeless"):
        site.start(PrivacySettings(0.1))
    site.start(max_epsilon=0.1)  # or demands would tell the coordinator the size of the cohort


def test_a_study_that_demands_privacy_takes_nothing_else_and_ends_when_all_are_spent(
    scripted, with_public_base
):
    with_public_base(scripted.home)
    scripted.start(rounds=2, max_epsilon=2, min_sites=3, recipes={})
    a, b, c = map(scripted.join, "abc")
    spent = {"epsilon": 5, "delta": 1e-5, "unit": "patient"}
    a.answer(by(0.01), privacy=spent | {"study_epsilon": 3})
    wait_for(lambda: scripted.status()["sites"]["a"]["fault"])
    assert "not private to an epsilon of 2" in scripted.status()["sites"]["a"]["fault"]
    a = scripted.enter_context(a.online())
    _, base = a.answer(by(0.001), privacy=spent | {"study_epsilon": 2})
    for one in (b, c, a, b, c):
        one.answer(None)
    final, rounds = scripted.end(a, b, c)
    assert [event.sites for event in rounds] == [("a",), ()]
    assert torch.equal(
        base, flatten(load_model(next(scripted.home.glob("bases/core*"))).method.learned_state())
    )
    assert torch.allclose(final, base + 0.001, atol=1e-6)
