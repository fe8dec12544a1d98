"""The noise power spectrum of uniform regions."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spectrum:
    frequency_per_mm: np.ndarray  # up to the Nyquist frequency
    power_hu2_mm2: np.ndarray  # the mean over each ring: white noise has variance x pixel area in all
    noise_hu: float  # the root of the whole two-dimensional spectrum's integral

    @property
    def mean_frequency_per_mm(self) -> float:
        """Lower for coarser, blotchier noise."""
        total = self.power_hu2_mm2.sum()
        return float(self.frequency_per_mm @ self.power_hu2_mm2 / total) if total > 0 else 0.0


def periodogram(regions_hu: np.ndarray, pixel_mm: float) -> np.ndarray:
    """The mean power of (K, N, N) regions in HU² mm², (N, N). Each loses a quadratic surface: its shading."""
    size = regions_hu.shape[-1]
    y, x = (axis.ravel() for axis in np.meshgrid(*[np.linspace(-1, 1, size)] * 2))
    surfaces = np.linalg.qr(np.stack([x**0, x, y, x * x, x * y, y * y], 1)).Q
    flat_hu = regions_hu.reshape(-1, size * size).astype(float)
    noise_hu = (flat_hu - flat_hu @ surfaces @ surfaces.T).reshape(-1, size, size)
    return (np.abs(np.fft.fft2(noise_hu)) ** 2).mean(0) * (pixel_mm / size) ** 2


def radial_spectrum(power_hu2_mm2: np.ndarray, pixel_mm: float) -> Spectrum:
    size = len(power_hu2_mm2)
    steps = np.fft.fftfreq(size, 1 / size)
    radius = np.hypot(steps[:, None], steps).ravel()
    ring, kept = radius.round().astype(int), slice(1, size // 2 + 1)
    frequency, power = (
        np.bincount(ring, values)[kept] / np.bincount(ring)[kept]
        for values in (radius / (size * pixel_mm), power_hu2_mm2.ravel())
    )
    return Spectrum(frequency, power, float(np.sqrt(power_hu2_mm2.mean()) / pixel_mm))
