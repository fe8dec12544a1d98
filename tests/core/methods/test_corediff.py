import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedct.config import build_method, load_recipe
from fedct.core.methods.corediff.arithmetic import Centred, Plain
from fedct.core.methods.corediff.checkpoint import from_authors_state
from fedct.core.methods.corediff.method import CoreDiff, CoreDiffSettings
from fedct.core.slices import SlicePairs
from fedct.errors import InputError
from tests.core.methods.authors import authors_shapes, authors_state

SMALL = CoreDiffSettings(width=4, depths=(2, 1, 2, 1, 1), modulation_width=4)


def randomised(settings):
    torch.manual_seed(0)
    method = CoreDiff(settings)
    for value in method.parameters():
        value.data += 0.05 * torch.randn_like(value)
    return method


def test_every_step_matches_the_authors_program(shared):
    listed = json.loads((shared / "corediff-case" / "checkpoint_shapes.json").read_text())
    assert authors_shapes() == {name: tuple(shape) for name, shape in listed.items()}
    case, method = np.load(shared / "corediff-case" / "case.npz"), from_authors_state(authors_state())
    with torch.no_grad():
        steps = list(method.sample(torch.from_numpy(case["input_hu"]).float()[None], method.schedule()))
    for ours, name in zip(zip(*steps, strict=True), ("prediction_hu", "trajectory_hu"), strict=True):
        assert np.abs(torch.cat(ours)[:, 0].numpy() - case[name]).max() < 0.005


def test_the_paper_preset_is_the_authors_architecture():
    ours = build_method("corediff", load_recipe("corediff", "paper").model).state_dict()
    theirs = from_authors_state(authors_state()).state_dict()
    assert {name: value.shape for name, value in ours.items()} == {n: v.shape for n, v in theirs.items()}
    assert sum(value.numel() for value in ours.values()) == 4_825_953


def test_degradation_keeps_the_mean_and_ends_at_the_low_dose_slice():
    clean = torch.full((10, 1, 8, 8), 40.0)
    noise = torch.tensor([90.0, -90.0]).repeat(4)
    degraded = CoreDiff(SMALL).degrade(clean, clean + noise, torch.arange(10))
    assert degraded.mean((1, 2, 3)).numpy() == pytest.approx(40, abs=1e-4)
    assert (degraded - clean)[:, 0, 0, 0].numpy() == pytest.approx([0.09, *range(10, 100, 10)], abs=1e-4)


def test_a_share_of_the_input_joins_the_result_of_a_short_schedule_alone():
    plain, sharing = randomised(SMALL), randomised(replace(SMALL, input_share=0.25))
    slices_hu, short = 50 * torch.randn(2, 3, 16, 16), plain.schedule(2)
    before_hu, after_hu = plain.candidates(slices_hu, short), sharing.candidates(slices_hu, short)
    assert torch.equal(after_hu[:, :-1], before_hu)  # so a calibration can still reach the smoothest
    assert torch.allclose(after_hu[:, -1], 0.75 * before_hu[:, -1] + 0.25 * slices_hu[:, 1], atol=1e-3)
    assert torch.equal(*(one.candidates(slices_hu, one.schedule(10)) for one in (plain, sharing)))


@pytest.mark.parametrize("total", [1, 2, 3, 10, 37])
def test_any_number_of_steps_out_of_any_total(total):
    method = randomised(replace(SMALL, time_steps=total, sampling_steps=1))
    for count in {1, (total + 1) // 2, total}:
        schedule = method.schedule(count)
        assert len(set(schedule)) == count and schedule[0] == total - 1
        assert method.candidates(torch.zeros(1, 3, 16, 16), schedule).isfinite().all()
    with pytest.raises(InputError, match=f"1 to {total} steps"):
        method.schedule(total + 1)


def test_with_a_perfect_network_sampling_retraces_the_degradation(monkeypatch):
    method, clean, slices = CoreDiff(SMALL), torch.randn(1, 1, 16, 16), 50 * torch.randn(1, 3, 16, 16)
    monkeypatch.setattr(method, "_predict", lambda *_: clean)
    candidates = method.candidates(slices, (9, 7, 2))
    for index, t in enumerate((9, 7, 2)):
        assert torch.allclose(
            candidates[:, index], method.degrade(clean, slices[:, 1:2], torch.tensor([t])), atol=1e-4
        )
    assert torch.allclose(candidates[:, -1], clean, atol=1e-4)


@pytest.mark.parametrize("schedule", [(), (8, 4), (9, 9), (9, 2, 5), (9, -1)])
def test_an_impossible_schedule_is_refused(schedule):
    with pytest.raises(InputError, match="starts at step 9"):
        CoreDiff(SMALL).candidates(torch.zeros(1, 3, 16, 16), schedule)


def test_the_loss_reaches_context_and_error_modulation():
    method, slices = randomised(SMALL), 100 * torch.randn(8, 3, 16, 16)
    batch = SlicePairs(
        slices.requires_grad_(),
        torch.zeros(8, 1, 16, 16),
        torch.ones(8, 1, 16, 16, dtype=bool),
        torch.ones(8),
    )
    method.loss(batch, torch.manual_seed(0)).sum().backward()
    assert all(value.grad.abs().sum() > 0 for value in method.parameters())
    assert (slices.grad.abs().sum((0, 2, 3)) > 0).all()


@pytest.mark.parametrize("count", [1, 3])
def test_centred_arithmetic_is_the_same_network(count):
    network = randomised(SMALL).network
    arguments = torch.rand(count, 3, 16, 24), torch.arange(count), torch.rand(count, 2, 16, 24)
    with torch.no_grad():
        assert torch.allclose(
            network(*arguments, Centred(0.25, torch.float32)), network(*arguments, Plain()), atol=1e-4
        )
