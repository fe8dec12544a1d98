"""A mean over patients, and how far it can be trusted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Estimate:
    mean: float
    n: int
    margin: float | None  # half the width of the 95% interval; None for a single value

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    def __format__(self, spec: str) -> str:
        mean = format(self.mean, spec)
        return mean if self.margin is None else f"{mean} ± {format(self.margin, spec.lstrip('+'))}"


def estimate(values: Iterable[float]) -> Estimate:
    """Student's interval for independent values: one for each patient, never for each slice."""
    values = [float(value) for value in values]
    if (n := len(values)) == 1:
        return Estimate(values[0], n, None)
    from scipy.special import stdtrit  # a single patient is spared its import

    return Estimate(fmean(values), n, float(stdtrit(n - 1, 0.975)) * stdev(values) / math.sqrt(n))
