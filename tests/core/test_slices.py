import pytest
import torch

from fedct.core.hardware import CPU
from fedct.core.slices import Augmentation, PatchSampler, TrainingSeries
from fedct.core.volume import context_indices, spread_runs


def draw(reference, noise, adjoins, simulated=False, **augmentation):
    series = TrainingSeries(reference.half(), noise.half(), adjoins, 0.25, -1024.0, simulated)
    return PatchSampler([series], 16, 1, Augmentation(**augmentation), CPU).draw(600, torch.manual_seed(0))


def test_context_stops_at_ends_and_gaps():
    adjoins = (False, True, True, False, False, True)
    expected = [[0, 0, 1], [0, 1, 2], [1, 2, 2], [3, 3, 3], [4, 4, 5], [4, 5, 5]]
    assert [context_indices(adjoins, index, 1) for index in range(6)] == expected
    assert context_indices(adjoins, 1, 2) == [0, 0, 1, 2, 2]


def test_runs_are_distinct_ordered_and_inside():
    for count in range(1, 60):
        for runs, length in [(1, 1), (4, 2), (6, 5), (3, 8)]:
            chosen = spread_runs(count, runs, length)
            assert chosen == sorted(set(chosen) & set(range(count)))
            assert len(chosen) == min(count, runs * length)


def test_patches_never_reach_across_a_gap():
    levels = torch.tensor([0.0, 10, 500, 510])[:, None, None].expand(4, 20, 30)
    seen = draw(levels, 0 * levels, (False, True, False, True)).degraded_hu[:, :, 0, 0]
    assert (seen.amax(1) - seen.amin(1)).unique().tolist() == [0, 10]


def test_a_real_pair_stays_in_register():
    reference = torch.randint(200, (2, 40, 50), generator=torch.manual_seed(0)).float()
    batch = draw(reference, 2 * reference, (False, True))
    assert torch.equal(batch.degraded_hu[:, 1:2], 3 * batch.reference_hu)


def test_padding_is_masked_and_carries_no_noise():
    reference = torch.zeros(1, 40, 40)
    reference[:, :20] = torch.nan
    batch = draw(reference, torch.full_like(reference, 30), (False,), simulated=True)
    assert 0 < batch.valid.float().mean() < 1
    assert batch.degraded_hu[:, 1:2][~batch.valid].unique().tolist() == [-1000]
    assert batch.degraded_hu[:, 1:2][batch.valid].round().unique().tolist() == [-30, 30]


def test_other_doses_run_from_half_the_sites_to_the_full_dose():
    reference = torch.zeros(1, 20, 20)
    scale = draw(reference, reference + 1, (False,), other_dose_share=0.5).degraded_hu[:, 1, 0, 0]
    dose = 1 / (1 + 3 * scale.square())
    assert ((dose - 0.25).abs() < 1e-5).float().mean() == pytest.approx(0.5, abs=0.06)
    assert 0.125 <= dose.min() < 0.135 and dose.max() > 0.95


def test_a_noisier_reference_gets_the_low_dose_noise_that_belongs_to_it():
    noise = 3**0.5 * 10 * torch.randn(1, 200, 200, generator=torch.manual_seed(0))  # the scan's own is 10 HU
    batch = draw(0 * noise, noise, (False,), simulated=True, reference_noise_hu=18)
    added = batch.reference_hu.square().mean((1, 2, 3))
    missing = (batch.degraded_hu[:, 1:2] - batch.reference_hu).square().mean((1, 2, 3))
    assert (added == 0).float().mean() == pytest.approx(10 / 18, abs=0.06)
    assert (added + 100).sqrt().max() == pytest.approx(18, rel=0.15)
    for some in (added == 0, added > 100):
        assert missing[some].mean() / (100 + added[some].mean()) == pytest.approx(3, rel=0.05)
    assert not draw(0 * noise, noise, (False,), reference_noise_hu=18).reference_hu.any()  # a real pair
