"""fedct compare: was joining worth it for each site?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedct.cli.output import PATH, json_option, printable, show, table

if TYPE_CHECKING:
    from fedct.comparison.results import SiteResults


@click.command("compare")
@click.option(
    "-o", "--output", type=PATH, help="A new folder for the report, the CSV, the JSON and the charts."
)
@click.option("--study", help="A study's number or id.  [default: the newest]")
@click.option("--store", metavar="URI", help="MLflow's tracking URI, in place of this coordinator's.")
@json_option
def command(output: Path | None, study: str | None, store: str | None, as_json: bool) -> None:
    """Compare the models at every site, from MLflow, and log a report there."""
    from fedct.comparison.of_study import UNFINISHED, compare
    from fedct.tracking import COMPARISON

    result = compare(output, study=study, store=store)
    lines = ([] if result.study.finished else [UNFINISHED]) + described(result.study.methods)
    if output:
        lines.append(f"Report: {output / 'report.html'}")
    if result.logged:
        lines.append(f"In 'fedct ui': {result.study.name}, Artifacts, {COMPARISON}/report.html")
    show(result.as_json() | {"logged": result.logged}, "\n".join(map(printable, lines)), as_json)


def described(methods: Mapping[str, Sequence[SiteResults]]) -> list[str]:
    from fedct.comparison import tables

    lines = []
    for method, sites in methods.items():
        lines += [
            f"{method}. {tables.sites_caption(sites)}",
            *table(tables.sites_table(sites).rows).split("\n"),
        ]
        if matrix := tables.matrix_table(sites):
            lines += ["", tables.MATRIX_CAPTION, *table(matrix.rows).split("\n")]
        lines += ["", *map(str, tables.findings(sites)), *tables.advice(sites), ""]
    return lines
