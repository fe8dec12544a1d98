"""`fedct data`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedct.cli.output import PATH, json_option, printable, progress_display, show
from fedct.errors import InputError

if TYPE_CHECKING:
    from fedct.workflows.check_data import CheckedSeries


@click.group("data")
def command() -> None:
    """Look at a site's images."""


@command.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--site", help="Go on from the patient split that this site remembers.")
@click.option("--held-out-share", type=float, default=0.2, show_default=True, help="Of the patients.")
@click.option("--quick", is_flag=True, help="Do not decode compressed pixels to look for damage.")
@json_option
def check(folder: Path, as_json: bool, **options: Any) -> None:
    """List each series, whether it can train and why not, the pairs, and the patient split."""
    from fedct.dicom.read_series import summary
    from fedct.workflows.check_data import check_data

    with progress_display() as progress:
        result = check_data(folder, **options, progress=progress)
    lines = [line for one in result.series for line in _series_lines(one)]
    for pair in result.pairs:
        kind = f"about {pair.dose_fraction:.0%} dose" if pair.dose_fraction else "cone beam"
        lines.append(f"Pair      {pair.degraded} ({kind}) with {pair.reference}: {pair.slices} slice(s)")
    lines += [f"Skipped   {line}" for line in summary(result.skipped)]
    usable = [one for one in result.series if one.usable]
    lines += [
        "",
        f"{len(usable)} of {len(result.series)} series can train, with {sum(one.slices for one in usable)} slices "
        f"and {len(result.pairs)} pair(s). Patients: {len(result.split['training'])} train, "
        f"{len(result.split['held_out'])} held out.",
    ]
    show(asdict(result), "\n".join(map(printable, lines)), as_json)
    if not usable:
        raise InputError(f"Nothing in {folder} can train. Name a folder of CT images.")


def _series_lines(series: CheckedSeries) -> list[str]:
    state = {"training": "Trains", "held_out": "Held out"}.get(series.split or "", "Unusable")
    lines = [f"{state:<10}{series.path}"]
    if series.shape:
        title = f' "{series.description}"' if series.description else ""
        size = f"{series.slices} slice(s) of {series.shape[0]} x {series.shape[1]}"
        lines.append(f"{series.kind}{title}, {size}, patient {(series.patient or '')[:8]}")
        lines.append("; ".join([series.protocol or "", *series.notes]))
    if series.reason:
        lines.append(f"{series.reason}{'' if series.shape else f' ({series.slices} file(s))'}")
    return lines[:1] + [f"{'':<10}{line}" for line in lines[1:]]
