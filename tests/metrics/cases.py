"""Images on which outside implementations were run. Changing them voids the values that the tests pin."""

import numpy as np

from fedct.core.perceptual import ALL_TENSOR_NAMES


def phantom(*shape):
    """An image and its reference in HU: a textured body with a bone, in air. The image is noisier and shaded."""
    rng = np.random.RandomState(0)  # unlike Generator's, its numbers are promised never to change
    *depth, y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    reference = np.where(
        np.hypot(y / 0.7, x / 0.9) < 1, 40 + 90 * np.sin(19 * x + sum(depth)) * np.cos(13 * y), -1000
    )
    reference += 3300 * (np.hypot(y - 0.2, x + 0.3) < 0.1) + rng.normal(0, 10, shape)
    image = reference + 60 * x + rng.normal(0, 40, shape)
    return image.astype(np.float32), reference.astype(np.float32)


def masked_phantom(*shape):
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    return *phantom(*shape), np.hypot(y / 0.8, x + 0.1 * z) < 0.95


def narrow_vgg():
    """VGG16's tensors with random weights and 12 channels."""
    import torch

    rng = np.random.RandomState(0)
    shapes = [
        (12, 12 if index else 3, 3, 3) if name.endswith("weight") else (12,)
        for index, name in enumerate(ALL_TENSOR_NAMES)
    ]
    return {
        name: torch.tensor(rng.normal(0, 0.15, shape)).float()
        for name, shape in zip(ALL_TENSOR_NAMES, shapes, strict=True)
    }
