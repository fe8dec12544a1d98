"""Small operations on (B, C, H, W) images."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU


def resized(image: Tensor, *shape: int, enlarging: str = "bilinear") -> Tensor:
    """At another size, square if only one is given. Shrinking takes means, so it keeps the HU."""
    rows, columns = shape[0], shape[-1]
    (down, rest), (across, more) = divmod(image.shape[-2], rows), divmod(image.shape[-1], columns)
    if not (down and across):
        return F.interpolate(image, (rows, columns), mode=enlarging)
    return (
        F.adaptive_avg_pool2d(image, (rows, columns)) if rest or more else F.avg_pool2d(image, (down, across))
    )


def box_mean(image: Tensor, width_px: int) -> Tensor:
    """The mean over an odd square around each pixel. The border repeats."""
    rows, columns = image.shape[-2:]
    padded = F.pad(image, [width_px // 2] * 4, mode="replicate")
    lines = functools.reduce(torch.add, (padded[..., n : n + rows, :] for n in range(width_px)))
    return functools.reduce(torch.add, (lines[..., n : n + columns] for n in range(width_px))) / width_px**2


def field_of_view(hu: Tensor) -> Tensor:
    """False for padding, and for the constant air that runs in from the left or right border.

    That is how cone-beam scanners fill what they did not see, without declaring it.
    """
    hu = hu.nan_to_num(AIR_HU)
    columns = torch.arange(hu.shape[-1], device=hu.device)

    def run_length(rows_hu: Tensor) -> Tensor:
        differs = (rows_hu != rows_hu[..., :1]) | (rows_hu[..., :1] > AIR_HU + 10)
        found, first = differs.max(-1, keepdim=True)
        return torch.where(found, first, columns.shape[0])

    return (columns >= run_length(hu)) & (columns.flip(0) >= run_length(hu.flip(-1)))


def chequerboard(rows: int, columns: int, block_px: int = 64) -> tuple[int, list[Tensor]]:
    """The side of a block, and the masks of both colours. Each covers all of the anatomy."""
    block_px = max(1, min(block_px, rows // 2, columns // 2))
    even = (torch.arange(rows)[:, None] // block_px + torch.arange(columns) // block_px) % 2 == 0
    return block_px, [even, ~even]
