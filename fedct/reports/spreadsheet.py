"""CSV that a spreadsheet opens without running any of it."""

import csv
import io
from collections.abc import Iterable, Sequence

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_file(rows: Iterable[Sequence[str | float | None]]) -> bytes:
    """Numbers stay numbers. Text that could pass for a formula gets an apostrophe, which marks it as text."""
    csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
            for cell in row
        ]
        for row in rows
    )
    return file.getvalue().encode("utf-8-sig", errors="replace")  # without the mark, Excel guesses wrongly
