"""Regions of interest: where they lie, the file that lists them, and their scores."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedct.errors import InputError
from fedct.metrics.roi import Circle, RoiValues, cnr
from fedct.workflows.match_slices import Slice
from fedct.workflows.scans import Pair, Scan
from fedct.workflows.scorer import Measure, Row, Scorer

BACKGROUND = "background"
"""The ROI of this name gives every other on its slice a CNR."""

_NEEDED, _OPTIONAL = ("name", "column", "row", "radius_px"), ("file", "slice")
_SIDES = ("", "reference_")


@dataclass(frozen=True)
class Roi:
    name: str
    circle: Circle
    file: Path | None = None  # an image or its reference; by default every one
    slice_number: int | None = None  # from 1, in a file that holds several; by default every one

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]{1,40}", self.name):
            raise InputError(f"{self.name!r} cannot name an ROI. Use up to 40 letters, digits, - and _.")


def read_rois(path: Path) -> list[Roi]:
    """From CSV. A file in it is relative to the table's own folder."""
    expected = f"Give CSV in UTF-8, headed {','.join(_NEEDED)} and, if wanted, {','.join(_OPTIONAL)}."
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            table = [[cell.strip() for cell in row] for row in csv.reader(file, skipinitialspace=True)]
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read ROIs from {path} ({error}). {expected}") from None
    heading = table[0] if table else []
    if not set(_NEEDED) <= set(heading) <= {*_NEEDED, *_OPTIONAL} or len(set(heading)) < len(heading):
        raise InputError(f"{path} is headed {','.join(heading)[:80]!r}. {expected}")
    rois = []
    for line, cells in enumerate(table[1:], 2):
        if not any(cells):
            continue
        try:
            row = defaultdict(str, zip(heading, cells, strict=True))
            circle = Circle(*(float(row[key]) for key in _NEEDED[1:]))
            number = int(row["slice"]) if row["slice"] else None
        except ValueError:
            raise InputError(
                f"Line {line} of {path} reads {','.join(cells)!r}. "
                f"Give {len(heading)} cells, with numbers for the circle and a whole one for the slice."
            ) from None
        rois.append(Roi(row["name"], circle, path.parent / row["file"] if row["file"] else None, number))
    if not rois:
        raise InputError(f"{path} lists no ROI. Give one on each line below the heading.")
    return rois


class RoiScorer(Scorer):
    def __init__(self, rois: Sequence[Roi], scans: list[Scan]) -> None:
        self._circles = _placed(rois, [pair for scan in scans for pair in scan.pairs])
        with_cnr = {name for names in self._circles.values() if BACKGROUND in names for name in names}
        self.measures = []
        for name in dict.fromkeys(roi.name for roi in rois):
            kinds = {"mean": "mean (HU)", "sd": "SD (HU)"}
            circles = {roi.circle for roi in rois if roi.name == name}
            where = circles.pop() if len(circles) == 1 else f"{len(circles)} places"
            convention = f"ROI {name} at {where}, not clipped; mean over its slices, then over patients."
            if name in with_cnr - {BACKGROUND}:
                kinds["cnr"] = "CNR"
                convention += "\nCNR = |mean - mean of the background| / SD of the background."
            self.measures += [
                Measure(f"{name}.{side}{kind}", f"{who} {label}", 2 + (kind == "cnr"), None, convention)
                for kind, label in kinds.items()
                for side, who in zip(_SIDES, ("Image", "Reference"), strict=True)
            ]

    def rows(self, scan: Scan, pairs: Iterable[Pair]) -> Iterator[Row]:
        for pair in filter(self._circles.__contains__, pairs):
            row: dict[str, float | None] = {}
            for side, one in zip(_SIDES, pair, strict=True):
                values = _measured(self._circles[pair], one)
                for name, own in values.items():
                    row |= {f"{name}.{side}mean": own.mean_hu, f"{name}.{side}sd": own.sd_hu}
                    if BACKGROUND in values and name != BACKGROUND:
                        row[f"{name}.{side}cnr"] = cnr(own, values[BACKGROUND])
            yield row


def _measured(circles: dict[str, Circle], one: Slice) -> dict[str, RoiValues]:
    hu = one.read()
    try:
        return {name: circle.measure(hu) for name, circle in circles.items()}
    except InputError as error:
        raise InputError(f"In {one.path}: {error}") from None


def _placed(rois: Sequence[Roi], pairs: list[Pair]) -> dict[Pair, dict[str, Circle]]:
    """The circles on each slice that has any, by name."""
    by_file: dict[str | None, list[tuple[Pair, Slice]]] = defaultdict(list)
    for pair in pairs:
        by_file[None].append((pair, pair[1]))
        for one in pair:
            by_file[os.path.realpath(one.path)].append((pair, one))
    placed: dict[Pair, dict[str, Circle]] = defaultdict(dict)
    for roi in rois:
        found = dict.fromkeys(
            pair
            for pair, one in by_file[os.path.realpath(roi.file) if roi.file else None]
            if roi.slice_number in (None, 1 + (one.frame or 0))
        )
        if not found or (roi.slice_number is not None and not roi.file):
            where = f"slice {roi.slice_number} of " * (roi.slice_number is not None)
            raise InputError(
                f"The ROI {roi.name} lies on {where}{roi.file or 'no file'}, which is not among the scored slices. "
                "Name an image or its reference, and a slice, from 1, only in a file that holds several."
            )
        for pair in found:
            if roi.name in placed[pair]:
                raise InputError(f"Two ROIs on {pair[1].path} are named {roi.name}. Rename one.")
            placed[pair][roi.name] = roi.circle
    return dict(placed)
