"""What steps of DP-SGD cost, by Rényi differential privacy for the Poisson-sampled Gaussian mechanism."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ORDERS = (*(1 + n / 4 for n in range(1, 20)), *range(6, 20), *(round(20 * 1.2**n) for n in range(30)))
LEAST_NOISE, MOST_NOISE = 0.3, 1e4


class Steps(NamedTuple):
    noise_multiplier: float
    sample_rate: float
    steps: int


def epsilon_of(history: Iterable[Steps], delta: float) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    costs = [one.steps * _step_cost(one.noise_multiplier, one.sample_rate) for one in history if one.steps]
    if not costs:
        return 0.0
    with warnings.catch_warnings(action="ignore"):  # that another order might give a smaller bound
        return max(0.0, float(get_privacy_spent(orders=ORDERS, rdp=sum(costs), delta=delta)[0]))


def least_noise(is_enough: Callable[[float], bool]) -> float | None:
    """To within a thousandth. None if no noise is enough."""
    low, high = LEAST_NOISE, MOST_NOISE
    if not is_enough(high):
        return None
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


@functools.lru_cache(maxsize=4096)
def _step_cost(noise_multiplier: float, sample_rate: float) -> NDArray[np.float64]:
    from opacus.accountants.analysis.rdp import compute_rdp

    return compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=ORDERS)
