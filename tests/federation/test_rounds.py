"""The round loop over the real wire, with sites whose answers are known."""

import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from fedct.federation.fleet_connection import RefusedError
from fedct.federation.messages import Delivery
from fedct.federation.roster import invite_site, revoke_site
from fedct.federation.server import run_server
from fedct.federation.server_status import server_status
from fedct.federation.study import Event
from fedct.federation.weights import flatten
from fedct.storage.model_file import load_model
from tests.federation.machines import PATIENCE_S, ScriptedSite, free_address, wait_for


class Study(ExitStack):
    def __init__(self, home):
        super().__init__()
        self._home, self._address = home, free_address()

    def start(self, **settings):
        plain = {"methods": ["corediff"], "preset": "tiny", "strategy": "fedavg", "gather_s": 0}
        recipes = {"corediff": {"training": {"average_steps": 0}}}
        options = plain | {"recipes": recipes, "address": self._address} | settings
        arguments = {"options": options, "exit_when_done": True, "home": self._home}
        self._server = threading.Thread(target=run_server, kwargs=arguments, daemon=True)
        self._server.start()

    def join(self, name, address=None):
        invitation = invite_site(name, self._home / name, address=address or self._address, home=self._home)
        site = self.enter_context(ScriptedSite(invitation).online())
        wait_for(lambda: server_status(home=self._home)["sites"][name]["state"] == "online")
        return site

    def end(self, *sites):
        """Let these sites take the final model. Returns its weights, and the rounds."""
        delivered = [site.answer() for site in sites]
        self._server.join(PATIENCE_S)
        status = server_status(home=self._home)
        final = flatten(load_model(Path(status["model"])).method.learned_state())
        for task, values in delivered:
            assert isinstance(task.work, Delivery) and np.array_equal(values, final)
        events = Event.read_journal(Path(status["study"]) / "history.jsonl")
        return final, [event for event in events if event.kind == "round"]


@pytest.fixture
def study(home, with_empty_store):
    with_empty_store(home)
    with Study(home) as study:
        yield study


@pytest.mark.parametrize(
    ("strategy", "pull", "moved"),
    [
        ({"name": "fedavg"}, 0, 4),  # twice (4 * 3 - 4 * 1) / 4
        ({"name": "fedprox", "proximal_weight": 0.25}, 0.25, 4),
        ({"name": "nesterov", "learning_rate": 1, "momentum": 0.5}, 0, 6.5),  # (2 + 1) + (2 + 1.5)
    ],
)
def test_the_model_moves_by_the_strategys_mean_weighted_by_slices(study, strategy, pull, moved):
    study.start(rounds=2, min_sites=2, strategy=strategy)
    large, small = study.join("large"), study.join("small")
    tasks = []
    for _ in range(2):
        tasks.append(large.answer(lambda values: values + 4, slices=300))
        small.answer(lambda values: values - 4, slices=100)
    final, _ = study.end(large, small)
    np.testing.assert_allclose(final - tasks[0][1], moved, atol=1e-5)
    assert {task.work.proximal_weight for task, _ in tasks} == {pull}


def test_a_late_site_takes_part_from_the_next_round(study):
    study.start(rounds=2, min_sites=1)
    early, late = study.join("early"), []
    early.answer(lambda values: late.append(study.join("late")) or values)
    assert [site.answer()[0].work.round for site in (early, *late)] == [2, 2]
    _, rounds = study.end(early, *late)
    assert [event.sites for event in rounds] == [("early",), ("early", "late")]


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [(lambda values: values * np.nan, "not finite"), (lambda values: values[1:], "expected")],
)
def test_a_spoilt_update_stays_out_of_the_model(study, spoil, fault):
    study.start(rounds=2, min_sites=1)
    good, bad = study.join("good"), []
    _, first = good.answer(lambda values: bad.append(study.join("bad")) or values)
    bad[0].answer(spoil)
    good.answer(lambda values: values + 1)
    final, rounds = study.end(good, *bad)
    np.testing.assert_allclose(final - first, 1, atol=1e-5)
    assert rounds[1].sites == ("good",) and fault in rounds[1].faults["bad"]


def test_a_round_goes_on_without_a_site_that_misses_the_deadline(study):
    study.start(rounds=2, min_sites=1, round_deadline_s=3)
    quick = study.join("quick")
    quick.answer(lambda values: study.join("slow") and values)
    quick.answer()
    _, rounds = study.end(quick)
    assert (rounds[1].sites, rounds[1].faults) == (("quick",), {"slow": "did not answer in time"})


def test_a_revoked_site_is_refused_and_its_update_is_dropped(study, home):
    study.start(rounds=1, min_sites=2)
    staying, leaving = study.join("staying"), study.join("leaving")
    leaving.answer(lambda values: values + 100)
    revoke_site("leaving", home=home)
    with pytest.raises(RefusedError, match="revoked"):
        leaving.answer()
    _, first = staying.answer()
    other = study.join("other")
    other.answer()
    final, rounds = study.end(staying, other)
    assert np.array_equal(final, first) and rounds[0].sites == ("other", "staying")
    assert server_status(home=home)["sites"]["leaving"]["state"] == "revoked"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_the_certificate_takes_an_invitations_host_without_a_restart(study, home):
    other = free_address().replace("127.0.0.1", "127.0.0.2")
    study.start(rounds=1, min_sites=1, listen=other)
    wait_for((home / "server/server.pem").exists)
    site = study.join("far", other)
    site.answer()
    assert study.end(site)[1][0].sites == ("far",)
