"""How close an image is to its reference. The conventions are in docs/scores.md."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from fedct.core.volume import Hu
from fedct.errors import InputError

DEFAULT_WINDOW_HU = (-1000.0, 1000.0)
MAX_PSNR_DB = 100.0
"""Identical images score this, so that means and JSON stay finite."""

SSIM_SIDE_PX = 7
BAND_ROWS = 64  # SSIM works through bands that stay in the processor's cache


@dataclass(frozen=True)
class Scores:
    psnr: float  # dB
    ssim: float
    rmse: float  # HU
    mae: float  # HU


class Unscorable(InputError):
    """A score is not defined for these images. The message names no file, since it may join the results."""


def check_window(window_hu: tuple[float, float]) -> None:
    low, high = window_hu
    if not (low >= -1e6 and low + 1 <= high <= 1e6):
        raise InputError(
            f"The window [{low:g}, {high:g}] HU is not a range of CT values. "
            "Give its lower end, then its upper end, such as -160 240."
        )


def check_slices(image_hu: Hu, reference_hu: Hu, window_hu: tuple[float, float]) -> None:
    check_window(window_hu)
    if image_hu.ndim != 2 or image_hu.shape != reference_hu.shape:
        raise ValueError(
            f"Expected two slices of one shape, found {image_hu.shape} and {reference_hu.shape}."
        )


def score_slice(image_hu: Hu, reference_hu: Hu, window_hu: tuple[float, float] = DEFAULT_WINDOW_HU) -> Scores:
    """Score (rows, columns) images, both clipped to the window, whose width is the peak value.

    A pixel that is NaN in either is left out. With none left, the images count as identical.
    """
    check_slices(image_hu, reference_hu, window_hu)
    low, high = window_hu
    padded = np.isnan(image_hu) | np.isnan(reference_hu)
    pixels = padded.size - np.count_nonzero(padded)
    if not pixels:
        return Scores(MAX_PSNR_DB, 1.0, 0.0, 0.0)
    image, reference = (np.clip(hu, low, high, dtype=np.float64) - low for hu in (image_hu, reference_hu))
    image[padded] = reference[padded] = 0
    error = np.abs(image - reference)
    rmse = math.sqrt(np.square(error).sum() / pixels)
    ssim = _ssim(image, reference, padded, high - low)
    return Scores(ratio_db(high - low, rmse), ssim, rmse, float(error.sum() / pixels))


def ratio_db(signal: float, error: float) -> float:
    """Of two amplitudes."""
    return min(20 * math.log10(signal / error), MAX_PSNR_DB) if error else MAX_PSNR_DB


def mean_scores(scores: Iterable[Scores]) -> Scores:
    rows = [astuple(one) for one in scores]
    if not rows:
        raise ValueError("There are no scores to average.")
    return Scores(*map(fmean, zip(*rows, strict=True)))


def _ssim(x: NDArray[np.float64], y: NDArray[np.float64], padded: NDArray[np.bool_], peak: float) -> float:
    """Wang et al. 2004 with a uniform window and sample variances, over the windows free of padding."""
    side = SSIM_SIDE_PX
    total, windows = 0.0, 0
    if x.shape[1] >= side:
        for top in range(0, len(x) - side + 1, BAND_ROWS):
            band = slice(top, top + BAND_ROWS + side - 1)
            a, b = x[band], y[band]
            clear = ~window_sums(padded[band])  # booleans add as "or"
            sum_a, sum_b, squares, products = map(window_sums, (a, b, a * a + b * b, a * b))
            total += ssim_of_sums(sum_a, sum_b, squares, products, side**2, peak).sum(where=clear)
            windows += int(np.count_nonzero(clear))
    if windows:
        return float(total / windows)
    # No window fits, so all the pixels make one.
    sum_x, sum_y, squares, products = (one.sum(keepdims=True) for one in (x, y, x * x + y * y, x * y))
    return ssim_of_sums(sum_x, sum_y, squares, products, int((~padded).sum()), peak).item()


def window_sums(values: NDArray) -> NDArray:
    """Sums over each 7 x 7 window, as 4 + 2 + 1 along each axis."""
    for _ in range(2):
        twos = values[:-1] + values[1:]
        sevens = twos[:-5] + twos[2:-3]
        sevens += twos[4:-1]
        sevens += values[6:]
        values = sevens.T
    return values


def ssim_of_sums(
    x: NDArray, y: NDArray, squares: NDArray, products: NDArray, count: int, peak: float
) -> NDArray:
    """SSIM from the sums of x, y, x² + y² and xy over `count` pixels."""
    c1 = (0.01 * peak * count) ** 2
    c2 = (0.03 * peak) ** 2 * count * max(count - 1, 1)
    cross, power = 2 * x * y, x * x + y * y
    return (
        (cross + c1) * (2 * count * products - cross + c2) / ((power + c1) * (count * squares - power + c2))
    )
