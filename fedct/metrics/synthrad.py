"""The masked scores of the SynthRAD challenges, on volumes that pass through a few slices at a time."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fedct.core.volume import Hu
from fedct.metrics.scores import BAND_ROWS, SSIM_SIDE_PX, Unscorable, ratio_db, ssim_of_sums, window_sums

RANGES_HU = {2023: (-1024.0, 3000.0), 2025: (-1024.0, 3071.0)}
_EXPONENTS = {2023: (1.0,), 2025: (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)}
_LEAST_SIDE_2025 = 97  # four halvings leave one window
_REACH = SSIM_SIDE_PX // 2

Inside = NDArray[np.bool_]


def synthrad_scores(
    slices: Iterable[tuple[Hu, Hu, Inside]], shape: tuple[int, int, int], year: int
) -> tuple[float, float, float]:
    """MAE in HU, PSNR in dB, and 3D SSIM (2023) or MS-SSIM (2025), from (image, reference, mask) slices.

    Padding counts as the lower end of the range, to which the organisers clip it.
    """
    low, high = RANGES_HU[year]
    if year == 2023 and min(shape) < SSIM_SIDE_PX:
        raise Unscorable(
            f"SynthRAD 2023's SSIM needs {SSIM_SIDE_PX} voxels along each axis, and a scan has "
            f"{' x '.join(map(str, shape))}. Score whole volumes."
        )
    lacking = [max(0, _LEAST_SIDE_2025 - side) * (year == 2025) for side in shape]
    (before, after), *margins = ((count // 2, count - count // 2) for count in lacking)
    scales = [_Scale(exponent, high - low) for exponent in _EXPONENTS[year]]
    absolute = squared = voxels = 0.0
    for number, (image_hu, reference_hu, inside) in enumerate(slices):
        planes = np.array([image_hu, reference_hu], np.float64)
        planes[np.isnan(planes) | ~inside] = low
        absolute += np.abs(planes[0] - planes[1]).sum()
        planes.clip(low, high, out=planes)
        planes -= low
        squared += np.square(planes[0] - planes[1]).sum()
        voxels += np.count_nonzero(inside)
        if any(lacking[1:]):
            planes, inside = np.pad(planes, [(0, 0), *margins], "edge"), np.pad(inside, margins, "edge")
        for _ in range(1 + before * (number == 0) + after * (number == shape[0] - 1)):
            _descend(scales, planes, inside)
    if not all(scale.windows for scale in scales):
        raise Unscorable(
            f"A mask is empty, or so small or so near the border that no window of SynthRAD {year}'s SSIM "
            "is centred in it. Check the masks."
        )
    ssim = math.prod(scale.total / scale.windows for scale in scales)
    return float(absolute / voxels), ratio_db(high - low, math.sqrt(squared / voxels)), float(ssim)


class _Scale:
    """Sums the 3D SSIM map inside the mask, holding only the slices that one window spans."""

    def __init__(self, exponent: float, peak: float) -> None:
        self.exponent, self.peak = exponent, peak
        self.planes: deque[NDArray[np.float64]] = deque(maxlen=SSIM_SIDE_PX)  # each (2, rows, columns)
        self.masks: deque[Inside] = deque(maxlen=SSIM_SIDE_PX)
        self.total, self.windows, self.slices = 0.0, 0, 0

    def add(self, planes: NDArray[np.float64], inside: Inside) -> None:
        if not self.slices:
            self._sums = np.zeros((4, *inside.shape))  # of x, y, x² + y² and xy through the slices held
        leaving = self.planes[0] if self.slices >= SSIM_SIDE_PX else np.zeros_like(planes)
        for top in range(0, len(inside), BAND_ROWS):
            band = slice(top, top + BAND_ROWS)
            (x, y), (u, v), sums = planes[:, band], leaving[:, band], self._sums[:, band]
            sums[0] += x - u
            sums[1] += y - v
            sums[2] += x * x + y * y - u * u - v * v
            sums[3] += x * y - u * v
        self.planes.append(planes)
        self.masks.append(inside)
        self.slices += 1
        if self.slices >= SSIM_SIDE_PX:
            self._score(self.masks[_REACH][_REACH:-_REACH, _REACH:-_REACH])

    def _score(self, centres: Inside) -> None:
        for top in range(0, len(centres), BAND_ROWS):
            wanted = centres[top : top + BAND_ROWS]
            if not (columns := np.flatnonzero(wanted.any(0))).size:
                continue
            left, right = columns[0], columns[-1] + 1
            sums = self._sums[:, top : top + BAND_ROWS + 2 * _REACH, left : right + 2 * _REACH]
            x, y, squares, products = map(window_sums, sums)
            ssim = ssim_of_sums(x, y, squares, products, SSIM_SIDE_PX**3, self.peak)[wanted[:, left:right]]
            # Unlike the usual MS-SSIM, 2025's keeps luminance at every scale and takes the power voxel by voxel.
            self.total += (ssim if self.exponent == 1 else np.maximum(ssim, 0) ** self.exponent).sum()
            self.windows += ssim.size


def _descend(scales: list[_Scale], planes: NDArray[np.float64], inside: Inside) -> None:
    """Give a slice to the finest scale, and every other one, halved, to the rest.

    As in the organisers' code, each even voxel joins the one before it, with zero beyond the border.
    """
    scale, *coarser = scales
    scale.add(planes, inside)
    if coarser and scale.slices % 2:
        halved = planes + scale.planes[-2] if scale.slices > 1 else planes
        for _ in range(2):
            even = halved[:, ::2].copy()
            even[:, 1:] += halved[:, 1:-1:2]
            halved = even.swapaxes(1, 2)
        _descend(coarser, np.ascontiguousarray(halved / 8), inside[::2, ::2])
