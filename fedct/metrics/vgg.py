"""Compares two slices by what VGG16, trained on ImageNet, sees in them."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hardware import CPU, computing_in
from fedct.core.perceptual import ALL_TENSOR_NAMES, vgg_blocks
from fedct.metrics.frechet import Vector
from fedct.metrics.grey import WHITE, GreyPair

_IMAGENET_MEAN, _IMAGENET_SD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Comparison(NamedTuple):
    distance: (
        float  # LPIPS (Zhang et al. 2018) with every channel weighted 1, which its authors call baseline
    )
    image_features: Vector  # the mean of each channel of relu5_3
    reference_features: Vector


class Vgg16:
    def __init__(self, weights: Mapping[str, Tensor], device: torch.device = CPU) -> None:
        digest = hashlib.sha256()
        for name in ALL_TENSOR_NAMES:
            digest.update(weights[name].float().contiguous().numpy().data)
        self.fingerprint = digest.hexdigest()[:8]  # scores compare only if this is equal
        self._weights = {name: weights[name].to(device, torch.float32) for name in ALL_TENSOR_NAMES}
        self._device = device
        self._mean, self._sd = torch.tensor([_IMAGENET_MEAN, _IMAGENET_SD], device=device)[..., None, None]

    @torch.inference_mode()
    def compare(self, pair: GreyPair) -> Comparison | None:
        """At the slices' own size. Each place weighs by its share of counted pixels. None for a blank pair."""
        pair.require_side(16, "VGG16")
        if pair.blank:
            return None
        greys = torch.from_numpy(np.array([pair.image, pair.reference], np.float32)).to(self._device)
        counted = torch.from_numpy(pair.counted).to(greys)[None]
        distance = 0.0
        with computing_in(torch.float32, self._device):
            for block in vgg_blocks(self._weights, (greys[:, None] / WHITE - self._mean) / self._sd):
                features = block.relu().permute(0, 2, 3, 1).flatten(1, 2)  # (2, places, channels)
                shares = F.adaptive_avg_pool2d(counted, (block.shape[2], block.shape[3])).flatten()
                shares = shares / shares.sum()
                image, reference = F.normalize(features, dim=-1, eps=1e-10)
                distance += float((image.sub_(reference).square_().sum(-1) * shares).sum())
            pooled = (shares @ features).double().cpu().numpy()
        return Comparison(distance, *pooled)
