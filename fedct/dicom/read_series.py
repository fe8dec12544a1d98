"""Finds the CT series in a file or a folder tree, and reads their slices in HU."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import median, median_low

import numpy as np

from fedct.core.protocol import Protocol
from fedct.core.volume import Hu, Volume
from fedct.dicom.elements import Unusable
from fedct.dicom.header import Header, read_header
from fedct.dicom.patients import patient_keys
from fedct.dicom.read_pixels import read_stored
from fedct.dicom.stacks import Skipped, adjoining, build_stacks, positions_mm
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Series:
    """Headers only. Pixels are read on demand, so memory does not grow with the series."""

    uid: str  # unique among those found: further stacks of one DICOM series get a suffix
    patient: str  # opaque and stable; equal for all series of one patient
    protocol: Protocol
    shape: tuple[int, int]
    spacing_mm: tuple[float, float]  # between rows, between columns
    positions_mm: tuple[float, ...]  # along the slice normal, ascending
    adjoins: tuple[bool, ...]  # as in Volume
    frame_of_reference: str
    paths: tuple[Path, ...]
    denoised: bool  # a restoration that fedct wrote
    headers: tuple[Header, ...] = field(repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, index: int) -> Hu:
        """One slice, (rows, columns), NaN where padded."""
        header = self.headers[index]
        with refusing(header.path):
            return header.shared.coding.to_hu(read_stored(header))

    def volume(self, indices: Sequence[int] | None = None) -> Volume:
        """All slices, or those given; two of them adjoin only if they do in the whole series."""
        every = range(len(self))
        chosen = every if indices is None else [every[index] for index in indices]
        hu = np.empty((len(chosen), *self.shape), np.float32)
        for row, index in enumerate(chosen):
            hu[row] = self.read(index)
        adjoins = tuple(now == before + 1 and self.adjoins[now] for before, now in pairwise((-2, *chosen)))
        return Volume(hu, self.spacing_mm, adjoins)


@dataclass(frozen=True)
class Found:
    series: list[Series]  # ordered by path
    skipped: Skipped  # each file or folder left out, with the reason


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    """Turn the reason why a file is unusable into an error that names it."""
    try:
        yield
    except Unusable as reason:
        raise InputError(f"Cannot use {path}: {reason}.") from None


def find_series(path: Path, progress: Progress = silent) -> Found:
    """Index a file or a folder tree. What is skipped, and any gap, is also logged."""
    if not path.is_dir():
        return Found(_assemble([_read_named_file(path)], []), [])
    skipped: Skipped = []
    files = _list_files(path, skipped)
    headers = _read_headers(tracked(files, "Reading headers", len(files), progress), skipped)
    series = _assemble(headers, skipped)
    skipped.sort()
    if not series:
        found = "".join(f"\n  {line}" for line in _summary(skipped)) or " It is empty."
        raise InputError(f"{path} holds no usable CT slice. Name a folder of DICOM CT images.{found}")
    for line in _summary(skipped):
        log.warning("Skipped %s", line)
    for one in series:
        _report_gaps(one)
    return Found(series, skipped)


def slice_in_series(file: Path) -> tuple[Series, int]:
    """A file's series, as far as it lies in the file's own folder, and the file's index in it."""
    if file.is_dir():
        raise InputError(f"{file} is a folder, but one slice is needed. Name a DICOM file.")
    own = _read_named_file(file)
    beside = _read_headers((path for path in _list_files(file.parent, [], nested=False) if path != file), [])
    # The named file goes first, so that it is the one kept among duplicates.
    headers = [own, *(header for header in beside if header.shared.series_uid == own.shared.series_uid)]
    for series in _assemble(headers, []):
        if file in series.paths:
            return series, series.paths.index(file)
    return _assemble([own], [])[0], 0


def _read_named_file(path: Path) -> Header:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a DICOM CT file or a folder of them.")
    with refusing(path):
        if not path.is_file():
            raise Unusable("not a regular file")
        return read_header(path)


def _list_files(root: Path, skipped: Skipped, nested: bool = True) -> list[Path]:
    """Follows links, but enters no folder twice."""
    files, folders, entered = [], [root], set()
    while folders:
        folder = folders.pop()
        try:
            if (real := folder.resolve()) in entered:
                skipped.append((folder, "a second way into a folder that is read already"))
                continue
            entered.add(real)
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            skipped.append((folder, f"cannot be read ({error.strerror})"))
            continue
        for entry in entries:
            path = folder / entry.name
            # Asking the entry costs no system call, but raises on a loop of links.
            kind = path if entry.is_symlink() else entry
            if entry.name.startswith("."):
                skipped.append(
                    (path, "an unfinished output of fedct" if path.suffix == ".partial" else "hidden")
                )
            elif kind.is_file():
                files.append(path)
            elif not kind.is_dir():
                skipped.append((path, "not a regular file"))
            elif nested:
                folders.append(path)
    return sorted(files, key=str)


def _read_headers(files: Iterable[Path], skipped: Skipped) -> list[Header]:
    headers = []
    for path in files:
        try:
            headers.append(read_header(path))
        except Unusable as reason:
            skipped.append((path, str(reason)))
    return headers


def _assemble(headers: list[Header], skipped: Skipped) -> list[Series]:
    stacks = sorted(build_stacks(headers, skipped), key=lambda stack: str(stack[0].path))
    patients = patient_keys(stack[0].shared.identity for stack in stacks)
    seen: Counter[str] = Counter()
    series = []
    for stack in stacks:
        shared = stack[0].shared
        seen[shared.series_uid] += 1
        part = seen[shared.series_uid]
        series.append(
            Series(
                uid=shared.series_uid if part == 1 else f"{shared.series_uid}-{part}",
                patient=patients[shared.identity],
                protocol=_protocol(stack),
                shape=shared.grid.shape,
                spacing_mm=shared.grid.spacing_mm,
                positions_mm=tuple(positions_mm(stack)),
                adjoins=adjoining(stack),
                frame_of_reference=shared.frame_of_reference,
                paths=tuple(header.path for header in stack),
                denoised=shared.restored,
                headers=tuple(stack),
            )
        )
    return series


def _protocol(stack: list[Header]) -> Protocol:
    exposures_mas = [header.exposure_mas for header in stack if header.exposure_mas]
    thicknesses_mm = [mm for header in stack if (mm := header.shared.protocol.thickness_mm)]
    return replace(
        stack[0].shared.protocol,
        # Rounded, so that an exporter's 3.26999999 is the same protocol as 3.27.
        thickness_mm=round(median_low(thicknesses_mm), 4) if thicknesses_mm else None,
        exposure_mas=median(exposures_mas) if exposures_mas else None,
    )


def _summary(skipped: Skipped) -> list[str]:
    """One line per reason."""
    paths_by_reason = defaultdict(list)
    for path, reason in skipped:
        paths_by_reason[reason].append(str(path))
    return [
        f"{', '.join(paths[:3])}{f' and {len(paths) - 3} more' if paths[3:] else ''}: {reason}."
        for reason, paths in paths_by_reason.items()
    ]


def _report_gaps(series: Series) -> None:
    if gaps := series.adjoins[1:].count(False):
        first = series.adjoins.index(False, 1)
        log.warning(
            "%s: %d gap%s among %d slices, the first from %.1f to %.1f mm. "
            "Slices across a gap do not count as neighbours.",
            series.paths[first].parent,
            gaps,
            "s" * (gaps > 1),
            len(series),
            *series.positions_mm[first - 1 : first + 1],
        )
