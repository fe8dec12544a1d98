"""Sorts slices into stacks: one grid, one slice per position, in order along the normal."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from fedct.dicom.elements import Needless, Unusable
from fedct.dicom.header import Grid, Header, Shared

SAME_POSITION_MM = 0.02
_THICKNESS_SLACK = 1.1  # positions are rounded, and a tilted gantry steps further than it slices
_SPACING_SLACK = 1.5  # halfway to a missing slice
_LOSSY_SLACK_HU = 60.0  # over 16 means; 8-bit JPEG moves them by less than half of this
_ASSUMED_THICKNESS_MM = 5.0

Skipped = list[tuple[Path, str]]
Skip = Callable[[str, Unusable], None]
"""Leaves a file out."""
Digest = Callable[[Header], tuple[str, list[int]]]
"""A hash of a slice's pixels, and the mean HU of its parts. Raises Unusable."""

# What may tell apart the passes of a series that covers its positions more than once.
_PASS_KEYS: tuple[Callable[[Header], Hashable], ...] = (
    lambda header: header.path.parent,
    lambda header: header.shared.protocol.thickness_mm,
    lambda header: header.acquisition,
    lambda header: (header.path.parent, header.acquisition),
)


def build_stacks(headers: Iterable[Header], digest: Digest, skip: Skip) -> Iterator[list[Header]]:
    """Each header ends in one stack or is skipped."""
    for series in _grouped_by_shared(headers, _series_key):
        grids = _by_grid(series)
        has_stack = any(len(stack) > 1 for stack in grids)
        for stack in grids:
            if has_stack and len(stack) == 1:
                skip(stack[0].file, Needless("a stray image, on another grid than the rest of its series"))
            elif len(places := _by_position(stack)) == len(stack):
                yield [place[0] for place in places]
            else:
                yield from _split_passes(_without_copies(places, digest, skip), skip)


def positions_mm(stack: Sequence[Header]) -> list[float]:
    x, y, z = stack[0].shared.grid.normal
    return [x * h.corner_mm[0] + y * h.corner_mm[1] + z * h.corner_mm[2] for h in stack]


def adjoining(stack: Sequence[Header]) -> tuple[bool, ...]:
    """Whether each slice touches the one before, lies over it, and has none missing in between."""
    steps_mm = [after - before for before, after in pairwise(positions_mm(stack))]
    thicknesses_mm = [header.shared.protocol.thickness_mm or _ASSUMED_THICKNESS_MM for header in stack]
    reaches_mm = [(before + after) / 2 for before, after in pairwise(thicknesses_mm)]
    # A head scan changes thickness and spacing halfway, so each thickness has its own usual step.
    alike = defaultdict(list)
    for reach_mm, step_mm in zip(reaches_mm, steps_mm, strict=True):
        alike[round(reach_mm, 2)].append(step_mm)
    usual_mm = {reach_mm: median_low(steps) for reach_mm, steps in alike.items()}
    return False, *(
        step_mm <= min(_THICKNESS_SLACK * reach_mm, _SPACING_SLACK * usual_mm[round(reach_mm, 2)])
        and math.dist(before.corner_mm, after.corner_mm) <= 1.5 * step_mm  # allows any gantry tilt
        for (before, after), step_mm, reach_mm in zip(pairwise(stack), steps_mm, reaches_mm, strict=True)
    )


def _grouped(headers: Iterable[Header], key: Callable[[Header], Hashable]) -> list[list[Header]]:
    groups = defaultdict(list)
    for header in headers:
        groups[key(header)].append(header)
    return list(groups.values())


def _grouped_by_shared(headers: Iterable[Header], key: Callable[[Shared], Hashable]) -> list[list[Header]]:
    """Most slices hold the very same object, so few keys need making."""
    groups: dict[Hashable, list[Header]] = defaultdict(list)
    for alike in _grouped(headers, lambda header: id(header.shared)):
        groups[key(alike[0].shared)] += alike
    return list(groups.values())


def _series_key(shared: Shared) -> Hashable:
    return (
        shared.series_uid,
        shared.identity,
        shared.frame_of_reference,
        shared.protocol.kernel,
        shared.restored,
    )


def _by_grid(series: list[Header]) -> list[list[Header]]:
    stacks: list[tuple[Grid, list[Header]]] = []
    for alike in _grouped_by_shared(series, lambda shared: shared.grid):
        grid = alike[0].shared.grid
        # Only the latest grids are tried: a radial reformat has a new one in every file.
        stack = next((stack for known, stack in stacks[-64:] if known.matches(grid)), None)
        if stack is None:
            stacks.append((grid, alike))
        else:
            stack.extend(alike)
    return [stack for _, stack in stacks]


def _by_position(stack: list[Header]) -> list[list[Header]]:
    places: list[list[Header]] = []
    last_mm = -math.inf
    for position_mm, header in sorted(zip(positions_mm(stack), stack, strict=True), key=lambda pair: pair[0]):
        if position_mm - last_mm > SAME_POSITION_MM:
            places.append([])
            last_mm = position_mm
        places[-1].append(header)
    return places


def _without_copies(places: list[list[Header]], digest: Digest, skip: Skip) -> list[Header]:
    kept = []
    for place in places:
        for rivals in _grouped(place, lambda header: header.acquisition):
            kept += _distinct(rivals, digest, skip) if len(rivals) > 1 else rivals
    return kept


def _distinct(rivals: list[Header], digest: Digest, skip: Skip) -> list[Header]:
    """Pixels decide what is a copy: exports give copies new UIDs, and simulators keep the old ones."""
    distinct: dict[str, Header] = {}
    originals_hu: list[list[int]] = []
    for header in sorted(rivals, key=lambda header: header.shared.storage.lossy):
        try:
            exact, means_hu = digest(header)
            if header.shared.storage.lossy and any(
                math.dist(means_hu, one) < _LOSSY_SLACK_HU for one in originals_hu
            ):
                raise Needless("a lossy copy of another file's slice")
            if distinct.setdefault(exact, header) is not header:
                raise Needless("a duplicate of another file's slice")
            originals_hu += [] if header.shared.storage.lossy else [means_hu]
        except Unusable as reason:
            skip(header.file, reason)
    return list(distinct.values())


def _split_passes(stack: list[Header], skip: Skip) -> list[list[Header]]:
    if not stack:
        return []
    places = _by_position(stack)
    if len(places) == len(stack):
        return [[place[0] for place in places]]
    for key in _PASS_KEYS:
        if all(len(set(map(key, place))) == len(place) for place in places):
            return [part for group in _grouped(stack, key) for part in _split_passes(group, skip)]
    reason = "one of several different images at one position of its series; put each pass in its own folder"
    for header in (header for place in places if len(place) > 1 for header in place):
        skip(header.file, Unusable(reason))
    return _split_passes([place[0] for place in places if len(place) == 1], skip)
