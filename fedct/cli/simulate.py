from dataclasses import asdict
from typing import Any

import click

from fedct.cli.options import device_option, images_output_option
from fedct.cli.output import PATH, json_option, progress_display, show


@click.command("simulate")
@click.argument("images", metavar="INPUT", type=PATH)
@images_output_option
@click.option("--dose", "dose_fraction", type=float, help="Fraction of the dose, such as 0.25.")
@click.option("--cbct", is_flag=True, help="Simulate a cone-beam scan instead; the seed picks the scanner.")
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same noise.")
@device_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Simulate a lower dose, or a cone-beam scan, of routine CT series."""
    from fedct.workflows.simulate import simulate

    with progress_display() as progress:
        series = simulate(**options, progress=progress)
    lines = [f"{one.output}: {one.slices} slice(s) simulated from {one.source}" for one in series]
    show({"dose": options["dose_fraction"], "series": list(map(asdict, series))}, "\n".join(lines), as_json)
