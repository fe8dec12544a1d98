"""What MONAI reads of a bundle. It evaluates strings that start with $, @ or %, so none comes from a user."""

from importlib.metadata import version
from typing import Any

from fedct.core.inference import Blend
from fedct.storage.model_file import Model
from fedct.workflows.model_card import INTENDED_USE, TASKS

GRAPH_FILE = "models/model.pt2"
_SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
)


def inference_config(graph_sha256: str) -> dict[str, Any]:
    return {
        "bundle_root": ".",
        "image": None,
        "output": None,
        "network_def": {
            "_target_": "scripts.restore.Network",
            "path": f"$str(@bundle_root) + '/{GRAPH_FILE}'",
            "sha256": graph_sha256,
        },
        "run": {
            "_target_": "scripts.restore.restore_file",
            "network": "@network_def",
            "image": "@image",
            "output": "@output",
        },
    }


def metadata(model: Model, blend: Blend, calibrated: bool) -> dict[str, Any]:
    method, reach = model.method, model.method.context_slices
    inputs = [f"the slice at offset {n:+d}" if n else "the slice" for n in range(-reach, reach + 1)]
    return {
        "schema": _SCHEMA,
        "version": "1.0.0",
        "changelog": {"1.0.0": f"Exported by fedct {version('fedct')}"},
        "monai_version": version("monai"),
        "pytorch_version": version("torch").partition("+")[0],
        "numpy_version": version("numpy"),
        "required_packages_version": {"nibabel": version("nibabel")},
        "name": f"fedct {method.name} {model.id}",
        "task": TASKS[method.degradation],
        "description": f"Restores CT slices with {method.name}, from HU to HU. docs/README.md is its model card.",
        "authors": "Those who trained the model; fedct records no names",
        "copyright": "See LICENSE",
        "intended_use": INTENDED_USE,
        "network_data_format": {
            "inputs": {"image": _tensor(inputs)},
            "outputs": {"pred": _tensor(["the restored slice"])},
        },
        "fedct": {
            "method": method.name,
            "model_id": model.id,
            "steps": len(blend.schedule),
            "calibrated": calibrated,
        },
    }


def _tensor(channels: list[str]) -> dict[str, Any]:
    return {
        "type": "image",
        "format": "hounsfield",
        "modality": "CT",
        "num_channels": len(channels),
        "spatial_shape": ["*", "*"],
        "dtype": "float32",
        "value_range": [],
        "is_patch_data": False,
        "channel_def": {str(index): text for index, text in enumerate(channels)},
    }
