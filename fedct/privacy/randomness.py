"""Draws from the operating system. torch's generators can be predicted, and a seed can be known."""

import math
import os

import numpy as np
import torch
from torch import Tensor

_SUMMED = (
    4  # a single draw's floating-point pattern can betray what it was added to (Holohan and Braghin, 2021)
)


def uniform(*shape: int) -> Tensor:
    """Float64, strictly between 0 and 1."""
    bits = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2**52).reshape(shape)


def normal(count: int) -> Tensor:
    return torch.special.ndtri(uniform(_SUMMED, count)).sum(0) / math.sqrt(_SUMMED)


def poisson_sample(count: int, rate: float) -> list[int]:
    """Each of `count` by its own chance, so perhaps none."""
    return (uniform(count) < rate).nonzero().flatten().tolist()
