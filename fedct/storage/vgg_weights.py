"""VGG16's weights, from a folder or from the Hugging Face Hub."""

from collections.abc import Iterable
from pathlib import Path

import safetensors
from torch import Tensor

from fedct.core.perceptual import TENSOR_NAMES
from fedct.errors import InputError
from fedct.telemetry import switch_off_telemetry

DEFAULT_VGG = "timm/vgg16.tv_in1k"
_FILE_NAME = "model.safetensors"


def load_vgg(source: str, names: Iterable[str] = TENSOR_NAMES) -> dict[str, Tensor]:
    """`source` is a safetensors file, a folder that holds model.safetensors, or a hub id."""
    path = Path(source) / _FILE_NAME if Path(source).is_dir() else Path(source)
    if not Path(source).exists():
        path = Path((downloaded_vgg() if source == DEFAULT_VGG else None) or _download(source))
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read VGG16 from {path} ({error}). Use the files of {DEFAULT_VGG}."
        ) from None


def downloaded_vgg() -> str | None:
    """The default's file, if this machine already holds it. Asks nothing of the network."""
    switch_off_telemetry()
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(DEFAULT_VGG, _FILE_NAME)
    return path if isinstance(path, str) else None


def _download(hub_id: str) -> Path:
    switch_off_telemetry()  # the hub's client reads this on import
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, _FILE_NAME))
    except Exception as error:  # the hub's errors share no base class
        raise InputError(
            f"{hub_id} is not a folder, and could not be downloaded ({type(error).__name__}). "
            f"Put {_FILE_NAME} of {DEFAULT_VGG} in a folder, and name that with --vgg."
        ) from None
