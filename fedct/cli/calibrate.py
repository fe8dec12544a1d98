from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from fedct.cli.options import device_option, method_option, model_option, sampling_steps_option, site_option
from fedct.cli.output import PATH, json_option, show

if TYPE_CHECKING:
    from fedct.workflows.calibrate import Calibrated


@click.command("calibrate")
@click.option("--ldct", "low_dose", type=PATH, required=True, help="A low-dose slice, among its neighbours.")
@click.option("--ndct", "normal_dose", type=PATH, required=True, help="A normal-dose slice.")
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
def command(as_json: bool, **options: Any) -> None:
    """Adapt a model to a scanner protocol from one slice."""
    from fedct.workflows.calibrate import calibrate

    results = calibrate(**options)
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
    return "\n".join(
        [
            f"{fit.method}: {verdict}.",
            f"  Protocol: {fit.protocol}",
            f"  {'Paired' if fit.paired else 'Unpaired'}, {fit.objective} loss on pixels that were not fitted: "
            f"{fit.loss_before:.4g} uncalibrated, {fit.loss_after:.4g} calibrated",
            f"  Weights, from the input to the last step: {' '.join(f'{w:.2f}' for w in fit.blend.weights)}",
            f"  Noise in HU: {', '.join(noise) or 'no flat tissue to measure it in'}",
            f"  Calibration: {result.path}",
            f"  Picture: {result.picture}",
        ]
    )
