"""A state dict in the layout of the CoreDiff authors' checkpoints, filled as the parity case prescribes."""

import zlib

import numpy as np
import torch


def authors_shapes():
    weights = {"time_mlp.1": (128, 32), "time_mlp.3": (32, 128), "outc.conv": (1, 64, 1, 1)}
    blocks = {"inc": (3, 64, 2), "conv1": (64, 128, 3), "conv2": (128, 256, 6), "conv3": (128, 128, 3)}
    for block, (first, width, depth) in (blocks | {"conv4": (64, 64, 2)}).items():
        weights |= {f"{block}.{i}.conv.0": (width, width if i else first, 3, 3) for i in range(depth)}
    for point, width in enumerate((64, 128, 128, 64), 1):
        weights[f"mlp{point}.1"] = (width, 32)
        layers = {0: (32, 2, 3, 3), 3: (64, 32, 3, 3), 6: (128, 64, 3, 3), 9: (2 * width, 128, 1, 1)}
        weights |= {f"adjust{point}.model.{i}": shape for i, shape in layers.items()}
    weights |= {"up1.up": (256, 128, 2, 2), "up2.up": (128, 64, 2, 2)}
    shapes = {}
    for name, shape in weights.items():
        shapes[f"denoise_fn.unet.{name}.weight"] = shape
        shapes[f"denoise_fn.unet.{name}.bias"] = (shape[name.startswith("up")],)
    return shapes


def authors_state():
    state = {"alphas_cumprod": torch.zeros(10), "one_minus_alphas_cumprod": torch.ones(10)}
    for name, shape in authors_shapes().items():
        scale = 0.02 if name.endswith("bias") else np.sqrt(2 / np.prod(shape[1:]))
        values = np.random.RandomState((zlib.crc32(name.encode()) + 1) % 2**32).standard_normal(shape)
        state[name] = torch.from_numpy(values * scale * (0.002 if "outc" in name else 1)).float()
    return state
