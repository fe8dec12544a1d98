"""Tolerances, and verdicts that allow for chance."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedct.core.limits import require_within
from fedct.core.protocol import Degradation
from fedct.metrics.intervals import Estimate, estimate

Verdict = Literal["pass", "unsure", "fail"]

_MOST_GROUPS = 10
_ROUNDING = 1e-5  # float32's, so that an untouched image passes a limit of exactly 1


@dataclass(frozen=True)
class Tolerances:
    """docs/qa.md gives the reason for each. Those after the biases are ratios to the figure before restoring."""

    bias_hu: float = 2.0
    bias_share: float = 0.01  # of a material's contrast, where that allows more
    noise: float = 1.0
    texture_change: float = 0.25  # of the noise's mean frequency
    sharpness: float = 0.85  # f50 of edges that stand clear of the noise
    faint_sharpness: float = 0.5  # f50 of an edge as faint as the noise
    detectability: float = 0.95
    lesion_contrast: float = 0.9  # the share that must be left

    def __post_init__(self) -> None:
        ratios = {name: value for name, value in vars(self).items() if name != "bias_hu"}
        require_within(0, 1000, bias_hu=self.bias_hu)
        require_within(0, 3, **ratios)

    @classmethod
    def usual(cls, degradation: Degradation) -> Tolerances:
        """A cone-beam scan's HU serve to compute dose, and must be recovered where a low dose's need only stay."""
        return cls(bias_hu=10.0, bias_share=0.05) if degradation == "cone_beam" else cls()


@dataclass(frozen=True)
class Check:
    key: str
    title: str
    unit: str  # of the three figures
    normal: float | None  # None without a normal-dose scan
    input: float
    restored: float
    judged: Estimate  # the change: a ratio, or else a difference in HU
    ratio: bool
    low: float | None
    high: float | None

    @property
    def verdict(self) -> Verdict:
        """Unsure while the 95% interval reaches across a limit."""
        least, most = self.judged.interval or (-math.inf, math.inf)
        low = -math.inf if self.low is None else self.low - _ROUNDING
        high = math.inf if self.high is None else self.high + _ROUNDING
        if low <= least and most <= high:
            return "pass"
        return "fail" if most < low or least > high else "unsure"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=["pass", "unsure", "fail"].index)


def jackknife(figure: Callable[[np.ndarray], float], stacks: int) -> Estimate:
    """A figure of all stacks, with the interval that leaving out each group of them implies.

    The groups are runs of stacks, because neighbours in a real scan share slices, anatomy and noise.
    """
    every = np.arange(stacks)
    groups = np.array_split(every, min(_MOST_GROUPS, max(2, stacks // 2)))
    spread = estimate((len(groups) - 1) * figure(np.delete(every, group)) for group in groups)
    return Estimate(figure(every), len(groups), spread.margin)
