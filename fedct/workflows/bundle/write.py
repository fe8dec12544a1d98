"""Write a bundle, once its graph has been read back and has given the model's HU."""

import hashlib
import io
import json
import logging
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from fedct.core.inference import Blend
from fedct.errors import InputError
from fedct.storage.atomic_write import new_folder, require_unused, write_file
from fedct.storage.calibration_file import Calibration, load_calibration
from fedct.storage.model_file import Model
from fedct.workflows.bundle import restore
from fedct.workflows.bundle.configs import GRAPH_FILE, inference_config, metadata
from fedct.workflows.bundle.graph import graph_bytes, require_same_hu
from fedct.workflows.bundle.standalone import standalone_source
from fedct.workflows.denoiser import Denoiser
from fedct.workflows.model_card import Evidence, ModelFacts, literal, model_card

log = logging.getLogger(__name__)

_LICENSE = """\
The files in scripts/ and configs/ come from fedct, under the Apache License 2.0:
https://www.apache.org/licenses/LICENSE-2.0

That licence does not cover the weights in models/, and this note grants no right to them. Their use is for
those who trained the model, and who hold its data, to allow. An imported checkpoint or a pretrained backbone
keeps its own terms.

For research only. This is not a medical device, and it comes without any warranty.
"""

_USE = """\
## This bundle

- Sampling steps: {steps}.
- Calibration: {calibration}
- It computes in float32 on the CPU. Values outside {low_hu:g} to {high_hu:g} HU pass through unchanged.

It needs MONAI, nibabel, fire and torch {torch}, and no fedct. In the bundle's folder:

```sh
python -m monai.bundle run --config_file configs/inference.json --image scan.nii.gz --output restored.nii.gz
```

Like every MONAI bundle, it is a program: run only one that you trust.
"""


@dataclass(frozen=True)
class Bundle:
    bundle: Path
    card: Path
    method: str
    model_id: str
    steps: int
    calibrated: bool
    largest_difference_hu: float  # from fedct's own result, on generated slices


def write_bundle(
    path: Path, output: Path, evidence: Evidence, steps: int | None = None, calibration: Path | None = None
) -> Bundle:
    require_unused(output, folder=True)
    fitted = None if calibration is None else load_calibration(calibration)
    if fitted and fitted.is_personal:
        raise InputError(
            f"{calibration} holds one patient's shading, and a bundle must suit every patient. "
            "Leave --calibration out, or calibrate with --unpaired."
        )
    denoiser = Denoiser(model=path, calibration=calibration, steps=steps, precision="float32", device="cpu")
    model, restorer = denoiser.load()
    blend = fitted.blend if fitted else Blend(model.method.schedule(steps))
    calibrated = bool(fitted and fitted.kept)
    card = f"{model_card(ModelFacts.read(path), evidence)}\n{_use(model, blend, fitted)}"

    log.info("Tracing %s, model %s.", model.method.name, model.id)
    graph = graph_bytes(restorer, blend)
    sha256 = hashlib.sha256(graph).hexdigest()
    texts = {
        "LICENSE": _LICENSE,
        "configs/inference.json": json.dumps(inference_config(sha256), indent=2) + "\n",
        "configs/metadata.json": json.dumps(metadata(model, blend, calibrated), indent=2) + "\n",
        "docs/README.md": card,
        "scripts/__init__.py": "",
        "scripts/restore.py": standalone_source(restore),
    }
    with new_folder(output) as draft:
        write_file(draft / GRAPH_FILE, graph)
        network = restore.Network(draft / GRAPH_FILE, sha256)
        difference_hu = require_same_hu(network, restorer, blend)
        torch.save(network.state_dict(), weights := io.BytesIO())  # MONAI's specification demands this file
        write_file(draft / "models/model.pt", weights.getvalue())
        for name, text in texts.items():
            write_file(draft / name, text.encode())
    name, card_path = model.method.name, output / "docs/README.md"
    return Bundle(output, card_path, name, model.id, len(blend.schedule), calibrated, difference_hu)


def _use(model: Model, blend: Blend, fitted: Calibration | None) -> str:
    calibration = "none."
    if fitted and fitted.kept:
        calibration = (
            f"for {literal(str(fitted.protocol))}, by the objective {literal(fitted.objective)}. It is applied "
            "to every scan, whatever its protocol. No privacy guarantee covers the slices that it was fitted on."
        )
    low_hu, high_hu = model.method.hu_range
    release = ".".join(version("torch").split(".")[:2])
    return _USE.format(
        steps=len(blend.schedule), calibration=calibration, low_hu=low_hu, high_hu=high_hu, torch=release
    )
