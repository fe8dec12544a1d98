"""Resizing that also holds in an exported graph, where a slice's size is not yet known."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core import imaging


def resized(image: Tensor, *shape: int) -> Tensor:
    """As `imaging.resized`. A graph would keep only the branch of its example, so it computes both."""
    rows, columns = shape[0], shape[-1]
    spare_px = (image.shape[-2] - rows, image.shape[-1] - columns)
    if not any(isinstance(n, torch.SymInt) for n in spare_px):
        return imaging.resized(image, rows, columns)
    shrinks = image.new_full((), torch.sym_min(*spare_px)) >= 0
    means = torch.ops.aten._adaptive_avg_pool2d(image, (rows, columns))  # the public one branches on the size
    return means.where(shrinks, F.interpolate(image, (rows, columns), mode="bilinear"))
