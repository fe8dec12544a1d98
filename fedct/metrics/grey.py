"""Two slices as a screen shows them, for the scores that model an observer."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedct.core.hounsfield import AIR_HU
from fedct.core.volume import Hu
from fedct.metrics.scores import Unscorable, check_slices

WHITE = 255.0
"""The published constants of FSIM and VIF assume this scale."""

Grey = NDArray[np.float64]


class GreyPair(NamedTuple):
    image: Grey  # (rows, columns), 0 to WHITE, not rounded
    reference: Grey
    counted: NDArray[np.bool_]

    @classmethod
    def of(cls, image_hu: Hu, reference_hu: Hu, window_hu: tuple[float, float]) -> GreyPair:
        """A pixel that is NaN in either becomes air in both, since filters reach over it, and does not count."""
        check_slices(image_hu, reference_hu, window_hu)
        low, high = window_hu
        padded = np.isnan(image_hu) | np.isnan(reference_hu)
        image, reference = (
            (np.clip(np.where(padded, AIR_HU, hu), low, high, dtype=np.float64) - low)
            * (WHITE / (high - low))
            for hu in (image_hu, reference_hu)
        )
        return cls(image, reference, ~padded)

    @property
    def blank(self) -> bool:
        """Whether the reference shows nothing that an image could keep or lose."""
        shown = self.reference[self.counted]
        return not shown.size or shown.min() == shown.max()

    def require_side(self, least_px: int, score: str) -> None:
        rows, columns = self.image.shape
        if min(rows, columns) < least_px:
            raise Unscorable(
                f"{score} needs at least {least_px} x {least_px} pixels, and a slice has {rows} x {columns}. "
                "Score larger images, or leave it out."
            )
