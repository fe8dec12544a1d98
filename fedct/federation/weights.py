"""Named tensors as one flat array. Both sides know the model, so no layout needs to travel."""

import hashlib
from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedct.core.methods.method import Method, Stage


def flatten(tensors: Mapping[str, Tensor]) -> NDArray[np.float32]:
    return torch.cat([tensors[name].detach().reshape(-1).float() for name in sorted(tensors)]).cpu().numpy()


def unflatten(values: NDArray[np.float32] | None, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `flatten`. Raises ValueError unless the values are as many as expected, and finite."""
    names = sorted(like)
    sizes = [like[name].numel() for name in names]
    if values is None or values.size != sum(sizes):
        raise ValueError(f"{0 if values is None else values.size} weights, expected {sum(sizes)}")
    if not np.isfinite(values).all():
        raise ValueError("weights that are not finite")
    parts = torch.tensor(values).split(sizes)
    return {name: part.view(like[name].shape) for name, part in zip(names, parts, strict=True)}


def carried_state(method: Method, stages: Collection[str] | None) -> dict[str, Tensor]:
    """The weights of these stages or, for None, the whole model."""
    state = method.learned_state()
    if stages is None:
        return state
    return {
        name: state[name] for stage in method.stages() if stage.name in stages for name in stage.parameters()
    }


def base_digest(method: Method, stage: Stage) -> str:
    """Updates add up only if every site froze the same weights."""
    state, trained, digest = method.learned_state(), stage.parameters(), hashlib.sha256()
    for name in sorted(state.keys() - trained.keys()):
        digest.update(flatten({name: state[name]}).data)
    return digest.hexdigest()
