"""Finds the CT series in a file or a folder tree."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from fedct.dicom.elements import Needless, Unusable
from fedct.dicom.files import is_directory_file, list_files, listed_files
from fedct.dicom.header import VOLUME, Header, Shared
from fedct.dicom.index import Index
from fedct.dicom.manifest import MANIFEST_NAME, MISNAMED, Manifest, find_manifest, manifest_in, said_of
from fedct.dicom.patients import leading_clues, patient_keys
from fedct.dicom.read_pixels import needs_decoding
from fedct.dicom.series import Series, UnusableImage, refusing
from fedct.dicom.stacks import Skipped, build_stacks
from fedct.dicom.volume_file import describe_volume, is_volume
from fedct.dicom.volume_names import volume_identities
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    series: list[Series] = field(default_factory=list)  # ordered by path
    skipped: Skipped = field(default_factory=list)  # each file or folder left out, with the reason
    skipped_series: dict[Path, str] = field(default_factory=dict)  # of those that are images or reports
    manifest: Manifest = field(default_factory=Manifest)
    held_out: set[str] = field(default_factory=set)  # the patients whom the manifest holds out
    needless: set[tuple[Path, str]] = field(default_factory=set)  # of `skipped`, those that cost no slice

    def skip(self, file: str, reason: Unusable) -> None:
        self.skipped.append(entry := (Path(file), str(reason)))
        if reason.series is not None:
            self.skipped_series[Path(file)] = reason.series
        if isinstance(reason, Needless):
            self.needless.add(entry)


Decode = Literal["nothing", "volumes", "all"]


def find_series(
    path: Path, progress: Progress = silent, *, index: Index | None = None, decode: Decode = "nothing"
) -> Found:
    """As `survey`, but finding nothing is an error, and what is skipped and any gap are logged."""
    found = survey(path, progress, index=index, decode=decode)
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
    path: Path, progress: Progress = silent, *, index: Index | None = None, decode: Decode = "nothing"
) -> Found:
    """Index a file, a DICOMDIR or a folder tree. What it is told to `decode` is checked for damage inside."""
    found = Found(manifest=find_manifest(path))
    files = _files(path, found.skipped)
    for file in (file for file in files if file.endswith(MISNAMED)):
        manifest_in(Path(file).parent)
    for file in (file for file in files if file.endswith(MANIFEST_NAME)):
        if not (found.manifest.path and found.manifest.path.samefile(file)):
            raise InputError(
                f"{file} lies below {path.absolute()}, where it would not be followed. Name its folder, or move "
                f"what it says into {path.absolute() / MANIFEST_NAME}."
            )
    _gather(files, found, index or Index(path), progress, decode)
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
            [str(file), *beside],
            whole := Found(manifest=found.manifest),
            Index(file.parent),
            silent,
            "nothing",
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


def _gather(files: list[str], found: Found, index: Index, progress: Progress, decode: Decode) -> None:
    headers: list[Header] = []
    for file in tracked(files, "Reading headers", len(files), progress):
        try:
            if said_of(file, found.manifest.excluded):
                raise Unusable("excluded by the manifest")
            headers += index.headers(file)
        except Unusable as reason:
            if not file.endswith(MANIFEST_NAME):
                found.skip(file, reason)
    headers = _amended(headers, found)
    headers = _decodable(headers, index, found, progress, decode)
    stacks = sorted(build_stacks(headers, index.digest, found.skip), key=lambda stack: stack[0].file)
    patients = _patients(stacks)
    seen: Counter[str] = Counter()
    for stack, patient in zip(stacks, patients, strict=True):
        uid = stack[0].shared.series_uid
        seen[uid] += 1
        found.series.append(Series(f"{uid}-{seen[uid]}" if seen[uid] > 1 else uid, patient, tuple(stack)))
    if found.manifest.held_out:  # by every copy of a series, not only the one that was kept
        chosen = {
            header.shared.series_uid for header in headers if said_of(header.file, found.manifest.held_out)
        }
        found.held_out.update(
            one.patient for one in found.series if one.headers[0].shared.series_uid in chosen
        )
    found.skipped[:] = sorted(set(found.skipped))


def _patients(stacks: list[list[Header]]) -> list[str]:
    """A volume that lies exactly where a DICOM series does is taken for its conversion, unless a manifest names it."""

    def place(stack: list[Header]) -> str:
        return str(
            (stack[0].shared.grid.shape, [round(mm) for one in (stack[0], stack[-1]) for mm in one.corner_mm])
        )

    keys = patient_keys(stack[0].shared.identity for stack in stacks)
    kinds = [(stack, stack[0].shared.storage.syntax == VOLUME) for stack in stacks]
    unnamed = {place(stack) for stack, volume in kinds if volume and stack[0].shared.identity.name}
    converted = unnamed & {place(stack) for stack, volume in kinds if not volume} if unnamed else set()
    clues = {
        number: [
            keys[stack[0].shared.identity],
            *([f"~{place(stack)}"] if converted and place(stack) in converted else []),
        ]
        for number, stack in enumerate(stacks)
    }
    return list(leading_clues(clues).values())


def _amended(headers: list[Header], found: Found) -> list[Header]:
    """With what the paths of volumes and the manifest add."""
    cases = volume_identities({header.file for header in headers if header.shared.storage.syntax == VOLUME})
    if not cases and not found.manifest.path:
        return headers
    voxel_files = {describe_volume(file).data for file in cases if file.lower().endswith(".mhd")}
    found.skipped[:] = [entry for entry in found.skipped if entry[0] not in voxel_files]
    # Whose a series is holds for its copies elsewhere too.
    named = {one.shared.series_uid: one.file for one in headers if said_of(one.file, found.manifest.patients)}
    amended: dict[tuple[str, int], Shared] = {}
    for header in headers:
        if (key := (header.file, id(header.shared))) not in amended:
            shared = header.shared
            if header.file in cases:
                shared = replace(shared, identity=cases[header.file])
            amended[key] = found.manifest.amend(header.file, shared, named.get(shared.series_uid))
    return [header._replace(shared=amended[header.file, id(header.shared)]) for header in headers]


def _decodable(
    headers: list[Header], index: Index, found: Found, progress: Progress, decode: Decode
) -> list[Header]:
    def is_checked(header: Header) -> bool:
        if header.shared.storage.syntax == VOLUME:
            return not header.frame  # it is checked whole, so its first slice speaks for it
        return decode == "all" and needs_decoding(header)

    if decode == "nothing":
        return headers
    compressed = list(filter(is_checked, headers))
    damaged = set()
    for header in tracked(compressed, "Decoding pixels", len(compressed), progress):
        try:
            if header.file not in damaged:
                index.digest(header)
        except Unusable as reason:
            damaged.add(header.file)
            reason.series = header.shared.series_uid
            found.skip(header.file, reason)
    return [header for header in headers if header.file not in damaged]
