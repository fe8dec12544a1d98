"""A CT series in memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Hu = NDArray[np.float32]
"""Hounsfield units. NaN marks padding: pixels outside the scanned field, which are never image."""


@dataclass(frozen=True)
class Volume:
    hu: Hu  # (slices, rows, columns), ordered by position
    spacing_mm: tuple[float, float]  # between rows, between columns
    adjoins: tuple[bool, ...]  # whether each slice directly follows the one before; the first never does


def context_indices(adjoins: tuple[bool, ...], index: int, reach: int) -> list[int]:
    """A slice and its `reach` neighbours on each side. Past an end or a gap, the last slice stands in."""
    first = last = index
    while first > index - reach and adjoins[first]:
        first -= 1
    while last < index + reach and last + 1 < len(adjoins) and adjoins[last + 1]:
        last += 1
    return [min(max(index + offset, first), last) for offset in range(-reach, reach + 1)]


def spread_runs(count: int, runs: int, length: int) -> list[int]:
    """Indices of evenly spread runs of consecutive slices, or all `count` if the runs would cover them."""
    if runs * length >= count:
        return list(range(count))
    starts = ((2 * run + 1) * count // (2 * runs) - length // 2 for run in range(runs))
    return [start + offset for start in starts for offset in range(length)]
