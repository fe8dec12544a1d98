"""The noise quality measure of Damera-Venkata et al. 2000: an SNR of what an observer can see."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from scipy import fft

from fedct.metrics.grey import Grey, GreyPair
from fedct.metrics.scores import ratio_db

VIEWING_ANGLE_DEG = math.degrees(1 / 3.5)
"""The image seen from 3.5 times its height, as in Cornell's MeTriX MuX."""

_BANDS = range(1, 6)  # band k is centred on 2**k cycles per image
_HIGHEST_CYCLES = 2 ** (_BANDS[-1] + 1)


def nqm(pair: GreyPair) -> float | None:
    """In dB, at most 100. None if nothing in the reference is visible."""
    pair.require_side(8, "NQM")
    if pair.blank:
        return None
    seen, seen_reference = np.zeros_like(pair.image), np.zeros_like(pair.image)
    for k, (band, contrast), (reference_band, reference_contrast) in zip(
        _BANDS, _pyramid(pair.image), _pyramid(pair.reference), strict=True
    ):
        # The reference's contrast masks a small change. Published values come from the authors' program, so
        # this follows it: its threshold is that at k cycles per degree, and a contrast beyond ±1 counts as 1.
        masking = 0.86 * reference_contrast - (0.86 - 0.3) * _threshold(k)
        size = np.abs(contrast)
        masked = np.abs(np.where(size > 1, 1, contrast) - reference_contrast) < masking
        threshold = _threshold(2**k / VIEWING_ANGLE_DEG)
        seen += np.where(masked, reference_band, band) * (size >= threshold)
        seen_reference += reference_band * (np.abs(reference_contrast) >= threshold)
    signal, error = (np.linalg.norm(one[pair.counted]) for one in (seen_reference, seen - seen_reference))
    return ratio_db(float(signal), float(error)) if signal else None


def _threshold(cycles_per_degree: float) -> float:
    """The least visible contrast."""
    f = 0.114 * cycles_per_degree
    return 1 / (520 * (0.0192 + f) * math.exp(-(f**1.1)))


def _pyramid(image: Grey) -> Iterator[tuple[Grey, Grey]]:
    """Peli's bands, each with its contrast against all that is coarser."""
    rows, columns = image.shape
    # No filter passes the other columns of the spectrum.
    spectrum = fft.fft(fft.rfft(image)[:, :_HIGHEST_CYCLES], axis=0)
    bands = (
        fft.irfft(fft.ifft(spectrum * one, axis=0), columns) for one in _filters(rows, spectrum.shape[1])
    )
    luminance = next(bands)
    for band in bands:
        yield band, np.divide(band, luminance, out=np.zeros_like(band), where=luminance != 0)
        luminance += band


@functools.lru_cache(maxsize=2)
def _filters(rows: int, columns: int) -> list[Grey]:
    """Raised cosines over octaves. The first is band 1 moved onto the mean."""
    cycles = np.hypot(fft.fftfreq(rows, 1 / rows)[:, None], np.arange(columns))
    with np.errstate(divide="ignore"):
        octaves_off = [np.log2(cycles + 2) - 1, *(np.log2(cycles) - k for k in _BANDS)]
    return [(1 + np.cos(math.pi * octaves.clip(-1, 1))) / 2 for octaves in octaves_off]
