import math

import numpy as np
import pytest

from fedct.errors import InputError
from fedct.metrics.roi import Circle, RoiValues, cnr

RAMP_HU = np.add.outer(1000 * np.arange(8), np.arange(12)).astype(np.float32)


def test_a_circle_is_given_by_column_then_row_and_is_not_clipped():
    # The centre and its four neighbours, which differ from it by 1 and by 1,000 HU.
    assert Circle(10, 6, 1).measure(RAMP_HU) == pytest.approx((6010, math.sqrt((2 + 2e6) / 4)))
    assert Circle(0.5, 0.5, 1).measure(RAMP_HU).mean_hu == 500.5


def test_cnr_divides_by_the_backgrounds_noise():
    assert cnr(RoiValues(30, 99), RoiValues(60, 12)) == 2.5
    assert cnr(RoiValues(30, 99), RoiValues(60, 0)) is None


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ((11, 4, 1), "leaves"),
        ((4, 7, 1), "leaves"),
        ((0, 4, 1), "leaves"),
        ((4, 4, 1e300), "leaves"),
        ((3, 2, 1), "padding"),
        ((4, 4, 0.5), "no circle"),
        ((math.nan, 4, 2), "no circle"),
    ],
)
def test_a_circle_must_lie_wholly_in_the_field(numbers, message):
    with pytest.raises(InputError, match=message):
        Circle(*numbers).measure(np.where(RAMP_HU == 2002, np.nan, RAMP_HU))
