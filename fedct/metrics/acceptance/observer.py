"""A channelised Hotelling observer, for a known round target at a known place."""

import numpy as np
from scipy.special import eval_laguerre

from fedct.metrics.acceptance.targets import radii_mm

_CHANNELS = 8
_WIDTH_PER_DIAMETER = 1.25


def channels(size_px: int, pixel_mm: float, diameter_mm: float) -> np.ndarray:
    """Laguerre-Gauss channels, (channels, N, N): a few of them come close to the best linear observer."""
    x = 2 * np.pi * (radii_mm(size_px, pixel_mm) / (_WIDTH_PER_DIAMETER * diameter_mm)) ** 2
    return np.stack([np.exp(-x / 2) * eval_laguerre(order, x) for order in range(_CHANNELS)])


def detectability(absent: np.ndarray, present: np.ndarray) -> float:
    """The observer's signal-to-noise ratio d', from channel outputs (slices, places, channels).

    The two may share their noise. Plain estimates are too high for few images, on two counts that are taken out.
    """
    slices, places, count = absent.shape
    freedom = (slices - 1) * places

    def covariance(outputs: np.ndarray) -> np.ndarray:
        varying = (outputs - outputs.mean(0)).reshape(-1, count)  # a place's own shading is not noise
        return varying.T @ varying / freedom

    # The inverse of a sample covariance is too large by the inverse Wishart distribution's factor,
    inverse = np.linalg.pinv((covariance(absent) + covariance(present)) / 2) * (freedom - count - 1) / freedom
    # and the error of the mean signal adds to its square.
    signal, error = (present - absent).mean((0, 1)), covariance(present - absent) / (slices * places)
    return float(np.sqrt(max(0, signal @ inverse @ signal - np.trace(inverse @ error))))
