import tracemalloc
from itertools import repeat

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fedct.metrics.scores import Unscorable
from fedct.metrics.synthrad import synthrad_scores
from tests.metrics.cases import masked_phantom


def scores(volumes, year):
    return synthrad_scores(zip(*volumes, strict=True), volumes[0].shape, year)


@pytest.mark.parametrize("shape", [(7, 9, 8), (20, 150, 31)])
def test_2023_equals_scikit_image(shape):
    image, reference, mask = volumes = masked_phantom(*shape)
    x, y = (np.where(mask, hu.clip(-1024, 3000).astype(float) + 1024, 0) for hu in (image, reference))
    _, ssim = structural_similarity(x, y, data_range=4024, full=True)
    inner = (slice(3, -3),) * 3
    expected = (
        abs(image.astype(float) - reference)[mask].mean(),
        peak_signal_noise_ratio(y[mask], x[mask], data_range=4024),
        ssim[inner][mask[inner]].mean(),
    )
    assert scores(volumes, 2023) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 30, 40), (39.181810, 38.610363, 0.9667696)),
        ((12, 101, 110), (39.425033, 38.798069, 0.9928429)),
        ((104, 40, 33), (39.482959, 38.780555, 0.9924402)),
    ],
)
def test_2025_equals_the_organisers_code(shape, expected):
    assert scores(masked_phantom(*shape), 2025) == pytest.approx(expected, rel=1e-6)


def test_padding_counts_as_the_lowest_value():
    image, reference, mask = masked_phantom(8, 20, 20)
    image[:, 8:11] = -1024
    expected = scores((image, reference, mask), 2023)
    image[:, 8:11] = np.nan
    assert scores((image, reference, mask), 2023) == expected


@pytest.mark.parametrize("year", [2023, 2025])
def test_air_is_perfect_and_an_empty_mask_is_refused(year):
    air = np.full((8, 9, 10), -1000, np.float32)
    assert scores((air, air, air < 0), year) == pytest.approx((0, 100, 1))
    with pytest.raises(Unscorable, match="mask is empty"):
        scores((air, air, air > 0), year)


def test_2023_refuses_a_volume_thinner_than_its_window():
    with pytest.raises(Unscorable, match="6 x 20 x 20"):
        scores(masked_phantom(6, 20, 20), 2023)


def test_memory_does_not_grow_with_the_slices():
    one = [volume[0] for volume in masked_phantom(1, 64, 64)]
    peaks = []
    for count in (10, 100):
        tracemalloc.start()
        synthrad_scores(repeat(one, count), (count, 64, 64), 2023)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
