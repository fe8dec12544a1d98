"""The decoder's last stage, which the paper lacks: two corrections that are added to the input.

A latent loses more HU than it restores, so the decoded image only advises them. Untrained, both are zero.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.imaging import box_mean
from fedct.core.methods.diffuce.resizing import resized

OVERVIEW_PX = 128
_TRUSTED_HU = (25.0, 40.0)
_SHADING_UNIT_HU, _DETAIL_UNIT_HU = 150.0, 60.0


def density_share(hu: Tensor) -> Tensor:
    """0 in air, 1 in the body. An error that is spread by it leaves the contrast of tissue as it is."""
    return ((hu - AIR_HU) / (BODY_HU - AIR_HU)).clamp(0, 1)


class _UNet(nn.Module):
    """Has no normalisation, which would lose the level of the HU. It stops `skipped` levels short of the top."""

    def __init__(self, inputs: int, widths: tuple[int, ...], outputs: int, skipped: int = 0) -> None:
        super().__init__()
        self.multiple_px = 2 ** (len(widths) - 1)
        self.down = nn.ModuleList(_block(a, b, b) for a, b in pairwise((inputs, *widths)))
        rising = list(pairwise(widths[skipped:][::-1]))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in rising)
        self.up = nn.ModuleList(_block(b, b) for _, b in rising)
        self.output = nn.Conv2d(widths[skipped], outputs, 1)
        nn.init.zeros_(self.output.weight)
        self.output.bias = None

    def descend(self, x: Tensor) -> list[Tensor]:
        levels = [self.down[0](x.contiguous(memory_format=torch.channels_last))]
        for block in list(self.down)[1:]:
            levels.append(block(F.avg_pool2d(levels[-1], 2)))
        return levels

    def ascend(self, levels: list[Tensor]) -> Tensor:
        x = levels[-1]
        for enlarge, block, skip in zip(self.enlarge, self.up, levels[-2::-1], strict=False):
            x = block(enlarge(x) + skip)
        return self.output(x).float()


def _block(*channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for a, b in pairwise(channels):
        layers += [convolution := nn.Conv2d(a, b, 3, padding=1), nn.ReLU()]
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        convolution.bias = nn.Parameter(torch.zeros(b))
    return nn.Sequential(*layers)


class Shading(nn.Module):
    """Sees the whole slice, and gives two smooth fields in HU, for the body and for the air: (B, 2, 32, 32)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = _UNet(4 * 8, (width, 3 * width // 2, 2 * width, 2 * width), 2, skipped=1)
        self.summary = nn.Sequential(
            nn.Linear(4 * width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 2 * width + 1)
        )

    def forward(self, hu: Tensor, masks: Tensor, advice_hu: Tensor) -> Tensor:
        """`masks` are the lucent area and the bone; `advice_hu` is what the latent path would add."""
        # Other shapes are stretched to a square: padding would make an edge that looks like a truncated field.
        grain_hu = (hu - box_mean(hu, 3)).abs().clamp(max=100)
        hu, grain_hu, masks = (resized(part, OVERVIEW_PX) for part in (hu, grain_hu, masks))
        planes = [
            (hu / 700).clamp(max=3),
            (hu / 200).tanh() * 2,
            ((hu + 100) / 60).tanh(),  # fat is the one tissue whose HU are much the same in everybody
            ((hu - AIR_HU) / 50).tanh(),
            (grain_hu + 1).log() - 2,
            masks,
            resized(advice_hu, OVERVIEW_PX) / 200,
        ]
        levels = self.network.descend(F.pixel_unshuffle(torch.cat(planes, dim=1), 2))
        summary = self.summary(torch.cat([levels[-1].mean((2, 3)), levels[-1].amax((2, 3))], 1))[
            ..., None, None
        ]
        levels[-1] = levels[-1] + summary[:, 1:]
        # One gate for the slice lets a clean CT pass untouched.
        return self.network.ascend(levels) * (summary[:, :1].float() + 1).sigmoid() * _SHADING_UNIT_HU


class Detail(nn.Module):
    """Works at full resolution, against streaks and noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = _UNet(6, (width, 2 * width, 3 * width), 1)

    def forward(self, hu: Tensor, constraints: Tensor, advice_hu: Tensor) -> Tensor:
        rows, columns = hu.shape[-2:]
        planes = torch.cat([hu / 400, (hu - box_mean(hu, 7)) / 60, constraints, advice_hu / 400], dim=1)
        multiple = self.network.multiple_px
        planes = F.pad(planes, (0, -columns % multiple, 0, -rows % multiple), mode="replicate")
        return self.network.ascend(self.network.descend(planes))[..., :rows, :columns] * _DETAIL_UNIT_HU


def spread(fields_hu: Tensor, share: Tensor) -> Tensor:
    """One correction from the body's and the air's fields."""
    return torch.lerp(fields_hu[:, 1:], fields_hu[:, :1], share)


def trusted(shading_hu: Tensor, body: Tensor) -> Tensor:
    """Fade out a slice's correction if it is smaller than its own usual error, so that a clean CT keeps its HU."""
    size_hu = (shading_hu.abs() * body).sum((2, 3), keepdim=True) / body.sum((2, 3), keepdim=True).clamp(
        min=1
    )
    low_hu, high_hu = _TRUSTED_HU
    return shading_hu * ((size_hu - low_hu) / (high_hu - low_hu)).clamp(0, 1)
