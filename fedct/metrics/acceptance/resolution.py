"""The task transfer function: resolution at one contrast, from the edge of a rod."""

from dataclasses import dataclass

import numpy as np

from fedct.metrics.acceptance.targets import radii_mm

EDGE_REACH_MM = 8.0
"""How far the edge is followed to each side."""
_BINS_PER_PX = 4


@dataclass(frozen=True)
class Transfer:
    frequency_per_mm: np.ndarray  # from 0 to the Nyquist frequency
    share: np.ndarray

    @property
    def f50_per_mm(self) -> float:
        """Where it first falls to a half, or the Nyquist frequency if it never does."""
        (below,) = np.nonzero(self.share < 0.5)
        if len(below) == 0:
            return float(self.frequency_per_mm[-1])
        pair = np.maximum([below[0], below[0] - 1], 0)
        return float(np.interp(0.5, self.share[pair], self.frequency_per_mm[pair]))


def edge_transfer(rod_hu: np.ndarray, diameter_mm: float, pixel_mm: float) -> Transfer:
    """From an (N, N) image whose middle pixel is the rod's centre. The round edge oversamples the pixel grid."""
    step_mm, radius_mm = pixel_mm / _BINS_PER_PX, radii_mm(len(rod_hu), pixel_mm).ravel()
    bins = np.unique((radius_mm / step_mm).round(), return_inverse=True)[1]
    mean_mm, mean_hu = (
        np.bincount(bins, values) / np.bincount(bins) for values in (radius_mm, rod_hu.ravel())
    )
    across_mm = np.arange(-EDGE_REACH_MM, EDGE_REACH_MM, step_mm)
    line_hu = np.diff(np.interp(diameter_mm / 2 + across_mm, mean_mm, mean_hu))
    # The outer half holds little but noise.
    line_hu *= np.sin(np.pi * np.minimum(1 - np.abs(across_mm[1:]) / EDGE_REACH_MM, 0.5)) ** 2

    frequency = np.linspace(0, 0.5 / pixel_mm, 101)
    amplitude = np.abs(np.exp(-2j * np.pi * frequency[:, None] * across_mm[1:]) @ line_hu)
    amplitude /= np.sinc(frequency * step_mm) ** 2  # the blur of binning and of differencing
    return Transfer(frequency, amplitude / amplitude[0] if amplitude[0] > 1e-6 else 0 * amplitude)
