"""What must survive the diffusion: lucent areas, bone and the wavelet low band, always from the input."""

from collections.abc import Collection
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.imaging import box_mean
from fedct.core.methods.diffuce.settings import Constraint

NAMES = get_args(Constraint)
LUCENT_HU, BONE_HU = -300.0, 200.0
_BIOR_2_6 = (-5, 10, 34, -78, -123, 324, 700, 324, -123, -78, 34, 10, -5)  # its low pass, times 1024 / √2


def constraints(hu: Tensor, chosen: Collection[str]) -> Tensor:
    """(B, 1, H, W) to (B, 3, H, W), from about 0 to 1. Those not chosen are zero."""
    smooth_hu = box_mean(hu, 3)  # so that noise does not fray the masks
    band = F.interpolate(low_band(hu), hu.shape[-2:], mode="bilinear") / 2048 + 0.5
    planes = torch.cat([smooth_hu < LUCENT_HU, smooth_hu > BONE_HU, band], dim=1)
    for index, name in enumerate(NAMES):
        if name not in chosen:
            planes[:, index] = 0
    return planes


def low_band(hu: Tensor) -> Tensor:
    """The level-2 approximation by the biorthogonal 2.6 wavelet, scaled to stay in HU."""
    for dimension in (2, 3, 2, 3):
        reach = len(_BIOR_2_6) // 2
        padded = F.pad(hu, (0, 0, reach, reach) if dimension == 2 else (reach, reach, 0, 0), mode="replicate")
        # A convolution of one channel is many times slower than this sum.
        windows = padded.unfold(dimension, len(_BIOR_2_6), 2)
        hu = torch.zeros_like(windows[..., 0])
        for tap, weight in enumerate(_BIOR_2_6):
            hu.add_(windows[..., tap], alpha=weight / 1024)
    return hu
