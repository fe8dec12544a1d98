from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedct.cli.options import device_option, method_option, model_option, sampling_steps_option, site_option
from fedct.cli.output import PATH, json_option, show

if TYPE_CHECKING:
    from fedct.workflows.calibrate import Calibrated


@click.command("calibrate")
@click.option("--ldct", type=PATH, help="A low-dose slice, among its neighbours.")
@click.option("--ndct", type=PATH, help="A normal-dose slice.")
@click.option("--cbct", type=PATH, help="A cone-beam slice, for DiffuCE alone.")
@click.option("--ct", type=PATH, help="A CT slice to go with --cbct.")
@click.option("--unpaired", is_flag=True, help="The two slices show different anatomy.")
@click.option(
    "--slice", "slice_number", type=int, help="Of a volume or multi-frame file, from 1.  [default: middle]"
)
@click.option(
    "--objective", help="fidelity (a pair's default), texture (the default otherwise) or perceptual."
)
@site_option
@method_option
@model_option
@click.option("-o", "--output", type=PATH, help="Write the calibration here, and not where denoise looks.")
@sampling_steps_option
@click.option("--vgg", help="For perceptual: VGG16's hub id or folder.  [default: timm/vgg16.tv_in1k]")
@device_option
@json_option
def command(
    ldct: Path | None, ndct: Path | None, cbct: Path | None, ct: Path | None, as_json: bool, **options: Any
) -> None:
    """Adapt a model to a scanner protocol from one slice."""
    if cbct and ct and not (ldct or ndct) and options["method"] in (None, "diffuce"):
        ldct, ndct, options["method"] = cbct, ct, "diffuce"
    elif cbct or ct or not (ldct and ndct):
        raise click.UsageError("Give --ldct with --ndct or, for DiffuCE alone, --cbct with --ct.")
    from fedct.workflows.calibrate import calibrate

    results = calibrate(ldct, ndct, **options)
    entries = [{**asdict(one), **asdict(one.calibration), "calibration": one.path} for one in results]
    for entry in entries:
        del entry["path"], entry["patients"]
    show({"calibrations": entries}, "\n\n".join(map(_describe, results)), as_json)


def _describe(result: Calibrated) -> str:
    fit, lines = result.calibration, list(result.notes)
    if fit.loss_before is not None:
        lines.append(
            f"{'Paired' if fit.paired else 'Unpaired'}, {fit.objective} loss on what was not fitted: "
            f"{fit.loss_before:.4g} uncalibrated, {fit.loss_after:.4g} calibrated"
        )
    if fit.blend.weights:
        lines.append(
            f"Weights, from the input to the model's result: {' '.join(f'{w:.2f}' for w in fit.blend.weights)}"
        )
    if fit.is_personal:
        lines.append("It holds this patient's shading, so denoise applies it to this patient only.")
    noise = [f"{name.replace('_', ' ')} {hu:.1f}" for name, hu in result.noise_hu.items() if hu is not None]
    return "\n  ".join(
        [
            f"{fit.method}: kept the {'calibration' if fit.kept else 'uncalibrated model'}.",
            f"Protocol: {fit.protocol}",
            *lines,
            f"Noise in HU: {', '.join(noise) or 'no flat tissue to measure it in'}",
            f"Calibration: {result.path}",
            f"Picture: {result.picture}",
        ]
    )
