"""Finds the CT series in a file or a folder tree."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedct.dicom.elements import Unusable
from fedct.dicom.files import is_directory_file, list_files, listed_files
from fedct.dicom.header import VOLUME, Header, Identity, Shared
from fedct.dicom.index import Index
from fedct.dicom.manifest import MANIFEST_NAME, Manifest, find_manifest, said_of
from fedct.dicom.patients import patient_keys
from fedct.dicom.read_pixels import needs_decoding
from fedct.dicom.series import Series, UnusableImage, refusing
from fedct.dicom.stacks import Skipped, build_stacks
from fedct.dicom.volume_file import describe_volume, is_volume
from fedct.dicom.volume_names import case_names
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    series: list[Series] = field(default_factory=list)  # ordered by path
    skipped: Skipped = field(default_factory=list)  # each file or folder left out, with the reason
    skipped_series: dict[Path, str] = field(default_factory=dict)  # of those that are images or reports
    manifest: Manifest = field(default_factory=Manifest)


def find_series(path: Path, progress: Progress = silent, *, index: Index | None = None) -> Found:
    """As `survey`, but finding nothing is an error, and what is skipped and any gap are logged."""
    found = survey(path, progress, index=index)
    if not found.series:
        if [skipped for skipped, _ in found.skipped] == [path]:
            raise UnusableImage(*found.skipped[0])
        reasons = "".join(f"\n  {line}" for line in summary(found.skipped)) or " It is empty."
        raise InputError(f"{path} holds no usable CT slice. Name a folder of CT images.{reasons}")
    for line in summary(found.skipped):
        log.warning("Skipped %s", line)
    for one in found.series:
        if gaps := describe_gaps(one):
            log.warning("%s: %s. Slices across a gap do not count as neighbours.", one.place, gaps)
    return found


def survey(
    path: Path, progress: Progress = silent, *, index: Index | None = None, decode: bool = False
) -> Found:
    """Index a file, a DICOMDIR or a folder tree. With `decode`, also find damage inside compressed pixels."""
    found = Found(manifest=find_manifest(path))
    _gather(_files(path, found.skipped), found, index or Index(path), progress, decode)
    return found


def slice_in_series(file: Path) -> tuple[Series, int]:
    """A file's series, as far as it lies in the file's own folder, and the index of its slice or middle frame."""
    if file.is_dir():
        raise InputError(f"{file} is a folder, but one slice is needed. Name a file.")
    found = find_series(file)
    own = found.series[0]
    if own.headers[0].frame is None:
        # The named file goes first, so that it is the one kept among duplicates.
        beside = (
            one
            for one in list_files(file.parent, [], nested=False)
            if Path(one) != file and not is_volume(one)
        )
        _gather(
            [str(file), *beside], whole := Found(manifest=found.manifest), Index(file.parent), silent, False
        )
        own = next((series for series in whole.series if file in series.paths), own)
        return own, own.paths.index(file)
    return own, len(own) // 2


def summary(skipped: Skipped) -> list[str]:
    """One line per reason."""
    paths_by_reason = defaultdict(list)
    for path, reason in skipped:
        paths_by_reason[reason].append(str(path))
    return [
        f"{', '.join(paths[:3])}{f' and {len(paths) - 3} more' if paths[3:] else ''}: {reason}."
        for reason, paths in paths_by_reason.items()
    ]


def describe_gaps(series: Series) -> str:
    if not (gaps := series.adjoins[1:].count(False)):
        return ""
    first = series.adjoins.index(False, 1)
    before_mm, after_mm = series.positions_mm[first - 1 : first + 1]
    counted = f"{gaps} gap{'s' * (gaps > 1)} among {len(series)} slices"
    return f"{counted}, the first from {before_mm:.1f} to {after_mm:.1f} mm"


def _files(path: Path, skipped: Skipped) -> list[str]:
    if path.is_dir():
        return list_files(path, skipped)
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a CT file or a folder of them.")
    with refusing(path):
        if not path.is_file():
            raise Unusable("not a regular file")
        return listed_files(path, skipped) if is_directory_file(path) else [str(path)]


def _gather(files: list[str], found: Found, index: Index, progress: Progress, decode: bool) -> None:
    headers: list[Header] = []
    for file in tracked(files, "Reading headers", len(files), progress):
        try:
            if said_of(file, found.manifest.excluded):
                raise Unusable("excluded by the manifest")
            headers += index.headers(file)
        except Unusable as reason:
            if not file.endswith(MANIFEST_NAME):
                _skip(file, str(reason), reason.series, found)
    headers = _amended(headers, found)
    if decode:
        headers = _decodable(headers, index, found, progress)
    stacks = sorted(build_stacks(headers, index.digest, found.skipped), key=lambda stack: stack[0].file)
    patients = patient_keys(stack[0].shared.identity for stack in stacks)
    seen: Counter[str] = Counter()
    for stack in stacks:
        shared = stack[0].shared
        seen[shared.series_uid] += 1
        uid = shared.series_uid + (f"-{seen[shared.series_uid]}" if seen[shared.series_uid] > 1 else "")
        found.series.append(Series(uid, patients[shared.identity], tuple(stack)))
    found.skipped[:] = sorted(set(found.skipped))


def _skip(file: str, reason: str, series: str | None, found: Found) -> None:
    found.skipped.append((Path(file), reason))
    if series is not None:
        found.skipped_series[Path(file)] = series


def _amended(headers: list[Header], found: Found) -> list[Header]:
    """With what the paths of volumes and the manifest add."""
    cases = case_names({header.file for header in headers if header.shared.storage.syntax == VOLUME})
    if not cases and not found.manifest.path:
        return headers
    voxel_files = {describe_volume(file).data for file in cases if file.lower().endswith(".mhd")}
    found.skipped[:] = [entry for entry in found.skipped if entry[0] not in voxel_files]
    amended: dict[tuple[str, int], Shared] = {}
    for header in headers:
        if (key := (header.file, id(header.shared))) not in amended:
            shared = header.shared
            if header.file in cases:
                shared = replace(shared, identity=Identity(cases[header.file], "", "", ""))
            amended[key] = found.manifest.amend(header.file, shared)
    return [header._replace(shared=amended[header.file, id(header.shared)]) for header in headers]


def _decodable(headers: list[Header], index: Index, found: Found, progress: Progress) -> list[Header]:
    # A volume is read whole, so its first slice speaks for it.
    compressed = [
        header
        for header in headers
        if needs_decoding(header) and not (header.frame and header.shared.storage.syntax == VOLUME)
    ]
    damaged = set()
    for header in tracked(compressed, "Decoding pixels", len(compressed), progress):
        try:
            if header.file not in damaged:
                index.digest(header)
        except Unusable as reason:
            damaged.add(header.file)
            _skip(header.file, str(reason), header.shared.series_uid, found)
    return [header for header in headers if header.file not in damaged]
