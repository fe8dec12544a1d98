"""A model is one safetensors file whose metadata describes it fully."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from fedct.config import build_method
from fedct.core.methods.method import ONLY_IF_SET, Method
from fedct.errors import InputError
from fedct.storage.atomic_write import write_file
from fedct.storage.versions import require_readable

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STARTER = "starter"
STARTER_FILE = "fedct/starter/starter.safetensors"  # within an installation


@dataclass(frozen=True)
class Model:
    method: Method
    id: str  # a digest of the settings and weights: it reveals damage, and calibrations are bound to it
    provenance: dict[str, Any]  # how it was trained


def model_bytes(method: Method, provenance: Mapping[str, Any]) -> bytes:
    tensors = {name: value.detach().cpu().contiguous() for name, value in method.learned_state().items()}
    settings = asdict(method.settings)
    for one in fields(method.settings):
        if one.metadata == ONLY_IF_SET and settings[one.name] == one.default:
            del settings[one.name]
    header = {
        "version": FORMAT_VERSION,
        "id": _digest(method.name, settings, tensors),
        "method": method.name,
        "settings": settings,
        "provenance": provenance,
    }
    return safetensors.torch.save(tensors, {"fedct": json.dumps(header)})


def save_model(path: Path, method: Method, provenance: Mapping[str, Any], replace: bool = False) -> None:
    write_file(path, model_bytes(method, provenance), replace=replace)


def located(path: Path) -> Path:
    """The name `starter` stands for the packaged model, unless a file here has that name."""
    if str(path) != STARTER:
        return path
    if path.is_file():
        log.warning("Using the file %s, and not the packaged starter model.", path.absolute())
        return path
    return Path(__file__).parents[2] / STARTER_FILE


def load_model(path: Path) -> Model:
    path = located(path)
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Check the path.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fedct"])
            require_readable(header["version"], FORMAT_VERSION, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(header["method"], header["settings"], tensors) != header["id"]:
            raise ValueError("its content does not match its checksum")
        method = build_method(header["method"], header["settings"])
        method.load_learned_state(tensors)
        return Model(method, header["id"], dict(header["provenance"]))
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        reason = f"no {error} in its metadata" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is damaged, or is not a fedct model ({reason}). Copy it again; "
            "for a PyTorch checkpoint of CoreDiff, run 'fedct model import'."
        ) from None


def stated_id(path: Path) -> str | None:
    """The id that a file claims, without the cost of building its model."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})["fedct"])["id"]
    except safetensors.SafetensorError, ValueError, KeyError, TypeError:
        return None


def _digest(method: str, settings: Mapping[str, Any], tensors: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps([method, settings], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()[:16]
