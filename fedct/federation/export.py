"""Export a model, with what this machine's studies and sites know of it on its card."""

from pathlib import Path

from fedct.federation.evidence import machine_evidence
from fedct.storage.model_file import located
from fedct.workflows.bundle.write import Bundle, write_bundle
from fedct.workflows.model_card import ModelFacts


def export_model(
    model: Path | str, output: Path | str, *, steps: int | None = None, calibration: Path | str | None = None
) -> Bundle:
    """Write a MONAI bundle into a new folder. `steps` and `calibration` are fixed in it."""
    path = located(Path(model))
    evidence = machine_evidence(ModelFacts.read(path))
    return write_bundle(
        path, Path(output), evidence, steps, None if calibration is None else Path(calibration)
    )
