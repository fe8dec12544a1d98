"""Measure noise in a patient's scan, from its flattest patches of soft tissue."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import SOFT_TISSUE_HU

PATCH_PX = 24
RINGS = 17
"""Ring r of a spectrum lies at r / PATCH_PX cycles per pixel; the last reaches the corners."""
FIRST_NOISE_RING = 2
"""Below it, anatomy outweighs the noise."""
_STRIDE_PX = 8
_MOST_PATCHES = 1000


def flat_places(hu: Tensor) -> Tensor:
    """Where (N, H, W) slices hold little but noise: (K, 3) slice, row and column, flattest first. K may be 0."""
    if min(hu.shape[1:]) < PATCH_PX:
        return torch.zeros(0, 3, dtype=torch.long, device=hu.device)
    # Smoothing lets faint anatomy stand out from the noise.
    smooth = F.avg_pool2d(hu[:, None].double(), 3, 1, padding=1, count_include_pad=False)
    mean = F.avg_pool2d(smooth, PATCH_PX, _STRIDE_PX)[:, 0]
    variance = (F.avg_pool2d(smooth.square(), PATCH_PX, _STRIDE_PX)[:, 0] - mean.square()).clamp(min=0)
    tissue = (mean > SOFT_TISSUE_HU[0]) & (mean < SOFT_TISSUE_HU[1])  # false wherever there is padding
    if tissue.any():
        # A generous bound: the very flattest patches are those whose noise happened to be low.
        tissue &= variance <= 1.6 * variance[tissue].quantile(0.05) + 1e-3
    places = tissue.nonzero() * torch.tensor([1, _STRIDE_PX, _STRIDE_PX], device=hu.device)
    places = places[variance[tissue].argsort(stable=True)]
    return places[:: len(places) // _MOST_PATCHES + 1]


def patches_at(hu: Tensor, places: Tensor) -> Tensor:
    """Cut (..., K, PATCH_PX, PATCH_PX) patches from (..., N, H, W) slices."""
    span = torch.arange(PATCH_PX, device=hu.device)
    index, row, column = places.T[:, :, None, None]
    return hu[..., index, row + span[:, None], column + span]


def noise_spectrum(patches: Tensor, others: Tensor | None = None) -> Tensor:
    """The patches' mean power in each ring, in HU²: white noise has its variance in all.

    With `others`, the power that the two sets have in common.
    """
    first = _transform(patches)
    second = first if others is None else _transform(others)
    power = (first * second.conj()).real.mean(0).flatten()
    ring = _rings(patches.device)
    return power.new_zeros(RINGS).index_add(0, ring, power) / ring.bincount()


def noise_level_hu(spectrum: Tensor) -> float:
    """The standard deviation that a spectrum amounts to, without the rings that anatomy fills."""
    return float((spectrum * ring_shares(spectrum.device))[FIRST_NOISE_RING:].sum().sqrt())


def ring_shares(device: torch.device) -> Tensor:
    """The share of all frequencies that each ring holds."""
    return _rings(device).bincount() / PATCH_PX**2


def _rings(device: torch.device) -> Tensor:
    frequency = torch.fft.fftfreq(PATCH_PX, 1 / PATCH_PX, device=device)
    return torch.hypot(frequency[:, None], frequency).round().long().clamp(max=RINGS - 1).flatten()


def _transform(patches: Tensor) -> Tensor:
    taper = torch.hann_window(PATCH_PX + 2, periodic=False, device=patches.device)[1:-1]
    window = taper[:, None] * taper
    level = (patches * window).sum((-2, -1), keepdim=True) / window.sum()
    return torch.fft.fft2((patches - level) * window) / window.square().sum().sqrt()
