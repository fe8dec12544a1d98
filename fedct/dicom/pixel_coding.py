"""Stored values to Hounsfield units and back, with the rules for padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedct.core.volume import Hu

PADDING_CEILING_HU = -1500.0
"""Nothing real is this far below air, so such a pixel is padding whether or not the header says so."""
_WRAPPED_FLOOR_HU = 40_000.0  # where a negative padding value lands if it is stored without a sign

Stored = NDArray[Any]


@dataclass(frozen=True)
class PixelCoding:
    slope: float  # positive
    intercept: float
    signed: bool
    declared_padding: tuple[int, int] | None = None  # first and last stored value

    def to_hu(self, stored: Stored) -> Hu:
        hu = self.rescaled(stored)
        hu[self.padding(stored)] = np.nan
        return hu

    def rescaled(self, stored: Stored) -> Hu:
        """With the padding at its own value."""
        hu = stored.astype(np.float32, order="C")
        if self.slope != 1:
            hu *= np.float32(self.slope)
        hu += np.float32(self.intercept)
        return hu

    def padding(self, stored: Stored) -> NDArray[np.bool_]:
        mask = ~(stored >= self._lowest_real)  # also the NaN of a volume
        corner = stored[0, 0]
        if (
            not self.signed
            and corner >= 2**15
            and self.slope * int(corner) + self.intercept > _WRAPPED_FLOOR_HU
        ):
            mask |= _outside_field(stored == corner)
        if self.declared_padding and self.declared_padding[1] >= self._lowest_real:
            # Air, lung or even water has the declared value too, so it counts only outside the field.
            mask |= _outside_field(mask | self._is_declared(stored))
        return mask

    def to_stored(self, hu: Hu, source: Stored) -> Stored:
        """Encode in 16 bits, saturating. `source` keeps its padding, and no other pixel becomes padding."""
        limits = np.iinfo(np.int16 if self.signed else np.uint16)
        lowest = max(limits.min, self._lowest_real)
        padded = self.padding(source)
        steps = np.rint((hu - np.float32(self.intercept)) / np.float32(self.slope))
        np.clip(steps, lowest, limits.max, out=steps)
        np.copyto(steps, source, where=padded)
        stored = steps.astype(limits.dtype)
        if self.declared_padding and self.declared_padding[1] >= lowest:
            first, last = self.declared_padding
            # Leaving a whole range would change lung by more than rounding, so there only the rim moves.
            collides = (
                self._is_declared(stored) & (stored != source) if first == last else self.padding(stored)
            )
            stored[collides & ~padded] = last + 1 if last < limits.max else max(first - 1, lowest)
        return stored

    @property
    def _lowest_real(self) -> int:
        return int((PADDING_CEILING_HU - self.intercept) // self.slope) + 1

    def _is_declared(self, stored: Stored) -> NDArray[np.bool_]:
        assert self.declared_padding
        return (stored >= self.declared_padding[0]) & (stored <= self.declared_padding[1])


def _outside_field(candidates: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A scanned field is convex, so padding runs unbroken to the border along both its row and its column."""
    along_columns, along_rows = (
        np.logical_and.accumulate(candidates, axis)
        | np.flip(np.logical_and.accumulate(np.flip(candidates, axis), axis), axis)
        for axis in (0, 1)
    )
    return along_columns & along_rows
