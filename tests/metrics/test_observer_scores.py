"""The pinned values come from piq 0.8.0, torchmetrics 1.9.0, lpips 0.1.4 and MeTriX MuX's NQM in Octave."""

import math

import numpy as np
import pytest

from fedct.metrics.fsim import fsim
from fedct.metrics.grey import GreyPair
from fedct.metrics.nqm import nqm
from fedct.metrics.scores import Unscorable
from fedct.metrics.vgg import Vgg16
from fedct.metrics.vif import vif
from tests.metrics.cases import narrow_vgg, phantom

WIDE, SOFT = (-1000, 1000), (-160, 240)


def vgg16_distance(pair):
    seen = Vgg16(narrow_vgg()).compare(pair)
    return seen and seen.distance


each_score = pytest.mark.parametrize("score", [fsim, vif, nqm, vgg16_distance])


@pytest.mark.parametrize(
    ("shape", "window_hu", "expected"),
    [
        ((128, 128), WIDE, {fsim: 0.9281071, vif: 0.6250862, nqm: 22.8282155}),
        ((96, 150), SOFT, {fsim: 0.8673922, vif: 0.3589346, nqm: 11.2942841}),
        ((61, 47), WIDE, {fsim: 0.9427738, vif: 0.6254933, vgg16_distance: 0.0940515}),
        ((386, 402), WIDE, {fsim: 0.9530832, vif: 0.5426962, nqm: 27.1004987}),
    ],
)
def test_scores_equal_those_of_outside_implementations(shape, window_hu, expected):
    pair = GreyPair.of(*phantom(*shape), window_hu)
    assert {score: score(pair) for score in expected} == pytest.approx(expected, abs=2e-6)


def test_pooled_features_are_those_of_the_last_block():
    features = Vgg16(narrow_vgg()).compare(GreyPair.of(*phantom(61, 47), WIDE)).reference_features
    assert features[:4] == pytest.approx([0.3544, 0.4352, 0.1042, 0.5241], abs=1e-4)


@pytest.mark.parametrize("shape", [(64, 128), (65, 127)])
def test_nqm_sees_a_faint_grating_only_above_the_threshold(shape):
    """Each grating lies in one band. At 4 cycles, 4.17% of the mean grey is visible: here 41.7 HU."""
    rows, columns = np.indices(shape) / np.array(shape)[:, None, None]
    reference = 700 * np.cos(2 * np.pi * 32 * columns + 1)
    grating = np.cos(2 * np.pi * 4 * rows + 1)
    assert nqm(GreyPair.of(reference + 40 * grating, reference, WIDE)) > 60
    visible = 100 * grating * (abs(100 * grating) > 41.7)
    expected = 20 * math.log10(np.linalg.norm(reference) / np.linalg.norm(visible))
    assert nqm(GreyPair.of(reference + 100 * grating, reference, WIDE)) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(("score", "best"), [(fsim, 1), (vif, 1), (nqm, 100), (vgg16_distance, 0)])
def test_equal_images_score_best(score, best):
    _, reference = phantom(50, 45)
    assert score(GreyPair.of(reference, reference, WIDE)) == pytest.approx(best, abs=1e-6)


@each_score
def test_what_lies_under_the_other_images_padding_does_not_count(score):
    image, reference = phantom(96, 96)
    reference[:, :30] = np.nan
    before = score(GreyPair.of(image, reference, WIDE))
    image[:, :30] = 900
    assert math.isfinite(before) and score(GreyPair.of(image, reference, WIDE)) == before


def test_vif_with_a_padded_side_is_that_of_the_rest():
    image, reference = phantom(96, 120)
    rest = vif(GreyPair.of(image[:, :70], reference[:, :70], WIDE))
    image[:, 70:] = np.nan
    assert vif(GreyPair.of(image, reference, WIDE)) == pytest.approx(rest)


@each_score
def test_a_blank_reference_has_no_score_and_a_blank_image_a_poor_one(score):
    image, reference = phantom(48, 48)
    air = np.full_like(image, -1024)
    for pair in ((air, air), (image, air), (image, air + 1024), (air * np.nan, reference)):
        assert score(GreyPair.of(*pair, WIDE)) is None
    fair, poor = (score(GreyPair.of(one, reference, WIDE)) for one in (image, air))
    assert math.isfinite(poor) and (poor > fair if score is vgg16_distance else poor < fair)


@pytest.mark.parametrize(("score", "least_px"), [(fsim, 8), (vif, 41), (nqm, 8), (vgg16_distance, 16)])
def test_the_smallest_slice_scores_and_a_smaller_one_is_refused(score, least_px):
    assert math.isfinite(score(GreyPair.of(*phantom(least_px, least_px), WIDE)))
    with pytest.raises(Unscorable, match=f"has {least_px - 1} x 50"):
        score(GreyPair.of(*phantom(least_px - 1, 50), WIDE))
