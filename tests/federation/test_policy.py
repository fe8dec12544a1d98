"""A site's settings hold, whatever its coordinator sends."""

import json
from dataclasses import asdict, make_dataclass, replace
from functools import cache

import pytest
import torch

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU
from fedct.core.methods.diffuce import latent_path
from fedct.core.training import Trainer, TrainingSettings
from fedct.errors import InputError
from fedct.federation.client import join_study
from fedct.federation.envelope import Envelope
from fedct.federation.messages import Delivery, Reply, Task, Training
from fedct.federation.roster import invite_site
from fedct.federation.site_policy import SitePolicy
from fedct.federation.site_state import SiteState
from fedct.federation.site_worker import SiteWorker
from fedct.federation.weights import base_digest, flatten
from fedct.progress import silent
from fedct.storage.home import SiteFolder
from fedct.workflows.site_data import DataSettings, load_site_data

RECIPE = load_recipe("corediff", "tiny", {"training": {"round_steps": 10}})
MODEL = build_method("corediff", RECIPE.model)


@pytest.fixture(scope="module")
def load(scans):
    """The data exceeds its memory, so that the sampler has a state too."""
    return cache(
        lambda degradation: replace(load_site_data(scans, DataSettings(), degradation), memory_mb=0.2)
    )


@pytest.fixture
def site(load):
    """Each call is a fresh start of the same site."""
    state = SiteState(SiteFolder.named("mayo"))
    return lambda **policy: SiteWorker(state, SitePolicy(**policy), load, CPU, silent)


def task(recipe=RECIPE, number=1, final=False, **changes):
    (stage,) = MODEL.stages()
    fields = {
        "stage": stage.name,
        "first_step": 10 * (number - 1),
        "stage_steps": 30,
        "carried": None,
        "seed": 0,
    }
    fields |= {"base_sha256": base_digest(MODEL, stage), "proximal_weight": 0, "update_bits": 32}
    work = Training(round=number, rounds=3, **fields | changes)
    work = Delivery(provenance={}, methods=(recipe.method,)) if final else work
    record = Task(study="a1", recipe=asdict(recipe), score=True, work=work)
    return Envelope(record.encode(), flatten(MODEL.learned_state()))


def reply(envelope):
    return Reply.decode(envelope.record, "the reply")


@pytest.mark.parametrize(
    ("policy", "changes", "reason"),
    [
        ({"methods": ("diffuce",)}, {}, "not in this site's methods"),
        ({"methods": ("diffuce",)}, {"final": True}, "not in this site's methods"),
        ({"min_steps": 11}, {}, "min_steps is 11"),
        ({}, {"first_step": 29}, "beyond the end"),
        ({"min_training_patients": 5}, {}, "4 patient(s) would train"),
    ],
)
def test_a_forbidden_task_is_declined_with_a_bare_code(site, policy, changes, reason):
    worker = site(**policy)
    answer = worker.handle(task(**changes))
    assert (reply(answer), answer.values) == (Reply(failure="declined"), None) and reason in str(worker.error)


@pytest.mark.parametrize("final", [False, True])
def test_a_backbone_is_opened_only_if_the_site_lists_it(site, monkeypatch, tmp_path, final):
    opened = []
    monkeypatch.setattr(latent_path, "load_backbone", lambda name: opened.append(name) or 1 / 0)
    for name in (str(tmp_path), "someone/model"):
        asked = task(load_recipe("diffuce", "tiny", {"model": {"backbone": name}}), final=final)
        assert reply(site(backbones=("another",)).handle(asked)).failure == "declined" and name not in opened
        site(backbones=(name,)).handle(asked)
        assert name in opened


def test_only_what_the_site_shares_is_reported(site):
    everything, nothing = site(min_patients=1), site(min_patients=1, share=())
    told = reply(everything.handle(task()))
    assert (told.scores.patients, told.update.training_slices) == (1, 12)
    assert reply(everything.handle(task(final=True))).scores == told.scores
    told = reply(nothing.handle(task()))
    assert (told.scores, told.update.training_slices) == (None, None)
    assert reply(nothing.handle(task(final=True))) == Reply()


def test_a_restarted_site_keeps_its_optimiser_and_trains_no_round_twice(site, monkeypatch):
    steady = site()
    steady.handle(task(number=1))
    saved = (path := SiteState(SiteFolder.named("mayo")).last_round).read_bytes()
    expected = steady.handle(task(number=2)).values
    path.unlink()
    assert not torch.equal(site().handle(task(number=2)).values, expected)
    path.write_bytes(saved)
    assert torch.equal(site().handle(task(number=2)).values, expected)
    monkeypatch.delattr(Trainer, "run")
    assert torch.equal(site().handle(task(number=2)).values, expected)
    path.write_bytes(saved[:-9])
    assert reply((worker := site()).handle(task(number=2))).failure and "is damaged" in str(worker.error)


def test_a_saved_round_is_known_after_an_upgrade_has_added_a_setting(site, monkeypatch):
    expected = site().handle(task()).values
    later = make_dataclass("Later", [("added", int, 0)], bases=(TrainingSettings,), frozen=True)
    upgraded = replace(RECIPE, training=later(**asdict(RECIPE.training)))
    monkeypatch.setattr(SitePolicy, "recipe", lambda *_: upgraded)
    monkeypatch.delattr(Trainer, "run")
    assert torch.equal(site().handle(task()).values, expected)


def test_a_study_that_breaks_the_sites_limits_does_not_get_its_enrolment(
    waiting_server, tmp_path, scans, home
):
    invite_site("strict", tmp_path / "invite", home=waiting_server.home)
    for limit, reason in (({"min_steps": 31}, "after 30 step"), ({"methods": "diffuce"}, "The study trains")):
        with pytest.raises(InputError, match=reason):
            join_study("strict", tmp_path / "invite", options={"data": scans} | limit)
    sent = (home / "sites/strict/sent.jsonl").read_text().splitlines()
    assert {json.loads(line)["kind"] for line in sent} == {"greeting"}


def test_a_site_of_one_method_prepares_only_its_data_and_leaves_with_its_model(
    scripted, scans, tmp_path, caplog
):
    caplog.set_level("INFO", "fedct")
    small = {"diffuce": {"model": {"diffusion": False}}}
    scripted.start(methods=["diffuce", "corediff"], rounds=1, recipes=small)
    invite_site("mayo", tmp_path / "invite", address=scripted.address, home=scripted.home)
    models = join_study("mayo", tmp_path / "invite", options={"data": scans, "methods": ["diffuce"]})
    assert [path.stem for path in models] == ["diffuce"] and caplog.text.count("Training patients") == 1
    other = scripted.join("other")
    for _ in range(3):  # the first model, a round, and the second model
        other.answer()
    _, rounds = scripted.end()
    assert [(event.method, event.sites) for event in rounds] == [
        ("diffuce", ("mayo",)),
        ("corediff", ("other",)),
    ]
