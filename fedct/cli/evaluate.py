"""`fedct evaluate`."""

from dataclasses import asdict
from pathlib import Path

import click

from fedct.cli.output import PATH, json_option, progress_display, show, table


@click.command("evaluate")
@click.argument("images", type=PATH)
@click.option(
    "--reference", type=PATH, required=True, metavar="IMAGES", help="The same slices at normal dose."
)
@click.option(
    "--window",
    "window_hu",
    type=(float, float),
    metavar="LOW HIGH",
    help="Clip both sets to this range of HU; its width is the peak value.  [default: -1000 1000]",
)
@click.option("--body", is_flag=True, help="Score only the body, within the images' field of view.")
@json_option
def command(
    images: Path, reference: Path, window_hu: tuple[float, float] | None, body: bool, as_json: bool
) -> None:
    """Score images against their reference.

    Each is a DICOM file, a folder or a volume. Slices are matched by patient and position.
    """
    from fedct.metrics.scores import DEFAULT_WINDOW_HU
    from fedct.workflows.evaluate import evaluate

    with progress_display() as progress:
        result = evaluate(images, reference, window_hu or DEFAULT_WINDOW_HU, progress, body=body)
    scores, (low, high) = result.scores, result.window_hu
    rows = [
        ("PSNR (dB)", f"{scores.psnr:.2f}"),
        ("SSIM", f"{scores.ssim:.4f}"),
        ("RMSE (HU)", f"{scores.rmse:.2f}"),
        ("MAE (HU)", f"{scores.mae:.2f}"),
        ("Patients", result.patients),
        ("Slices", result.slices),
    ]
    region = "inside the body" if body else "padding left out"
    method = f"Window [{low:g}, {high:g}] HU, {region}; mean over slices, then over patients."
    counts = {"window": [low, high], "body": body, "patients": result.patients, "slices": result.slices}
    show(asdict(scores) | counts, f"{table(rows)}\n{method}", as_json)
