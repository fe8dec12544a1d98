"""Each estimator against a case whose answer is known."""

import math

import numpy as np
import pytest
from scipy import ndimage, stats

from fedct.metrics.acceptance.checks import Check, jackknife
from fedct.metrics.acceptance.observer import channels, detectability
from fedct.metrics.acceptance.resolution import edge_transfer
from fedct.metrics.acceptance.spectrum import periodogram, radial_spectrum
from fedct.metrics.acceptance.targets import LESION, SPOT, radii_mm
from fedct.metrics.intervals import Estimate


def white(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def test_white_noise_has_a_flat_spectrum_whatever_the_shading():
    shading_hu = 40 + 0.02 * radii_mm(65, 0.7) ** 2
    spectrum = radial_spectrum(periodogram(20 * white(300, 65, 65) + shading_hu, 0.7), 0.7)
    assert spectrum.noise_hu == pytest.approx(20, rel=0.003)
    assert spectrum.power_hu2_mm2[1:] == pytest.approx(20**2 * 0.7**2, rel=0.08)
    assert spectrum.mean_frequency_per_mm == pytest.approx(0.25 / 0.7, rel=0.04)  # half the Nyquist frequency


def test_blurred_noise_has_a_gaussian_spectrum():
    noise_hu = ndimage.gaussian_filter(white(300, 65, 65), (0, 1, 1), mode="wrap")
    spectrum = radial_spectrum(periodogram(noise_hu, 0.5), 0.5)
    expected = 0.5**2 * np.exp(-((2 * np.pi * 0.5 * spectrum.frequency_per_mm) ** 2))
    assert spectrum.power_hu2_mm2[1:20] == pytest.approx(expected[1:20], rel=0.08)
    assert spectrum.noise_hu == pytest.approx(noise_hu.std(), rel=0.015)


@pytest.mark.parametrize(("blur_mm", "pixel_mm"), [(0.45, 0.74), (0.45, 0.4), (0.8, 0.74), (1.5, 0.98)])
def test_a_gaussian_blur_has_a_gaussian_transfer(blur_mm, pixel_mm):
    radius_mm = radii_mm(2 * round(21 / pixel_mm) + 1, pixel_mm)
    rod_hu = 50 - 100 * stats.ncx2.cdf((12.5 / blur_mm) ** 2, 2, (radius_mm / blur_mm) ** 2)  # exact
    transfer = edge_transfer(rod_hu, 25, pixel_mm)
    expected = np.exp(-2 * (np.pi * blur_mm * transfer.frequency_per_mm) ** 2)
    assert transfer.share == pytest.approx(expected, abs=0.02)
    assert transfer.f50_per_mm == pytest.approx(math.sqrt(math.log(2) / 2) / (math.pi * blur_mm), rel=0.02)


def observe(images_hu):
    return np.tensordot(images_hu, channels(33, 0.74, SPOT.diameter_mm), ((2, 3), (1, 2)))


def test_in_white_noise_the_observer_is_nearly_ideal():
    (spot_hu,), noise_hu = SPOT.image_hu(33, 0.74), 30 * white(60, 60, 33, 33)
    shading_hu = 10 * white(60, 1, 1, seed=1)
    found = detectability(observe(noise_hu + shading_hu), observe(noise_hu + shading_hu + spot_hu))
    assert found == pytest.approx(np.linalg.norm(spot_hu) / 30, rel=0.04)


@pytest.mark.parametrize("shared_noise", [True, False])
def test_few_images_do_not_flatter_the_observer(shared_noise):
    mixing, signal = white(8, 8, seed=1), np.r_[1.0, np.zeros(7)]  # d' is 1, however the channels mix
    trials = [(one, one if shared_noise else other) for one, other in white(1000, 2, 6, 8, 8)]
    squares = [detectability(one @ mixing, (other + signal) @ mixing) ** 2 for one, other in trials]
    # Uncorrected, these means are 1.29 and 1.50. Separate noise has more freedom than is assumed: it errs low.
    assert np.mean(squares) == pytest.approx(1 if shared_noise else 0.88, abs=0.04)


def test_a_sphere_keeps_its_volume_across_slices():
    volume_mm3 = LESION.image_hu(33, 0.74, 5, 3.0).sum() * 0.74**2 * 3 / LESION.contrast_hu
    assert volume_mm3 == pytest.approx(math.pi / 6 * 8**3, rel=0.03)


def test_the_jackknife_of_a_mean_is_students_interval():
    values = white(20)
    found, pairs = jackknife(lambda some: values[some].mean(), 20), values.reshape(10, 2).mean(1)
    assert found.interval == pytest.approx(stats.t.interval(0.95, 9, pairs.mean(), stats.sem(pairs)))


@pytest.mark.parametrize(
    ("mean", "verdict"), [(1.4, "pass"), (1.6, "unsure"), (-2.4, "unsure"), (2.6, "fail"), (-2.6, "fail")]
)
def test_a_verdict_needs_the_whole_interval(mean, verdict):
    assert Check("hu", "", "HU", None, 0, mean, Estimate(mean, 10, 0.5), False, -2, 2).verdict == verdict
