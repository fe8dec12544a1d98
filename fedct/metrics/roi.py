"""CT numbers in a circle, and the contrast-to-noise ratio of two circles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedct.core.volume import Hu
from fedct.errors import InputError


class RoiValues(NamedTuple):
    mean_hu: float
    sd_hu: float  # of a sample: divided by n - 1


@dataclass(frozen=True)
class Circle:
    """The pixels whose centres lie in it or on it. The top left pixel's centre is column 0, row 0."""

    column: float
    row: float
    radius_px: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.column + self.row + self.radius_px) and self.radius_px >= 1):
            raise InputError(
                f"The ROI at {self} is no circle. Give finite numbers and a radius of at least 1."
            )

    def __str__(self) -> str:
        return f"column {self.column:g}, row {self.row:g}, radius {self.radius_px:g} px"

    def measure(self, hu: Hu) -> RoiValues:
        """Nothing is clipped. A part of a circle would pass for the whole, so that is refused."""
        centre = self.row, self.column
        first = [math.ceil(at - self.radius_px) for at in centre]
        last = [math.floor(at + self.radius_px) for at in centre]
        if min(first) < 0 or last[0] >= hu.shape[0] or last[1] >= hu.shape[1]:
            raise InputError(
                f"The ROI at {self} leaves the image, which has {hu.shape[1]} columns and {hu.shape[0]} rows. "
                "Move it or make it smaller."
            )
        rows, columns = np.mgrid[first[0] : last[0] + 1, first[1] : last[1] + 1]
        inside = (rows - self.row) ** 2 + (columns - self.column) ** 2 <= self.radius_px**2
        values = hu[rows[inside], columns[inside]].astype(np.float64)
        if np.isnan(values).any():
            raise InputError(f"The ROI at {self} covers padding. Move it into the scanned field.")
        return RoiValues(float(values.mean()), float(values.std(ddof=1)))


def cnr(target: RoiValues, background: RoiValues) -> float | None:
    """The difference of the means over the background's noise. None for a background without any."""
    return abs(target.mean_hu - background.mean_hu) / background.sd_hu if background.sd_hu else None
