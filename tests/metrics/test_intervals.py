import numpy as np
import pytest
from scipy import stats

from fedct.metrics.intervals import estimate


@pytest.mark.parametrize("n", [2, 3, 30])
def test_the_interval_is_scipys(n):
    values = np.random.default_rng(n).normal(40, 2, n)
    assert estimate(values).interval == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )


def test_one_value_has_no_interval():
    assert estimate([1.5]).interval is None
    assert f"{estimate([1.5]):+.1f}" == "+1.5" and f"{estimate([1, 2, 3]):+.1f}" == "+2.0 ± 2.5"
