"""Which slices of two series show the same place."""

import math
from bisect import bisect_left

from fedct.dicom.series import Series
from fedct.dicom.stacks import SAME_POSITION_MM, positions_mm

_SAME_CORNER_PX = 0.25


def matching_slices(a: Series, b: Series) -> list[tuple[int, int]]:
    """Index pairs on one grid at one position. Geometry alone decides: the caller compares the patients."""
    if not a.grid.matches(b.grid):
        return []
    # Along a's normal, which may differ from b's in the last decimal.
    along_mm = positions_mm([a.headers[0], *b.headers])[1:]
    corner_slack_mm = SAME_POSITION_MM + _SAME_CORNER_PX * min(a.spacing_mm)
    pairs = []
    j = 0
    for i, position_mm in enumerate(a.positions_mm):
        j = bisect_left(along_mm, position_mm - SAME_POSITION_MM, lo=j)
        if (
            j < len(b)
            and along_mm[j] <= position_mm + SAME_POSITION_MM
            and math.dist(a.headers[i].corner_mm, b.headers[j].corner_mm) <= corner_slack_mm
        ):
            pairs.append((i, j))
            j += 1
    return pairs
