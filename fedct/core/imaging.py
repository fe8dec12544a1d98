"""Small operations on (B, C, H, W) images."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU


def square(image: Tensor, fill: float) -> Tensor:
    """Pad the shorter side evenly."""
    rows, columns = image.shape[-2:]
    if rows == columns:
        return image
    below, right = max(0, columns - rows), max(0, rows - columns)
    return F.pad(image, (right // 2, right - right // 2, below // 2, below - below // 2), value=fill)


def unsquare(image: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `square`, from any resolution."""
    size = max(rows, columns)
    top, left = (size - rows) // 2, (size - columns) // 2
    return resized(image, size)[..., top : top + rows, left : left + columns]


def resized(image: Tensor, size_px: int, enlarging: str = "bilinear") -> Tensor:
    """A square image at another resolution. Shrinking takes means, so it keeps the HU."""
    factor, rest = divmod(image.shape[-1], size_px)
    if not factor:
        return F.interpolate(image, (size_px, size_px), mode=enlarging)
    return F.adaptive_avg_pool2d(image, size_px) if rest else F.avg_pool2d(image, factor)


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
        return torch.where(found, first, len(columns))

    return (columns >= run_length(hu)) & (columns.flip(0) >= run_length(hu.flip(-1)))


def chequerboard(rows: int, columns: int, block_px: int = 64) -> tuple[int, list[Tensor]]:
    """The side of a block, and the masks of both colours. Each covers all of the anatomy."""
    block_px = max(1, min(block_px, rows // 2, columns // 2))
    even = (torch.arange(rows)[:, None] // block_px + torch.arange(columns) // block_px) % 2 == 0
    return block_px, [even, ~even]
