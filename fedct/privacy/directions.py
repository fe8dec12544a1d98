"""The directions in which private training may move an adapter, found on public slices at no cost in privacy.

Noise costs the same in every direction, but the image answers a thousand times more to some than to others. So only
those are kept along which the loss varies most, each scaled to change it by about as much. The idea of a public
subspace is that of Yu et al., "Do not let privacy overbill utility" (2021).
"""

import torch
from torch import Tensor

_WEAKEST_SHARE = 0.03  # of the strongest direction: a weaker one is not stretched any further


def strongest_directions(gradients: Tensor, losses: Tensor, count: int) -> Tensor:
    """From (slices, size) and (slices,) to (count, size). A unit along each changes a typical loss by all of itself."""
    relative = (gradients / losses[:, None]).nan_to_num(0, 0, 0)
    lengths = relative.norm(dim=1, keepdim=True)
    relative = relative * lengths.median() / lengths.clamp(min=1e-30)  # so that no one slice sets a direction
    # Gains, offsets and weights have no common unit, so none may lead by its scale alone.
    spread = relative.square().mean(0).sqrt()
    usual = spread[spread > 0].median() if spread.any() else 1
    scale = usual / (spread + usual)
    _, strengths, directions = torch.linalg.svd(relative * scale / len(relative) ** 0.5, full_matrices=False)
    strengths = strengths.clamp(min=max(_WEAKEST_SHARE * float(strengths[0]), 1e-6))
    kept = (directions * scale / strengths[:, None])[:count]
    return torch.cat([kept, kept.new_zeros(count - len(kept), kept.shape[1])])
