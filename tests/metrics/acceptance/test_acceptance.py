"""Restorations whose faults are known must fail the checks for those faults, and no others."""

import math

import numpy as np
import pytest
from scipy import ndimage

from fedct.core.physics.phantoms import generate_phantom
from fedct.errors import FedctError, InputError
from fedct.metrics.acceptance.acceptance import accept, judge
from fedct.metrics.acceptance.stacks import Simulator, Stack, untouched
from fedct.metrics.acceptance.targets import radii_mm
from fedct.metrics.acceptance.uniform import find_phantom


def images(degradation):
    simulator = Simulator(0.25, degradation)
    anatomy = simulator.anatomy(generate_phantom(0, 6).scan, 3, [range(n, n + 3) for n in range(4)])
    return simulator.water_phantom(6), anatomy


@pytest.fixture(scope="module")
def low_dose():
    return images("low_dose")


@pytest.fixture
def checks(low_dose):
    phantom, anatomy = low_dose
    return lambda restore: judge(restore, phantom, None, anatomy).checks


def failed(checks):
    return {key for key, check in checks.items() if check.verdict == "fail"}


def test_an_untouched_full_dose_passes():
    result = accept(untouched, 1, repeats=6)
    assert result.verdict == "pass"
    assert all(check.normal == check.input == check.restored for check in result.checks.values())
    assert result.checks["hu_bone"].restored == pytest.approx(900, abs=1)


def test_a_quarter_dose_doubles_the_noise_and_each_slice_has_its_own(low_dose):
    stack = low_dose[0].stacks[0]
    low_hu, normal_hu = (
        one.scan()[:, 156:356, 156:356].reshape(3, -1) for one in (stack, stack.at_normal_dose())
    )
    assert low_hu.std() == pytest.approx(2 * normal_hu.std(), rel=0.01)
    assert np.corrcoef(low_hu) == pytest.approx(np.eye(3), abs=0.03)


def test_an_offset_of_20_hu_fails_every_ct_number(checks):
    found = checks(lambda hu: hu[1] + 20)
    assert failed(found) == {key for key in found if key.startswith("hu_")}
    assert [found[key].judged.mean for key in failed(found)] == pytest.approx([20] * 8, abs=1e-3)


def test_a_blur_fails_on_resolution_by_the_amount_that_theory_gives(checks):
    found = checks(lambda hu: ndimage.gaussian_filter(hu[1], 1))
    assert {"f50_100", "f50_300", "f50_900", "texture"} <= failed(found)
    assert found["f50_900"].judged.mean == pytest.approx(0.45 / math.hypot(0.45, 380 / 512), rel=0.02)
    # A mild blur can be undone, so it takes nothing from an observer who is nearly ideal.
    assert found["detectability"].judged.mean == pytest.approx(1, abs=0.02)


def test_a_blur_across_slices_shows_in_the_lesion_alone(checks):
    found = checks(lambda hu: hu.mean(0))
    assert found["noise"].judged.mean == pytest.approx(3**-0.5, rel=0.02)
    assert found["f50_30"].judged.mean == pytest.approx(1, abs=0.001)
    # An 8 mm sphere fills 62% of the region in each neighbour, 3 mm away.
    assert found["lesion"].verdict == "fail"
    assert found["lesion"].judged.mean == pytest.approx((1 + 2 * 0.62) / 3, abs=0.03)


def test_a_flat_image_fails_and_one_that_is_not_finite_is_an_error(checks):
    assert {"f50_900", "detectability", "lesion"} <= failed(checks(lambda hu: 0 * hu[1]))
    with pytest.raises(FedctError, match="not finite"):
        checks(lambda hu: np.nan * hu[1])


def test_a_cone_beam_scan_that_keeps_its_shading_fails():
    phantom, anatomy = images("cone_beam")
    found = judge(untouched, phantom, phantom.at_normal_dose(), anatomy, "cone_beam").checks
    assert found["hu_background"].judged.mean < -50  # cupping
    assert (found["hu_background"].verdict, found["hu_anatomy"].verdict) == ("fail", "fail")
    edge = found["f50_900"]
    assert edge.verdict == "pass" and edge.judged.mean == pytest.approx(edge.restored / edge.normal)


def test_anatomy_without_room_for_a_lesion_is_refused(low_dose):
    lung = Stack(np.full((3, 64, 64), -800, np.float32), 1, 3)
    with pytest.raises(InputError, match="0 of 4 slices have an even organ"):
        judge(untouched, low_dose[0], None, [lung] * 4)


def water(width_mm=200, noise_hu=30, slices=12):
    """Off centre, on a table that it touches, in a padded field, with pixels of 1.5 mm."""
    radius_mm = radii_mm(201, 1.5)
    hu = np.where(np.roll(radius_mm, (10, -15), (0, 1)) < width_mm / 2, 0.0, -1000)
    hu[176:184, 50:120] = 200
    hu = hu + noise_hu * np.random.default_rng(0).standard_normal((slices, 201, 201))
    return np.where(radius_mm < 150, hu, np.nan).astype(np.float32)


def find(hu):
    return find_phantom(hu.__getitem__, (False, *[True] * (len(hu) - 1)), 1.5, 3, 1, 20)


def test_the_phantom_is_found_without_its_end_and_its_other_modules():
    hu = water()
    hu[0] -= 40
    hu[10, 100, 100] += 600
    hu[11, 100:112, 60:72] += 120
    phantom = find(hu)
    assert math.dist(phantom.circle.centre, (110, 85)) <= 1.5
    assert 1.5 * phantom.circle.radius_px == pytest.approx(88, abs=3)
    np.testing.assert_array_equal([stack.hu[1] for stack in phantom.stacks], hu[2:9])


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (lambda: generate_phantom(0, 8).scan.hu, "8 are not uniform"),
        (lambda: water(width_mm=120), "12 show nothing wide enough"),
        (lambda: water(noise_hu=0), "12 hold no noise"),
        (lambda: water()[:7], "7 of its 7 slices show a uniform phantom. At least 8"),
        (lambda: water(slices=20) + 16 * (radii_mm(201, 1.5) < 9), "mean of its slices shows inserts"),
    ],
)
def test_what_is_no_uniform_phantom_is_refused(scan, message):
    with pytest.raises(InputError, match=message):
        find(scan())
