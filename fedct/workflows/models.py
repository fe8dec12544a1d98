"""Inspect model files, import the CoreDiff authors' checkpoints, and export DiffuCE's adapters."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from fedct.core.methods.corediff.checkpoint import from_authors_state
from fedct.errors import InputError
from fedct.storage.atomic_write import new_folder, require_unused
from fedct.storage.model_file import load_model, save_model


@dataclass(frozen=True)
class ModelInfo:
    model: Path
    id: str
    method: str
    parameters: int
    settings: dict[str, Any]
    provenance: dict[str, Any]


def model_info(path: Path | str) -> ModelInfo:
    """Describe a model file, after checking that it is whole."""
    model = load_model(Path(path))
    method, count = model.method, sum(tensor.numel() for tensor in model.method.learned_state().values())
    return ModelInfo(Path(path), model.id, method.name, count, asdict(method.settings), model.provenance)


def import_model(checkpoint: Path | str, output: Path | str) -> ModelInfo:
    """Convert a state dict saved by the CoreDiff authors' program. No code in the file is ever run."""
    require_unused(Path(output))
    if not Path(checkpoint).is_file():
        raise InputError(f"There is no checkpoint file {checkpoint}. Check the path.")
    expected = "Expected a state dict from the CoreDiff authors' program, such as ema_model-150000."
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    except Exception:  # a foreign file can fail in any of the unpickler's ways
        raise InputError(f"{checkpoint} is damaged, or holds more than tensors. {expected}") from None
    try:
        if not isinstance(state, Mapping):
            raise ValueError(f"it holds a {type(state).__name__}")
        method = from_authors_state({str(k): v for k, v in state.items() if isinstance(v, torch.Tensor)})
    except ValueError as error:
        raise InputError(f"Cannot import {checkpoint}: {error}. {expected}") from None
    save_model(Path(output), method, {"preset": "paper", "imported": True})
    return model_info(output)


def export_adapters(path: Path | str, output: Path | str) -> list[Path]:
    """Write a DiffuCE model's adapters for peft, and its ControlNets and own backbone for diffusers."""
    require_unused(Path(output), folder=True)
    method = load_model(Path(path)).method
    from fedct.core.methods.diffuce.export import DiffuCE, export_parts

    if not isinstance(method, DiffuCE):
        raise InputError(f"{path} is a {method.name} model, which has no adapters.")
    with new_folder(Path(output)) as draft:
        export_parts(method, draft)
    return sorted(Path(output).iterdir())
