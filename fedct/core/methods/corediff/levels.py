"""Noise has no mean, so denoising must not move the mean HU of tissue. Under very strong noise a network can."""

import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import SOFT_TISSUE_HU

_FADE_HU = 100.0


def with_levels_of(input_hu: Tensor, images_hu: Tensor, cell_px: int) -> Tensor:
    """Give the soft tissue of (B, K, H, W) images the local mean, over 3 x 3 cells, that it has in (B, 1, H, W).

    Air and lung are left alone: scanners clip their noise, which does shift their mean.
    """

    def local_mean(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.avg_pool2d(values, cell_px), 3, 1, padding=1)

    low_hu, high_hu = SOFT_TISSUE_HU
    # Smoothed, or the noise that is left would decide which pixels count, and so bias their mean.
    last_hu = F.avg_pool2d(images_hu[:, -1:], 5, 1, padding=2, count_include_pad=False)
    soft = (1 + (last_hu - low_hu).minimum(high_hu - last_hu) / _FADE_HU).clamp(0, 1)
    # A few pixels say little of a mean, so the shift fades where tissue is scarce.
    shift_hu = local_mean(soft * (images_hu - input_hu)) / local_mean(soft).clamp(min=0.25)
    return images_hu - soft * F.interpolate(shift_hu, scale_factor=cell_px, mode="bilinear")
