"""The round loop over the real wire, with sites whose answers are known."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
from click.testing import CliRunner
from flwr.app import Message
from flwr.proto.message_pb2 import PullObjectRequest
from flwr.proto.node_pb2 import Node

from fedct.cli.server import status as status_command
from fedct.federation.connection_faults import RefusedError, UnreachableError
from fedct.federation.envelope import CHUNK_BYTES, Envelope
from fedct.federation.fleet_connection import Connection
from fedct.federation.messages import Greeting, Reply
from fedct.federation.roster import invite_site, revoke_site
from fedct.storage.model_file import load_model
from tests.federation.machines import PATIENCE_S, by, free_address, wait_for
from tests.federation.scripted_study import ScriptedStudy

STEP = 2**-7  # about what honest training moves a weight by in a round of `tiny`


def assert_moved(final, first, steps):
    torch.testing.assert_close(final - first, torch.full_like(first, steps * STEP), atol=1e-6, rtol=0)


def gathered(study, *names, **settings):
    """A study with one more round, which begins with all these sites and needs only one of them."""
    study.start(**{"rounds": 2, "min_sites": 1} | settings)
    sites = [study.join(names[0])]
    _, first = sites[0].answer(lambda values: sites.extend(map(study.join, names[1:])) or 0 * values)
    for site in sites[1:]:
        assert site.answer()[0].work.round == 1
    return first, sites


@pytest.mark.parametrize(
    ("strategy", "pull", "moved"),
    [
        ({"name": "fedavg"}, 0, 1),  # twice (3 - 1) / 4
        ({"name": "fedprox", "proximal_weight": 0.25}, 0.25, 1),
        ({"name": "nesterov", "learning_rate": 1, "momentum": 0.5}, 0, 1.625),  # (1/2 + 1/4) + (1/2 + 3/8)
    ],
)
def test_the_model_moves_by_the_strategys_mean_weighted_by_slices(scripted, strategy, pull, moved):
    scripted.start(rounds=2, min_sites=2, strategy=strategy)
    large, small = scripted.join("large"), scripted.join("small")
    tasks = []
    for _ in range(2):
        tasks.append(large.answer(lambda values: by(STEP)(values).bfloat16(), slices=300))
        small.answer(by(-STEP), slices=100)
    final, _ = scripted.end(large, small)
    assert_moved(final, tasks[0][1], moved)
    assert {task.work.proximal_weight for task, _ in tasks} == {pull}


def test_a_late_site_takes_part_in_the_open_round(scripted):
    _, sites = gathered(scripted, "early", "late")
    assert [site.answer()[0].work.round for site in sites] == [2, 2]
    _, rounds = scripted.end(*sites)
    assert [event.sites for event in rounds] == [("early", "late")] * 2


def test_spoilt_updates_stay_out_of_the_model_and_are_named_in_the_status(scripted):
    def one_huge(values):
        return (0 * values).index_fill(0, torch.tensor([0]), 100)

    spoilt = {
        "nan": ({"change": by(torch.nan)}, "weights that are not finite"),
        "infinite": ({"change": by(-torch.inf)}, "weights that are not finite"),
        "short": ({"change": lambda values: 0 * values[1:]}, "weights, expected"),
        "reshaped": ({"layout_sha256": "0" * 64}, "other names or shapes"),
        "huge": ({"change": by(1e30)}, "times what training can give"),
        "spike": ({"change": one_huge}, "times what training can give"),
        "outlier": ({"change": by(20 * STEP)}, "times the usual"),
        "old": ({"round": 1}, "for round 1, expected round 2"),
        "stray": ({"study": "abc"}, "for another study"),
        "boastful": ({"slices": 10**9}, "more than a site can hold"),
    }
    first, (good, also_good, *bad) = gathered(scripted, "good", "also-good", *spoilt)
    for site, (answer, _) in zip(bad, spoilt.values(), strict=True):
        site.answer(**answer)
    good.answer(by(STEP))
    wait_for(
        lambda: (
            [name for name, site in scripted.status()["sites"].items() if site["awaited"]] == ["also-good"]
        )
    )
    waiting, text = scripted.status(), CliRunner().invoke(status_command).output
    assert "not finite" in waiting["sites"]["nan"]["fault"] and 3000 < waiting["deadline_in_s"] <= 3600
    assert waiting["remaining_s"] > 0 and " s left" in text and "The open round awaits also-good" in text
    also_good.answer(by(STEP))
    final, rounds = scripted.end(good, also_good, *bad)
    assert_moved(final, first, 1)
    sites, text = scripted.status()["sites"], CliRunner().invoke(status_command).output
    assert rounds[1].sites == ("also-good", "good") and sites["good"]["faults"] == []
    for name, (_, reason) in spoilt.items():
        assert reason in sites[name]["fault"] and f"Round 2: {name} {sites[name]['fault']}" in text
    assert not (scripted.home / "server/spool").exists()


def test_of_two_sites_the_last_round_tells_which_has_the_wrong_norm(scripted):
    scripted.start(rounds=3, min_sites=1)
    good, bad = scripted.join("good"), []
    _, first = good.answer(lambda values: bad.append(scripted.join("bad")) or by(STEP)(values))
    bad[0].answer(by(STEP))
    for step in (0, 20 * STEP):  # standing still cannot make the sound site look like the outlier
        good.answer(by(STEP))
        bad[0].answer(by(step))
    final, rounds = scripted.end(good, *bad)
    assert [event.sites for event in rounds[1:]] == [("bad", "good"), ("good",)]
    assert (
        2.3 * STEP < (final - first).min() <= (final - first).max() < 2.5 * STEP
    )  # round 2 is a little shortened


@pytest.mark.parametrize(("strategy", "moved"), [("fedavg", 0.6 - 0.4 * 1.25), ("median", 1)])
def test_a_site_that_lies_within_the_checks_cannot_reverse_a_round(scripted, strategy, moved):
    scripted.start(rounds=1, min_sites=3, strategy=strategy)
    sites = [scripted.join(name) for name in ("sound", "shy", "liar")]
    for site, step, slices in zip(sites, (8 * STEP, 8 * STEP, -24 * STEP), (10, None, 10**6), strict=True):
        _, first = site.answer(by(step), slices)
    assert_moved(scripted.end(*sites)[0], first, 8 * moved)
    assert [name for name, site in scripted.status()["sites"].items() if site["capped"]] == ["liar"]


def test_a_round_goes_on_without_a_site_that_misses_the_deadline(scripted, tmp_path):
    invite_site("slow", tmp_path / "expected")  # so that the round begins with both
    scripted.start(rounds=1, gather_s=PATIENCE_S, round_deadline_s=2)
    quick, slow = scripted.join("quick"), scripted.join("slow")
    quick.answer()
    wait_for(lambda: scripted.status()["round"])
    _, rounds = scripted.end(quick, slow)
    assert (rounds[0].sites, rounds[0].faults) == (("quick",), {"slow": "did not answer in time"})


def test_a_revoked_site_is_refused_and_its_update_is_dropped(scripted, home):
    scripted.start(rounds=1, min_sites=2)
    staying, leaving = scripted.join("staying"), scripted.join("leaving")
    leaving.answer(by(STEP))
    revoke_site("leaving", home=home)
    with pytest.raises(RefusedError, match="revoked"):
        leaving.answer()
    _, first = staying.answer()
    other = scripted.join("other")
    other.answer()
    final, rounds = scripted.end(staying, other)
    assert torch.equal(final, first) and rounds[0].sites == ("other", "staying")
    assert scripted.status()["sites"]["leaving"]["state"] == "revoked"


def test_a_site_cannot_answer_for_another(scripted):
    _, (mayo, ucsf) = gathered(scripted, "mayo", "ucsf")
    own, other = mayo._connection, ucsf._connection
    task, _ = other._receive()
    forged = Message(Envelope(Reply().encode()).content(), reply_to=task)
    with pytest.raises(RefusedError):
        own._send(forged)
    with pytest.raises(UnreachableError, match="ended this connection"):
        Connection(own.address, own.client, Node(node_id=other.node.node_id))._send(forged)
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        own.client.PullObject(
            PullObjectRequest(node=other.node, run_id=task.metadata.run_id, object_id="0" * 64)
        )
    with pytest.raises(RefusedError):
        mayo.endpoint.greet(Greeting(site="ucsf", methods=("diffuce",)))
    mayo.answer()
    with ucsf.online():
        ucsf.answer()
        assert scripted.end(mayo, ucsf)[1][1].sites == ("mayo", "ucsf")


def test_a_site_cannot_address_another(scripted):
    _, (mayo, ucsf) = gathered(scripted, "mayo", "ucsf")
    task, _ = mayo._connection._receive()
    reply = Message(Envelope(Reply().encode()).content(), reply_to=task)
    reply.metadata.dst_node_id = ucsf._connection.node.node_id
    with pytest.raises(RefusedError):
        mayo._connection._send(reply)
    assert [site.answer()[0].work.round for site in (ucsf, mayo)] == [2, 2]
    assert scripted.end(mayo, ucsf)[1][1].sites == ("mayo", "ucsf")


def test_a_new_study_starts_from_a_finished_one_which_keeps_its_model(scripted):
    scripted.start(rounds=1)
    site = scripted.join("mayo")
    site.answer(by(STEP))
    earlier, _ = scripted.end(site)
    kept = Path(scripted.status()["model"])
    scripted.start(new=True, rounds=1, init=kept, seed=5)
    with site.online():
        assert torch.equal(site.answer(by(STEP))[1], earlier)
        assert_moved(scripted.end(site)[0], earlier, 1)
    status = scripted.status()
    assert status["earlier_models"] == {"001": {"corediff": str(kept)}}
    assert load_model(Path(status["model"])).provenance["initial_model"] == load_model(kept).id


def test_updates_in_many_parts_arrive_even_if_the_parts_are_alike(scripted):
    recipes = {"corediff": {"model": {"width": 152}, "training": {"average_steps": 0}}}
    scripted.start(rounds=1, min_sites=2, recipes=recipes)
    sites = [scripted.join(name) for name in ("one", "twin")]
    for site in sites:
        _, first = site.answer(by(STEP))
    assert first.nbytes > 3 * CHUNK_BYTES
    assert_moved(scripted.end(*sites)[0], first, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_the_certificate_takes_an_invitations_host_without_a_restart(scripted, home):
    other = free_address().replace("127.0.0.1", "127.0.0.2")
    scripted.start(rounds=1, min_sites=1, listen=other)
    wait_for((home / "server/server.pem").exists)
    site = scripted.join("far", other)
    site.answer()
    assert scripted.end(site)[1][0].sites == ("far",)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk]
    if sys.platform != "linux" or os.geteuid() or subprocess.run(mount).returncode:
        pytest.skip("needs root, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_and_a_dead_mlflow_hold_a_study_up_at_most_and_lose_no_round(small_disk, caplog):
    def fill(leaving_bytes):
        (small_disk / "ballast").unlink(missing_ok=True)
        (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - leaving_bytes))

    def change_with_room_for(copies):
        return lambda values: fill(int(copies * values.nbytes)) or by(STEP)(values).bfloat16()

    with ScriptedStudy(small_disk) as study:
        study.start(rounds=3, tracking_uri=f"http://{free_address()}")
        site = study.join("mayo")
        _, first = site.answer(by(STEP))
        with pytest.raises(UnreachableError, match=r"full disk|broke off the upload"):
            site.answer(change_with_room_for(0))
        assert study.status()["round"] == 1
        (small_disk / "ballast").unlink()
        with site.online():
            site.answer(change_with_room_for(1.6))  # enough for the upload, but not for the checkpoint
            wait_for(lambda: "too full for" in caplog.text and "checkpoint" in caplog.text)
            assert study.status()["round"] == 1
            (small_disk / "ballast").unlink()
            site.answer(by(STEP))
            wait_for(lambda: "MLflow is not taking" in caplog.text)
            final, rounds = study.end(site)
    assert_moved(final, first, 3)
    assert [event.step for event in rounds] == [0, 1, 2]
