"""Options that several commands share."""

from pathlib import Path

import click

from fedct.cli.output import PATH


def model_path(text: str) -> Path:
    """`./starter` is a file, but a Path would shorten it to the packaged model's name."""
    return Path(text).absolute() if text != "starter" and Path(text) == Path("starter") else Path(text)


site_option = click.option("--site", help="Whose models and calibrations to use; by default the only site's.")
model_option = click.option(
    "--model",
    type=model_path,
    metavar="PATH",
    help="A model file or 'starter', in place of the site's newest.",
)
method_option = click.option(
    "--method", help="corediff or redcnn for low-dose CT, or diffuce for cone-beam CT."
)
device_option = click.option(
    "--device",
    default="auto",
    show_default=True,
    help="auto, cpu, cuda or cuda:N. Training also takes all, or cuda:0,cuda:1.",
)
sampling_steps_option = click.option("--steps", type=int, help="Sampling steps; by default the model's own.")
epsilon_option = click.option(
    "--epsilon", type=float, help="Train with this privacy budget for each patient."
)
cohort_option = click.option(
    "--cohort", help="Names the ledger that pays, for a site with several sets of patients."
)
images_output_option = click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    help="A new folder for DICOM, or a .nii, .nii.gz, .mha, .mhd or .dcm file.",
)
calibration_option = click.option(
    "--calibration", type=PATH, help="Apply this calibration, whatever the series' protocol."
)
precision_option = click.option(
    "--precision", default="auto", show_default=True, help="auto, float32, bfloat16 or float16."
)
