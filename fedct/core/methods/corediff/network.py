"""CLEAR-Net: a U-Net on a slice and its neighbours, steered by the time step and the latest error."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fedct.core.methods.corediff.arithmetic import Fused, Plain
from fedct.core.shortcuts import Network

SIZE_MULTIPLE_PX = 8
SMALLEST_PX = 16
_TIME_FEATURES = 32


class _Convolutions(nn.ModuleList):
    """3x3 convolutions, each followed by a ReLU."""

    def __init__(self, *channels: int) -> None:
        super().__init__(nn.Conv2d(a, b, 3, padding=1) for a, b in pairwise(channels))

    def forward(self, x: Any, arithmetic: Any, pooling: bool = False) -> Any:
        for layer in self:
            x = arithmetic.convolve(layer, x)
            x = arithmetic.pool(x) if pooling else x
        return x


class _Steering(nn.Module):
    """The time step's features for one point of the U-Net, with their error modulation (eqs. 7 and 8)."""

    def __init__(self, channels: int, modulation_width: int) -> None:
        super().__init__()
        self.time = nn.Linear(_TIME_FEATURES, channels)
        if modulation_width:
            self.error = _Convolutions(2, modulation_width, 2 * modulation_width, 4 * modulation_width)
            self.factors = nn.Linear(4 * modulation_width, 2 * channels)
            # Start as no modulation at all.
            nn.init.zeros_(self.factors.weight)
            self.factors.bias.data = torch.cat([torch.ones(channels), torch.zeros(channels)])

    def forward(self, time: Tensor, guide: Any, arithmetic: Any) -> Tensor:
        # The mean commutes with the 1x1 convolution that the authors put before it.
        error = None if guide is None else arithmetic.mean(self.error(guide, arithmetic, pooling=True))
        with torch.autocast(time.device.type, enabled=False):
            features = self.time(time)
            if error is None:
                return features
            gain, offset = self.factors(error).chunk(2, dim=1)
            return gain * features + offset


class ClearNet(Network):
    def __init__(self, slices: int, width: int, depths: tuple[int, ...], modulation_width: int) -> None:
        super().__init__()
        inputs = (slices, width, 2 * width, 2 * width, width)
        outputs = (width, 2 * width, 4 * width, 2 * width, width)
        self.time = nn.Sequential(
            nn.Linear(_TIME_FEATURES, 128), nn.GELU(), nn.Linear(128, _TIME_FEATURES), nn.GELU()
        )
        self.blocks = nn.ModuleList(
            _Convolutions(a, *[b] * depth) for a, b, depth in zip(inputs, outputs, depths, strict=True)
        )
        self.steering = nn.ModuleList(_Steering(channels, modulation_width) for channels in inputs[1:])
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in inputs[3:])
        self.output = nn.Conv2d(width, 1, 1)

        # He initialisation and a zero last layer: training starts from the identity, at a high rate.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)
        nn.init.zeros_(self.output.weight)

    def forward(self, slices: Tensor, t: Tensor, guide: Tensor | None, arithmetic: Any) -> Tensor:
        """The correction (B, 1, H, W) to the middle slice at time steps t (B,).

        `guide` is the latest prediction beside the low-dose slice, or None for no error modulation.
        """
        half = _TIME_FEATURES // 2
        phase = t[:, None] * 10000 ** (-torch.arange(half, device=t.device) / (half - 1))
        with torch.autocast(t.device.type, enabled=False):
            time = self.time(torch.cat([phase.sin(), phase.cos()], dim=1))
        start = None if guide is None else arithmetic.start(guide)

        x, skips = self.blocks[0](arithmetic.start(slices), arithmetic), []
        for point, steering in enumerate(self.steering):
            if point < 2:
                skips.append(x)
                x = arithmetic.pool(x)
            else:
                x = arithmetic.enlarge(self.enlarge[point - 2], x, skips.pop())
            x = self.blocks[point + 1](arithmetic.shift(x, steering(time, start, arithmetic)), arithmetic)
        return arithmetic.finish(self.output, x)

    def fused_forward(self, slices: Tensor, t: Tensor, guide: Tensor | None, arithmetic: Any) -> Tensor:
        return ClearNet.forward(
            self, slices, t, guide, Fused() if isinstance(arithmetic, Plain) else arithmetic
        )
