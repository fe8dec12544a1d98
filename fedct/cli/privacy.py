"""`fedct privacy`."""

from dataclasses import asdict
from typing import Any

import click

from fedct.cli.options import cohort_option, epsilon_option
from fedct.cli.output import PATH, json_option, progress_display, show


@click.group("privacy")
def command() -> None:
    """Differential privacy for each patient."""


@command.command()
@epsilon_option
@click.option("--data", type=PATH, help="The folder of CT images.")
@click.option("--patients", type=int, help="How many would train, in place of --data.")
@click.option("--steps", type=int, help="Private steps.  [default: 100]")
@click.option("--site", help="Whose ledger pays; by default the only site's.")
@cohort_option
@click.option("--config", type=PATH, help="A site file or a training's settings, with a privacy section.")
@json_option
def plan(as_json: bool, **options: Any) -> None:
    """Show the noise and the steps that a cohort and its budget allow. Nothing is spent."""
    from fedct.workflows.plan_privacy import plan_privacy

    with progress_display() as progress:
        result = plan_privacy(**options, progress=progress)
    show(asdict(result), str(result), as_json)
