"""`fedct qa`."""

from pathlib import Path
from typing import Any

import click

from fedct.cli.options import (
    calibration_option,
    device_option,
    method_option,
    model_option,
    precision_option,
    sampling_steps_option,
    site_option,
)
from fedct.cli.output import PATH, json_option, printable, progress_display, show, table


@click.command("qa")
@click.option("-o", "--output", type=PATH, help="A new folder for the report; by default one in the site's.")
@site_option
@method_option
@model_option
@calibration_option
@click.option("--uncalibrated", is_flag=True, help="Use no calibration, even if one matches.")
@click.option("--data", type=PATH, help="Normal-dose scans to insert lesions into; by default the site's.")
@click.option("--dose", type=float, help="The fraction to simulate, up to 1; by default the site's, or 0.25.")
@click.option(
    "--phantom", type=PATH, help="A low-dose scan of a uniform phantom, in place of a simulated one."
)
@click.option("--normal-phantom", type=PATH, help="The same phantom at normal dose, to stand beside it.")
@click.option("--tolerances", type=PATH, help="A YAML file with limits of your own.")
@click.option("--repeats", default=20, show_default=True, help="Slices to test; more narrow the intervals.")
@click.option("--seed", default=0, show_default=True, help="Of the simulated noise.")
@sampling_steps_option
@precision_option
@device_option
@json_option
def command(as_json: bool, uncalibrated: bool, data: Path | None, dose: float | None, **options: Any) -> None:
    """Test a model's physics, and write an acceptance report.

    It measures HU bias, noise, resolution, low-contrast detectability and the survival of inserted lesions.
    The exit code is 0 only if every check passes.
    """
    from fedct.federation.site_state import SiteState
    from fedct.workflows.holdings import choose_site
    from fedct.workflows.qa import qa

    remembered, _ = SiteState(choose_site(options["site"], options["model"])).settings()
    with progress_display() as progress:
        report = qa(
            **options,
            calibrated=not uncalibrated,
            data=data or remembered.data,
            dose_fraction=remembered.dose_fraction if dose is None else dose,
            progress=progress,
        )
    facts = map(printable, report.facts())
    text = "\n".join([*facts, "", table(report.rows()), "", report.headline(), f"Report: {report.page}"])
    show(report.summary() | {"report": report.page}, text, as_json)
    if report.result.verdict != "pass":
        click.get_current_context().exit(1)
