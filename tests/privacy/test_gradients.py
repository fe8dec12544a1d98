"""DP-SGD's step, beside plain autograd on the models' own weights."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU
from fedct.core.slices import TrainingSeries
from fedct.errors import InputError
from fedct.privacy import randomness, trainer
from fedct.privacy.settings import PrivacySettings
from fedct.privacy.trainer import PrivateTrainer
from fedct.workflows.site_data import SiteData

COUNTS = [1, 3, 2]  # of each patient's slices
SETTINGS = PrivacySettings(8, directions=6, clip_norm=0.01)
STAGES = [("corediff", "denoiser"), ("redcnn", "denoiser")] + [
    ("diffuce", name)
    for name in ("autoencoder", "prior", "denoiser", "guidance", "bridge", "decoder", "correction")
]


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(trainer, "fastest_precision", lambda *_, **__: torch.float32)


def shaken(name, **changes):
    method = build_method(name, load_recipe(name, "tiny").model | changes)
    for value in method.parameters():
        value.data += 0.05 * torch.randn(value.shape, generator=torch.manual_seed(value.numel()))
    return method


def series(seed, slices=3):
    reference_hu, noise_hu = 60 * torch.randn(2, slices, 32, 32, generator=torch.manual_seed(seed))
    return TrainingSeries(
        reference_hu.half(), noise_hu.half(), (False, *[True] * (slices - 1)), 0.25, -1024, True
    )


def batch_for(method, count=6):
    training = replace(load_recipe(method.name, "tiny").training, patch_px=16)
    sampler = SiteData({}, [], method.degradation, 1).build(training, method.context_slices, CPU, [series(0)])
    return sampler.draw(count, torch.manual_seed(0))


def trainer_for(method, stage, settings=SETTINGS):
    private = PrivateTrainer(method, stage, settings, CPU)
    private.directions = torch.randn(
        settings.directions, private.adapter.size, generator=torch.manual_seed(0)
    )
    return private


def rows(batch, chosen):
    return replace(batch, **{name: value[chosen] for name, value in vars(batch).items()})


def looped_gradients(method, stage, private, batch, seed):
    """For each patient in turn: autograd on the weights, and the chain rule through what `apply` does to them."""
    weights = [value for one in stage.objectives for value in one.parameters.values()]
    before, gradients = [value.detach().clone() for value in weights], []
    for value in weights:
        value.requires_grad_()
    for own in torch.arange(sum(COUNTS)).split(COUNTS):
        rng, parts = torch.manual_seed(seed), []
        for one in stage.objectives:
            loss = one.loss(batch, rng)[own].mean()
            parts += torch.autograd.grad(loss, list(one.parameters.values()), materialize_grads=True)
        gradients.append(torch.cat([part.flatten() for part in parts]))

    def along(direction):
        private.adapter.apply(direction)
        with torch.no_grad():
            change = torch.cat([(value - old).flatten() for value, old in zip(weights, before, strict=True)])
            for value, old in zip(weights, before, strict=True):
                value.copy_(old)
        return torch.stack(gradients) @ change

    return along


def assert_equal_to_the_loop(method, stage, seed):
    private, batch = trainer_for(method, stage), batch_for(method)
    found, _ = private.patient_gradients(batch, COUNTS, torch.manual_seed(seed))
    along = looped_gradients(method, stage, private, batch, seed)
    # The directions are random, so a wrong entry anywhere in the adapter would show.
    expected = torch.stack([along(direction) for direction in private.directions], 1)
    assert found.shape == (3, 6) and expected.norm(dim=1).min() > 0
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-3


@pytest.mark.parametrize(("name", "stage_name"), STAGES)
def test_patient_gradients_equal_a_loop_over_patients(name, stage_name):
    method = shaken(name)
    assert_equal_to_the_loop(method, next(one for one in method.stages() if one.name == stage_name), 3)


@pytest.mark.parametrize("t", [0, 5])
@pytest.mark.parametrize(("name", "stage_index"), [("corediff", 0), ("diffuce", 2)])
def test_they_do_at_the_first_time_step_and_at_a_later_one(name, stage_index, t, monkeypatch):
    """At t = 0 CoreDiff's second stage drops out of the loss, and its error modulation gets no gradient."""
    method = shaken(name, **{"rollout_share": 0} if name == "corediff" else {})
    batch = batch_for(method)
    monkeypatch.setattr("torch.randint", lambda high, size, **_: torch.full(size, t))
    monkeypatch.setitem(globals(), "batch_for", lambda method: batch)
    assert_equal_to_the_loop(method, method.stages()[stage_index], 0)


def test_a_model_with_the_authors_scaling_is_kept_out_of_16_bits(monkeypatch):
    monkeypatch.setattr(trainer, "fastest_precision", lambda *_, **__: torch.bfloat16)
    method = shaken("corediff", input_zero_hu=-1024, input_unit_hu=4096)
    assert_equal_to_the_loop(method, method.stages()[0], 0)


@pytest.mark.parametrize("spoilt_hu", [0, 3e4, math.nan])
@pytest.mark.parametrize("name", ["corediff", "diffuce", "redcnn"])
def test_removing_a_patient_changes_the_clipped_sum_by_at_most_the_clip_norm(name, spoilt_hu):
    method = shaken(name)
    private, batch = trainer_for(method, method.stages()[-1]), batch_for(method)
    batch.degraded_hu[3:] += spoilt_hu
    sums = []
    for patients in ([slice(0, 1), slice(1, 3), slice(3, 6)], [slice(0, 1), slice(1, 3)]):
        private.accumulate(
            [(rows(batch, own), [own.stop - own.start]) for own in patients], torch.manual_seed(0)
        )
        sums.append(private.clipped_sum.clone())
    change = (sums[0] - sums[1]).norm() / SETTINGS.clip_norm
    assert change <= 1 + 1e-4 and (change > 0.99 or spoilt_hu)


@pytest.mark.parametrize("spoilt_hu", [3e4, math.nan])
def test_in_a_shared_batch_no_patient_changes_anothers_gradient(spoilt_hu):
    method = shaken("corediff")
    private, batch = trainer_for(method, method.stages()[0]), batch_for(method)
    before, _ = private.patient_gradients(batch, COUNTS, torch.manual_seed(0))
    batch.degraded_hu[1:4] += spoilt_hu
    after, _ = private.patient_gradients(batch, COUNTS, torch.manual_seed(0))
    assert torch.equal(before[::2], after[::2]) and after.isfinite().all()


def test_the_noise_has_the_stated_deviation_whatever_the_seed():
    method = shaken("corediff")
    private, draws = (
        trainer_for(method, method.stages()[0], replace(SETTINGS, clip_norm=0.5, directions=1000)),
        [],
    )
    for _ in range(100):
        np.random.seed(0), private.accumulate([], torch.manual_seed(0))
        draws.append(private.step(noise_multiplier=3.0, learning_rate=0).clone())
    noise = torch.stack(draws).double()
    assert not torch.equal(noise[0], noise[1])
    assert float(noise.std()) == pytest.approx(1.5, rel=0.02)
    assert stats.kstest(noise.flatten(), stats.norm(0, 1.5).cdf).pvalue > 1e-8


def test_each_patient_is_sampled_by_its_own_chance(seeded_noise):
    samples = [randomness.poisson_sample(50, 0.2) for _ in range(4000)]
    assert np.bincount([patient for sample in samples for patient in sample]) / 4000 == pytest.approx(
        0.2, abs=0.045
    )
    assert np.var(list(map(len, samples))) == pytest.approx(50 * 0.2 * 0.8, rel=0.2)


class Mapped:
    def __init__(self, one):
        self.mapped = lambda: one


def cohort_of(method, patients, settings):
    data = SiteData(
        {n: [Mapped(one) for one in own] for n, own in enumerate(patients)}, [], method.degradation, 1
    )
    training = replace(load_recipe(method.name, "tiny").training, patch_px=16, other_kernel_share=0)
    return data.cohort(training, method.context_slices, CPU, settings)


def test_a_batch_holds_each_patients_own_slices_from_all_of_their_series():
    def marked(level_hu, slices):
        return replace(one := series(0, slices), reference_hu=torch.full_like(one.reference_hu, level_hu))

    patients = [[marked(100 * n, 1 + 5 * n), marked(100 * n + 1, 2)] for n in range(7)]
    cohort, seen = cohort_of(shaken("corediff"), patients, replace(SETTINGS, physical_batch=5)), set()
    for seed in range(10):
        batches = list(cohort.batches([6, 0, 2, 3, 5], torch.manual_seed(seed)))
        assert [counts for _, counts in batches] == [[2, 2], [2, 2], [2]]
        levels = torch.cat([batch.reference_hu.mean((1, 2, 3)) for batch, _ in batches]).round()
        assert (levels // 100).tolist() == [6, 6, 0, 0, 2, 2, 3, 3, 5, 5]
        seen |= set(levels.tolist())
    assert len(seen) == 10


@pytest.mark.parametrize(("name", "stage_name"), STAGES)
def test_a_step_changes_its_stage_and_nothing_else(name, stage_name, seeded_noise):
    method, settings = shaken(name), replace(SETTINGS, sample_rate=1, directions=2)
    stage = next(one for one in method.stages() if one.name == stage_name)
    before, private = (
        {k: v.clone() for k, v in method.named_parameters()},
        PrivateTrainer(method, stage, settings, CPU),
    )
    private.find_directions(SimpleNamespace(draw=lambda count, rng: batch_for(method, count)), 4)
    list(private.run(cohort_of(method, [[series(n)] for n in range(2)], settings), 0.0, range(1), 1))
    changed = {key for key, value in method.named_parameters() if not torch.equal(value, before[key])}
    assert changed and changed <= stage.parameters().keys()


def test_empty_steps_get_their_noise_count_and_hardly_move_the_model(seeded_noise):
    method, settings = shaken("corediff"), replace(SETTINGS, sample_rate=1e-4, directions=200)
    private, moves = trainer_for(method, method.stages()[0], settings), []
    private.adapter.apply = moves.append
    private.directions = torch.eye(200)
    list(private.run(cohort_of(method, [[series(0)]], settings), 2.0, range(50), 50))
    state = private.optimiser_state()
    assert state["step"] == len(moves) == 50
    assert float(state["exp_avg_sq"].mean() / (1 - 0.99**50)) == pytest.approx((2 * 0.01) ** 2, rel=0.1)
    assert sum(moves).std() < 0.1 * settings.learning_rate


def test_a_stage_that_mixes_patients_is_refused():
    method = shaken("corediff")
    method.network.time.append(nn.BatchNorm1d(32))
    with pytest.raises(InputError, match="cannot be private"):
        PrivateTrainer(method, method.stages()[0], SETTINGS, CPU)
