"""The feature similarity index of Zhang et al. 2011, on Kovesi's phase congruency."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from fedct.metrics.grey import GreyPair

_WAVELENGTHS_PX = np.array([6, 12, 24, 48])
_ORIENTATIONS = 4
_LOG_BANDWIDTH = math.log(0.55)
_ANGULAR_SD = math.pi / _ORIENTATIONS / 1.2
# Two standard deviations above the mean of a Rayleigh distribution, with Kovesi's empirical divisor.
_NOISE_CEILING = (math.sqrt(math.pi / 2) + 2 * math.sqrt(2 - math.pi / 2)) / 1.7
_T1, _T2 = 0.85, 160
_TINY = 1e-7

Plane = NDArray[np.float32]


class _Orientation(NamedTuple):
    filters: Plane  # (scales, rows, columns), over frequencies
    noise_gain: float  # from the finest scale's median amplitude to the energy that noise alone reaches


def fsim(pair: GreyPair) -> float | None:
    """1 for equal images. None if there is no feature to compare."""
    pair.require_side(8, "FSIM")
    factor = max(1, round(min(pair.image.shape) / 256))
    counted = _shrunk(~pair.counted, factor) == 0
    if pair.blank or not counted.any():
        return None
    images = [_shrunk(grey, factor) for grey in (pair.image, pair.reference)]
    phases = [_phase_congruency(image, counted) for image in images]
    similarity = _agreement(phases, _T1) * _agreement([_gradient(image) for image in images], _T2)
    weights = np.maximum(*phases)[counted].astype(np.float64)
    return float(similarity[counted] @ weights / weights.sum()) if weights.any() else None


def _shrunk(image: NDArray, factor: int) -> Plane:
    rows, columns = (side - side % factor for side in image.shape)
    parts = (image[i:rows:factor, j:columns:factor] for i, j in np.ndindex(factor, factor))
    return np.asarray(sum(parts) / factor**2, np.float32)


def _agreement(maps: list[Plane], constant: float) -> NDArray[np.floating]:
    a, b = maps
    return (2 * a * b + constant) / (a * a + b * b + constant)


def _gradient(image: Plane) -> Plane:
    """The magnitude by Scharr's operator, with black beyond the border."""
    framed = np.pad(image, 1)
    down, across = framed[2:] - framed[:-2], (framed[:, 2:] - framed[:, :-2]).T
    down, across = (3 * (step[:, 2:] + step[:, :-2]) + 10 * step[:, 1:-1] for step in (down, across))
    return np.sqrt(down**2 + across.T**2) / 16


def _phase_congruency(image: Plane, counted: NDArray[np.bool_]) -> Plane:
    spectrum = fft.fft2(image - image.mean())  # the filters ignore the mean, but rounding would not
    energy, amplitude = np.zeros_like(image), np.zeros_like(image)
    for filters, noise_gain in _filter_bank(*image.shape):
        responses = fft.ifft2(spectrum * filters, overwrite_x=True)
        amplitudes, total = np.abs(responses), responses.sum(0)
        length = np.abs(total)
        # Turned to their mean phase, the real parts add up to `length`, and the imaginary ones are dissent.
        responses *= total.conj()
        dissent = np.abs(responses.imag).sum(0) / (length + _TINY)
        finest = amplitudes[0][counted]
        finest.partition(middle := (finest.size - 1) // 2)
        energy += np.maximum(length - dissent - noise_gain * finest[middle], 0)
        amplitude += amplitudes.sum(0)
    return energy / (amplitude + _TINY)


@functools.lru_cache(maxsize=2)
def _filter_bank(rows: int, columns: int) -> list[_Orientation]:
    """Log-Gabor filters. On an odd side, Kovesi's frequencies are stretched to end at one half."""
    down, across = (fft.fftfreq(side) * side / (side - side % 2) for side in (rows, columns))
    frequency = down[:, None] - 1j * across
    radius = np.abs(frequency)
    with np.errstate(divide="ignore"):
        detuning = np.log(radius * _WAVELENGTHS_PX[:, None, None]) / _LOG_BANDWIDTH
    rings = np.exp(-(detuning**2) / 2) / (1 + (radius / 0.45) ** 30)
    bank = []
    for turn in np.arange(_ORIENTATIONS) * math.pi / _ORIENTATIONS:
        filters = rings * np.exp(-((np.angle(frequency * np.exp(-1j * turn)) / _ANGULAR_SD) ** 2) / 2)
        summed_power = np.square(fft.ifft2(filters.sum(0), norm="ortho").real).sum()
        gain = _NOISE_CEILING * math.sqrt(summed_power / np.square(filters[0]).sum() / math.log(2))
        # Denormal numbers would slow every product.
        bank.append(_Orientation(np.where(filters > 1e-12, filters, 0).astype(np.float32), gain))
    return bank
