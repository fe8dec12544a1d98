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


def _describe(result: "Calibrated") -> str:
    fit = result.calibration
    verdict = (
        "kept the calibration" if fit.kept else "kept the uncalibrated model, which did as well or better"
    )
    noise = [f"{name.replace('_', ' ')} {hu:.1f}" for name, hu in result.noise_hu.items() if hu is not None]
    weights = " ".join(f"{weight:.2f}" for weight in fit.blend.weights)
    return "\n".join(
        [
            f"{fit.method}: {verdict}.",
            f"  Protocol: {fit.protocol}",
            f"  {'Paired' if fit.paired else 'Unpaired'}, loss ({fit.objective}) on pixels that were not fitted: "
            f"{fit.loss_before:.4g} uncalibrated, {fit.loss_after:.4g} calibrated",
            *(f"  {note}" for note in result.notes),
            *([f"  Weights, from the input to the model's own result: {weights}"] if weights else []),
            f"  Noise in HU: {', '.join(noise) or 'no flat tissue to measure it in'}",
            f"  Calibration: {result.path}",
            f"  Picture: {result.picture}",
        ]
    )
