"""Named tensors as one flat array. Both sides know the model, so only a digest of the layout travels."""

import hashlib
import json
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from fedct.core.methods.method import Method, Stage


def flatten(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].detach().reshape(-1).float() for name in sorted(tensors)]).cpu()


def unflatten(values: Tensor | None, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views that undo `flatten`. Raises ValueError unless the values are as many as expected, and finite."""
    names = sorted(like)
    sizes = [like[name].numel() for name in names]
    if values is None or len(values) != sum(sizes):
        raise ValueError(f"{0 if values is None else len(values)} weights, expected {sum(sizes)}")
    if not all(bound.isfinite() for bound in values.aminmax()):  # a NaN shows in both
        raise ValueError("weights that are not finite")
    return {name: part.view(like[name].shape) for name, part in zip(names, values.split(sizes), strict=True)}


def raw_bytes(values: Tensor) -> memoryview:
    return values.view(torch.uint8).numpy().data


def load_raw(method: Method, content: bytes) -> None:
    """Give a method the weights of another, as float32 bytes. Raises ValueError as `unflatten` does."""
    method.load_learned_state(
        unflatten(torch.tensor(np.frombuffer(content, np.float32)), method.learned_state())
    )


def layout_digest(tensors: Mapping[str, Tensor]) -> str:
    """Two flat arrays mean the same only if their tensors' names and shapes agree."""
    layout = [(name, *tensors[name].shape) for name in sorted(tensors)]
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()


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
        digest.update(raw_bytes(flatten({name: state[name]})))
    return digest.hexdigest()
