"""Parallel-beam projection and back-projection, made for simulating noise.

The detector spans the image's diagonal. Views cover half a turn; in view 0 the detector runs down the rows.
"""

import math
from types import EllipsisType

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU


def above_air_hu(hu: Tensor) -> Tensor:
    """In proportion to attenuation. Padding counts as air, and metal as dense bone."""
    return hu.nan_to_num(AIR_HU).clamp(AIR_HU, 3000) - AIR_HU


def square_density(hu: Tensor) -> tuple[Tensor, tuple[EllipsisType, slice, slice]]:
    """(..., H, W) slices relative to water, centred in a square of air; and the index that crops them out again."""
    rows, columns = hu.shape[-2:]
    size = max(rows, columns)
    top, left = (size - rows) // 2, (size - columns) // 2
    square = F.pad(above_air_hu(hu) / 1000, (left, size - columns - left, top, size - rows - top))
    return square, (..., slice(top, top + rows), slice(left, left + columns))


def project(image: Tensor, views: int) -> Tensor:
    """Line integrals of (B, size, size) images, in pixel lengths: (B, views, bins) at about a pixel's pitch."""
    size = image.shape[-1]
    bins = math.ceil(math.sqrt(2) * size)
    angle = torch.arange(views, device=image.device)[:, None, None] * (math.pi / views)
    along = ((torch.arange(bins, device=image.device) + 0.5) / bins * 2 - 1) * math.sqrt(2)
    across = along[:, None]
    grid = torch.stack(
        [across * angle.sin() + along * angle.cos(), across * angle.cos() - along * angle.sin()], dim=-1
    )
    # As channels, the slices share one computation of the interpolation weights.
    samples = F.grid_sample(image[None], grid.view(1, views * bins, bins, 2), align_corners=False)
    return samples.sum(-1).view(-1, views, bins) * (math.sqrt(2) * size / bins)


class BackProjector:
    """Filtered back-projection through the Fourier slice theorem: O(n² log n) where the direct sum is O(n³).

    Each view's spectrum is spread bilinearly onto a twice oversampled grid. That is right to a few percent,
    which is ample for noise, and the anatomy itself never passes through it.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.views = math.ceil(1.4 * size)
        self.bins = grid = 2 * size  # a pitch of 0.71 pixels reaches the corners of the image's spectrum
        step = 1 / (math.sqrt(2) * size)
        frequency = torch.arange(size + 1) * step
        self.frequency_per_px = frequency.to(device)

        angle = torch.arange(self.views)[:, None] * (math.pi / self.views)
        u, v = (frequency * angle.cos() * grid).flatten(), (frequency * angle.sin() * grid).flatten()
        # The ramp filter, the steps of the three sums, and the shift of the detector's centre to zero.
        weight = frequency * step * (math.pi / self.views) / math.sqrt(2) * (-1) ** torch.arange(size + 1)
        sample = ((u.abs() < size) & (v < size)).nonzero()[:, 0]
        u, v, weight = u[sample], v[sample], weight.repeat(self.views)[sample]

        rows = u.floor() + torch.tensor([[0], [0], [1], [1]])
        columns = v.floor() + torch.tensor([[0], [1], [0], [1]])
        weight = weight * (1 - (u - rows).abs()) * (1 - (v - columns).abs())
        weight *= 1 + (columns % size == 0)  # a real inverse transform doubles every column but the outer two
        cell, order = ((rows.int() % grid) * (size + 1) + columns.int()).flatten().sort(stable=True)
        self._samples = sample.repeat(4)[order].to(device)
        self._weights = weight.flatten()[order].to(device)
        counts = torch.bincount(cell, minlength=grid * (size + 1))
        self._starts = (counts.cumsum(0) - counts).to(device)

        offset = torch.arange(size, device=device) - size // 2
        self._pixels = offset % grid
        taper = torch.sinc(offset / grid) ** 2  # what bilinear spreading does to the image
        self._taper = taper[:, None] * taper

    def __call__(self, sinogram: Tensor, kernel: Tensor) -> Tensor:
        """(B, views, bins) to (B, size, size). `kernel` multiplies the ramp at `frequency_per_px`."""
        count = len(sinogram)
        spectra = torch.view_as_real(torch.fft.rfft(sinogram) * kernel).flatten(1, 2)
        table = spectra.transpose(0, 1).reshape(-1, 2 * count)
        # A sparse matrix product, in the form that torch runs fastest on every device.
        cells = F.embedding_bag(
            self._samples, table, self._starts, mode="sum", per_sample_weights=self._weights
        )
        plane = torch.view_as_complex(cells.view(self.bins, self.size + 1, count, 2)).permute(2, 0, 1)
        rows = torch.fft.ifft(plane, dim=1, norm="forward")[:, self._pixels]
        return torch.fft.irfft(rows, norm="forward")[..., self._pixels] / self._taper
