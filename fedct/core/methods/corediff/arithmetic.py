"""Ways to carry features through CLEAR-Net's layers, with the same result in exact arithmetic."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Plain:
    """The layers as they are."""

    def start(self, image: Tensor) -> Tensor:
        return image.contiguous(memory_format=torch.channels_last)

    def convolve(self, layer: nn.Conv2d, x: Tensor) -> Tensor:
        # In place only without gradients: hooks that read per-sample gradients need the layer's output.
        return F.relu(layer(x), inplace=not torch.is_grad_enabled())

    def pool(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 2)

    def enlarge(self, layer: nn.ConvTranspose2d, x: Tensor, skip: Tensor) -> Tensor:
        return layer(x) + skip

    def shift(self, x: Tensor, by: Tensor) -> Tensor:
        return x + by.to(x.dtype)[:, :, None, None]

    def mean(self, x: Tensor) -> Tensor:
        return x.mean((2, 3), dtype=torch.float32)

    def finish(self, layer: nn.Conv2d, x: Tensor) -> Tensor:
        return layer(x).float()


class Fused(Plain):
    """cuDNN adds the bias and applies the ReLU before a result leaves the GPU's registers. No gradients."""

    def convolve(self, layer: nn.Conv2d, x: Tensor) -> Tensor:
        # Its fused kernels are made for float16, in whole groups of eight channels.
        if x.dtype != torch.float16 or layer.in_channels % 8 or layer.out_channels % 8:
            return super().convolve(layer, x)
        assert layer.bias is not None
        return torch.cudnn_convolution_relu(
            x, layer.weight.half(), layer.bias.half(), (1, 1), (1, 1), (1, 1), 1
        )


class Split(NamedTuple):
    level: Tensor  # (B, C, 1, 1), float32
    detail: Tensor  # (B, C, H, W), 16-bit: what each pixel differs from the level by


class Centred:
    """Holds each feature as a float32 level plus a 16-bit difference from it.

    With the authors' scaling, soft tissue spans a few steps of bfloat16 and plain layers shift it by several
    HU. Here only the small differences are rounded, and the convolutions still run in 16 bits.
    """

    def __init__(self, level: float, precision: torch.dtype) -> None:
        self._level, self._precision = level, precision

    def start(self, image: Tensor) -> Split:
        detail = (image - self._level).to(self._precision, memory_format=torch.channels_last)
        return Split(image.new_full((*image.shape[:2], 1, 1), self._level), detail)

    def convolve(self, layer: nn.Conv2d, x: Split) -> Split:
        # The response to the level alone: its middle holds inside the image, its rim along the zero padding.
        response = _in_float32(layer, x.level.expand(-1, -1, 3, 3))
        inside = response[..., 1:2, 1:2]
        level = inside.relu()
        rim = response - inside
        if len(level) == 1:  # as a bias, the remainder is added before rounding, and for free
            detail = F.conv2d(x.detail, layer.weight, (inside - level).flatten(), padding=1)
        else:
            detail = F.conv2d(x.detail, layer.weight, padding=1).add_(inside - level)
        parts = (slice(0, 1), slice(1, -1), slice(-1, None))
        for row, rows in enumerate(parts):
            for column, columns in enumerate(parts):
                if (row, column) != (1, 1):
                    detail[..., rows, columns] += rim[..., row, column, None, None]
        return Split(level, detail.clamp_min_(-level.to(detail.dtype)))

    def pool(self, x: Split) -> Split:
        return Split(x.level, F.avg_pool2d(x.detail, 2))

    def enlarge(self, layer: nn.ConvTranspose2d, x: Split, skip: Split) -> Split:
        response = _in_float32(layer, x.level)  # (B, C, 2, 2): the level becomes a chequered pattern
        level = response.mean((2, 3), keepdim=True)
        detail = F.conv_transpose2d(x.detail, layer.weight, stride=2).add_(skip.detail)
        pattern = (response - level).repeat(1, 1, 1, x.detail.shape[-1])
        pattern = pattern.to(detail.dtype, memory_format=torch.channels_last)
        detail.unflatten(2, (-1, 2)).add_(pattern[:, :, None])
        return Split(level + skip.level, detail)

    def shift(self, x: Split, by: Tensor) -> Split:
        return Split(x.level + by[:, :, None, None], x.detail)

    def mean(self, x: Split) -> Tensor:
        return x.level[:, :, 0, 0] + x.detail.mean((2, 3), dtype=torch.float32)

    def finish(self, layer: nn.Conv2d, x: Split) -> Tensor:
        # Two 16-bit halves of the weights carry them almost exactly.
        rounded = layer.weight.to(self._precision).float()
        halves = F.conv2d(x.detail, torch.cat([rounded, layer.weight - rounded]))
        return _in_float32(layer, x.level) + halves.float().sum(1, keepdim=True)


def _in_float32(layer: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return layer(x)
