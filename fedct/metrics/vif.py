"""Visual information fidelity (Sheikh and Bovik 2006), in its authors' pixel-domain form.

torchmetrics has it too, but gives NaN for a slice of air and cannot leave padding out.
"""

import numpy as np
from scipy.ndimage import correlate1d

from fedct.metrics.grey import Grey, GreyPair

_SIDES_PX = (17, 9, 5, 3)  # of the Gaussian window at each scale
_NEURAL_NOISE = 2.0  # a variance, in grey levels
_FLAT = 1e-10


def vif(pair: GreyPair) -> float | None:
    """The share of the reference's information that the image carries; above 1 if it adds contrast.

    Windows that touch padding are left out. None if those that remain hold no information.
    """
    pair.require_side(41, "VIF")
    x, y = pair.image, pair.reference
    padding = None if pair.counted.all() else (~pair.counted).astype(np.float64)
    kept = offered = 0.0
    for scale, side in enumerate(_SIDES_PX):
        if scale:
            x, y = _smoothed(x, side, 2), _smoothed(y, side, 2)
            padding = None if padding is None else _smoothed(padding, side, 2)
        mean_x, mean_y = _smoothed(x, side), _smoothed(y, side)
        variance_x = _smoothed(x * x, side) - mean_x**2
        variance_y = _smoothed(y * y, side) - mean_y**2
        covariance = _smoothed(x * y, side) - mean_x * mean_y
        informative = variance_y >= _FLAT
        if padding is not None:
            informative &= _smoothed(padding, side) == 0
        variance_x, variance_y = variance_x[informative], variance_y[informative]
        # Locally the image is a gain times the reference, plus noise. A negative gain carries nothing.
        signal = np.maximum(covariance[informative], 0) ** 2 / variance_y
        kept += np.log1p(signal / (np.maximum(variance_x - signal, 0) + _NEURAL_NOISE)).sum()
        offered += np.log1p(variance_y / _NEURAL_NOISE).sum()
    return float(kept / offered) if offered and not pair.blank else None


def _smoothed(image: Grey, side: int, step: int = 1) -> Grey:
    """Gaussian means over every `step`th window that fits."""
    reach = side // 2
    weights = np.exp(-((np.arange(-reach, reach + 1) / (side / 5)) ** 2) / 2)
    weights /= weights.sum()
    # Down the columns as a product, which reads memory in order.
    image = np.lib.stride_tricks.sliding_window_view(image, side, axis=0)[::step] @ weights
    return correlate1d(image, weights)[:, reach:-reach:step]
