"""The CoreDiff paper's calibration loss: the L1 distance between VGG16 features."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.calibration import Loss
from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.imaging import chequerboard
from fedct.errors import InputError

# Positions in VGG16's `features`, by block; a max pool lies between blocks.
_BLOCKS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
ALL_TENSOR_NAMES = tuple(
    f"features.{n}.{kind}" for block in _BLOCKS for n in block for kind in ("weight", "bias")
)
TENSOR_NAMES = ALL_TENSOR_NAMES[: -2 * len(_BLOCKS[-1])]  # calibration does without the last block
_MOST_TILES = 12


def vgg_blocks(weights: Mapping[str, Tensor], x: Tensor) -> Iterator[Tensor]:
    """For (B, 3, H, W), the last convolution of each block before its ReLU. A block runs when asked for."""
    x = x.contiguous(memory_format=torch.channels_last)
    for index, block in enumerate(_BLOCKS):
        x = F.max_pool2d(x, 2) if index else x
        for n in block:
            weight, bias = weights[f"features.{n}.weight"], weights[f"features.{n}.bias"]
            x = F.conv2d(x.relu() if n else x, weight, bias, padding=1)
        yield x


class Perceptual:
    """A calibration objective. `weights` holds TENSOR_NAMES."""

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self._weights = {name: weights[name].to(device, torch.float32) for name in TENSOR_NAMES}
        self._device = device

    def __call__(self, candidates_hu: Tensor, normal_hu: Tensor) -> list[Loss]:
        size, masks = chequerboard(*normal_hu.shape)
        if normal_hu.shape != candidates_hu.shape[1:] or size < 8:
            raise InputError(
                "The perceptual objective needs two slices of one size, at least 16 pixels wide."
            )
        return [self._within(candidates_hu, normal_hu, mask, size) for mask in masks]

    def _within(self, candidates_hu: Tensor, normal_hu: Tensor, mask: Tensor, size: int) -> Loss:
        planes = torch.cat([candidates_hu, normal_hu[None], mask[None]]).nan_to_num(AIR_HU)
        tiles = planes.unfold(1, size, size).unfold(2, size, size).flatten(1, 2)
        tiles = tiles[:, tiles[-1, :, 0, 0] > 0]
        # A few weights need few pixels: take the tiles with the most body.
        fullest = (tiles[-2] > BODY_HU).sum((1, 2)).argsort(descending=True, stable=True)[:_MOST_TILES]
        candidates, normal = tiles[:-2, fullest].to(self._device), tiles[-2, fullest].to(self._device)
        targets = self._features(normal)

        def loss(weights: Tensor) -> Tensor:
            features = self._features(torch.tensordot(weights.to(candidates), candidates, 1))
            distances = [F.l1_loss(*pair) for pair in zip(features, targets, strict=True)]
            return 0.5 * torch.stack(distances).sum()

        return loss

    def _features(self, tiles_hu: Tensor) -> list[Tensor]:
        """The last convolution of the second to fourth block, before its ReLU, on the authors' grey scale."""
        x = ((tiles_hu + 1024) / 4096).clamp(0, 1)[:, None].expand(-1, 3, -1, -1)
        return list(islice(vgg_blocks(self._weights, x), 1, 4))
