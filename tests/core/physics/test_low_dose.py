from dataclasses import replace

import numpy as np
import pytest
import torch

from fedct.core.hardware import CPU
from fedct.core.physics.low_dose import Scanner, fit_scanner, missing_noise, smooth_kernel, with_noise
from fedct.core.physics.noise import PATCH_PX, noise_level_hu, noise_spectrum
from fedct.core.physics.phantoms import generate_phantom
from fedct.core.volume import Volume

AXIS = torch.arange(192) - 95.5
RADIUS = (AXIS.square() + AXIS[:, None].square()).sqrt()
WATER = torch.where(RADIUS < 80, 0.0, -1000.0).expand(6, -1, -1)
INSIDE = RADIUS < 70
ADJOINS = (False, *[True] * 5)


def noise_for(hu, scanner, dose, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return torch.stack(list(missing_noise(hu, ADJOINS, scanner, dose, rng)))


def correlation(a, b):
    return np.corrcoef(a.flatten(), b.flatten())[0, 1]


@pytest.mark.parametrize("dose", [0.02, 0.05, 0.1, 0.25, 0.75])
def test_water_keeps_its_mean_and_gains_the_missing_variance(dose):
    scanner = Scanner(pixel_mm=1.2)
    noise = noise_for(WATER, scanner, dose)[:, INSIDE]
    assert abs(noise.mean()) < 1
    assert noise.var() / noise_for(WATER, scanner, 0.5, 1)[:, INSIDE].var() == pytest.approx(
        1 / dose - 1, rel=0.08
    )


def test_electronic_noise_matters_when_photons_are_few():
    scanner = Scanner(pixel_mm=1.2, photons=1e4)
    low, high = (noise_for(WATER, scanner, dose)[:, INSIDE].var() for dose in (0.05, 0.5))
    assert low / high > 1.15 * 19


def test_the_full_dose_adds_nothing():
    assert not noise_for(WATER, Scanner(1.2), 1).any()


@pytest.mark.parametrize(("cutoff", "photons", "along"), [(0.25, 3e4, 0.0), (0.8, 3e5, 0.6), (0.4, 1e5, 0.3)])
def test_added_noise_is_as_strong_fine_and_continuous_as_the_series_own(cutoff, photons, along):
    own = noise_for(WATER, Scanner(1.2, photons, smooth_kernel(cutoff), along), 0.5, seed=1)
    scanner = fit_scanner(Volume(with_noise(WATER, own, -1024.0).numpy(), (1.2, 1.2), ADJOINS), CPU)
    added = noise_for(WATER, scanner, 0.5, seed=2)
    assert float(added[:, INSIDE].std() / own[:, INSIDE].std()) == pytest.approx(1, rel=0.08)
    for dimension in (0, 1, 2):
        grain = [correlation(n[1:][:, INSIDE], n.roll(1, dimension)[1:][:, INSIDE]) for n in (own, added)]
        assert grain[1] == pytest.approx(grain[0], abs=0.07)


def test_anatomy_is_not_taken_for_noise():
    phantom = generate_phantom(3, slices=6, size_px=256)
    body = phantom.clean_hu > -200
    added = noise_for(torch.from_numpy(phantom.scan.hu), fit_scanner(phantom.scan, CPU), 0.5).numpy()
    assert added[body].std() == pytest.approx((phantom.scan.hu - phantom.clean_hu)[body].std(), rel=0.12)


@pytest.mark.parametrize("hu", [WATER, torch.full((6, 40, 40), -1000.0), torch.zeros(6, 9, 15)])
def test_a_series_without_measurable_noise_gets_the_papers_photons(hu):
    scanner = fit_scanner(Volume(hu.numpy(), (1.2, 1.2), ADJOINS), CPU)
    assert scanner == replace(Scanner(1.2), measured=False)
    assert noise_for(hu, scanner, 0.25).shape == hu.shape


def test_clipping_leaves_padding_and_lower_values_alone():
    result = with_noise(torch.tensor([torch.nan, -1100, -1000]), torch.full((3,), -200.0), -1024.0)
    assert result[0].isnan() and result[1:].tolist() == [-1100, -1024]


def test_white_noise_has_a_flat_spectrum():
    spectrum = noise_spectrum(10 * torch.randn(2000, PATCH_PX, PATCH_PX, generator=torch.manual_seed(0)))
    assert spectrum[2:].numpy() == pytest.approx(100, rel=0.06)
    assert noise_level_hu(spectrum) == pytest.approx(10, rel=0.02)


def test_phantoms_repeat_by_seed_and_hold_lesions_lung_and_bone():
    first, again, other = (generate_phantom(seed, 6, 128) for seed in (1, 1, 2))
    assert np.array_equal(first.scan.hu, again.scan.hu)
    assert np.abs(first.clean_hu - other.clean_hu).mean() > 20
    assert first.lesions.any() and first.clean_hu.max() > 400
    assert ((first.clean_hu > -900) & (first.clean_hu < -800)).sum() > 500
