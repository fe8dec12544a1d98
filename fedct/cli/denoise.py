from dataclasses import asdict
from typing import Any

import click

from fedct.cli.options import (
    calibration_option,
    device_option,
    images_output_option,
    method_option,
    model_option,
    precision_option,
    sampling_steps_option,
    site_option,
)
from fedct.cli.output import PATH, json_option, progress_display, show


@click.command("denoise")
@click.argument("images", metavar="INPUT", type=PATH)
@images_output_option
@site_option
@method_option
@model_option
@calibration_option
@click.option("--uncalibrated", is_flag=True, help="Use no calibration, even if one matches.")
@sampling_steps_option
@precision_option
@device_option
@json_option
def command(as_json: bool, uncalibrated: bool, **options: Any) -> None:
    """Denoise CT series into new, derived DICOM series."""
    from fedct.dicom.read_series import summary
    from fedct.workflows.denoise import denoise

    with progress_display() as progress:
        result = denoise(**options, calibrated=not uncalibrated, progress=progress)
    lines = [f"{one.output}: {one.slices} slice(s) denoised from {one.source}" for one in result.series]
    lines += [f"Skipped {line}" for line in summary(result.skipped)]
    show(asdict(result), "\n".join(lines), as_json)
