import math
from dataclasses import astuple

import numpy as np
import pytest
from scipy.ndimage import binary_dilation
from skimage import metrics

from fedct.errors import InputError
from fedct.metrics.scores import MAX_PSNR_DB, Scores, mean_scores, score_slice

PERFECT = Scores(MAX_PSNR_DB, 1, 0, 0)


def noisy_pair(rng, shape):
    reference = rng.normal(0, 60, shape).cumsum(axis=1).astype(np.float32)
    return reference + rng.normal(5, rng.uniform(1, 80), shape).astype(np.float32), reference


def shifted(hu, low=-1000, high=1000):
    return hu.clip(low, high).astype(float) - low


@pytest.mark.parametrize("seed", range(12))
def test_scores_equal_those_of_scikit_image(seed):
    rng = np.random.default_rng(seed)
    image, reference = noisy_pair(
        rng, [(7, 7), (70, 9), (71, 30)][seed] if seed < 3 else rng.integers(7, 200, 2)
    )
    low, high = [(-1000, 1000), (-160, 240)][seed % 2]
    x, y = shifted(image, low, high), shifted(reference, low, high)
    expected = (
        metrics.peak_signal_noise_ratio(y, x, data_range=high - low),
        metrics.structural_similarity(x, y, data_range=high - low),
        math.sqrt(metrics.mean_squared_error(x, y)),
        abs(x - y).mean(),
    )
    assert astuple(score_slice(image, reference, (low, high))) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("window_hu", "psnr"), [((-1000, 1000), 46.02), ((-160, 240), 32.04)])
def test_a_constant_error_scores_by_the_window(window_hu, psnr):
    water = np.zeros((16, 16), np.float32)
    scores = score_slice(water + 10, water, window_hu)
    assert (scores.psnr, scores.rmse, scores.mae) == pytest.approx((psnr, 10, 10), abs=0.005)


def test_padding_in_either_image_is_left_out():
    image, reference = noisy_pair(np.random.default_rng(0), (90, 40))
    _, ssim_map = metrics.structural_similarity(
        shifted(image), shifted(reference), data_range=2000, full=True
    )
    image[:9, :9] = reference[60:70, 30:] = np.nan
    padded = np.isnan(image - reference)
    clear = ~binary_dilation(padded, np.ones((7, 7)))
    scores = score_slice(image, reference)
    assert scores.ssim == pytest.approx(ssim_map[3:-3, 3:-3][clear[3:-3, 3:-3]].mean())
    assert scores.mae == pytest.approx(abs(shifted(image) - shifted(reference))[~padded].mean())


@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (40, 3), (20, 20)])
def test_degenerate_slices_score_finitely(shape):
    image, reference = noisy_pair(np.random.default_rng(0), shape)
    air = np.full(shape, -1024, np.float32)
    for pair in ((image, image), (air, air + 10), (air * np.nan, image)):
        assert astuple(score_slice(*pair)) == pytest.approx(astuple(PERFECT))
    for pair in ((image, reference), (image, air), (air * np.inf, image)):
        scores = score_slice(*pair)
        assert np.isfinite(astuple(scores)).all() and -1 <= scores.ssim < 1


@pytest.mark.parametrize("window_hu", [(40, 40), (400, 40), (math.nan, 1), (0, math.inf)])
def test_a_window_must_be_a_range(window_hu):
    with pytest.raises(InputError, match="lower end"):
        score_slice(np.zeros((8, 8)), np.zeros((8, 8)), window_hu)


def test_the_mean_is_taken_score_by_score():
    assert mean_scores(iter([Scores(30, 0.5, 4, 2), Scores(40, 1, 2, 0)])) == Scores(35, 0.75, 3, 1)
