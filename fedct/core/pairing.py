"""Whether two slices show the same anatomy, and which of them is the noisier."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.physics.noise import flat_places, noise_level_hu, noise_spectrum, patches_at

_BLUR_MM = 4.0
_EDGE_SHARE = 0.05
# Real pairs measure up to 0.16 and 1.4; another patient 0.77 or more, and two slices further on 4.9 or more.
_MOST_COARSE_SHARE = 0.4
_MOST_EDGE_RATIO = 2.5


def same_anatomy(first_hu: Tensor, second_hu: Tensor, pixel_mm: float) -> bool:
    """True if two (H, W) slices differ by noise alone, which is fine-grained and no stronger along edges."""
    if first_hu.shape != second_hu.shape:
        return False
    coarse_share, edge_ratio = _difference_shape(first_hu, second_hu, pixel_mm)
    return coarse_share < _MOST_COARSE_SHARE and edge_ratio < _MOST_EDGE_RATIO


def slice_noise_hu(hu: Tensor, like_hu: Tensor | None = None) -> float | None:
    """The noise in a slice's flat soft tissue, or where `like_hu` is flat. None if there is no such tissue."""
    places = flat_places((hu if like_hu is None else like_hu + 0 * hu)[None])  # the sum carries both paddings
    return noise_level_hu(noise_spectrum(patches_at(hu[None], places))) if len(places) else None


def _difference_shape(first_hu: Tensor, second_hu: Tensor, pixel_mm: float) -> tuple[float, float]:
    width = 2 * max(1, round(_BLUR_MM / pixel_mm / 2)) + 1

    def blur(image: Tensor) -> Tensor:
        padded = F.pad(image[None], [width - 1] * 4, mode="replicate")
        return F.avg_pool2d(F.avg_pool2d(padded, width, 1), width, 1)[0]

    mean_hu = ((first_hu + second_hu) / 2).nan_to_num(AIR_HU)
    body = mean_hu > BODY_HU - 100  # in air, clipping shifts the mean of the noisier slice
    difference_hu = (first_hu - second_hu).nan_to_num(0) * body
    if body.sum() < 1 / _EDGE_SHARE**2:
        return 1.0, 1.0
    coarse = blur(difference_hu)[body].square()
    slope = torch.hypot(*torch.gradient(blur(mean_hu)))[body]
    at_edges, elsewhere = coarse[slope >= slope.quantile(1 - _EDGE_SHARE)], coarse[slope <= slope.median()]
    tiny = 1e-3
    return (
        float(coarse.mean() / (difference_hu[body].square().mean() + tiny)),
        float(at_edges.mean() / (elsewhere.mean() + tiny)),
    )
