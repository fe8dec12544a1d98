"""What commands show: results on standard output, progress and logs on standard error."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from fedct.progress import Progress

PATH = click.Path(path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")

_LOG_INTERVAL_S = 10


def show(result: Mapping[str, object], text: str, as_json: bool) -> None:
    click.echo(json.dumps(result, default=str, allow_nan=False) if as_json else text)


def printable(line: str) -> str:
    """Text from a header or a file name must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Align the rows: the first column to the left, the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in cells
    )


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Bars at a terminal; elsewhere an occasional line, which suits a log file."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return
    from rich import console, markup, progress

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    bars = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
    tasks: dict[str, progress.TaskID] = {}

    def draw(task: str, done: int, total: int) -> None:
        if task not in tasks:
            bars.start()  # only now, so that a command can still prompt before its work
            tasks[task] = bars.add_task(markup.escape(task))
        bars.update(tasks[task], completed=done, total=total)
        if done >= total:
            bars.remove_task(tasks.pop(task))

    try:
        yield draw
    finally:
        bars.stop()


def _progress_lines() -> Progress:
    last_s = time.monotonic()

    def write(task: str, done: int, total: int) -> None:
        nonlocal last_s
        if time.monotonic() - last_s >= _LOG_INTERVAL_S:
            last_s = time.monotonic()
            click.echo(f"{task}: {done}/{total}", err=True)

    return write
