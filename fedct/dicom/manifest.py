"""What a site says about its own files, where their headers do not tell or tell wrongly."""

import logging
import os
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from fedct.dicom.header import VOLUME, Identity, Shared
from fedct.errors import InputError
from fedct.presence import is_present

log = logging.getLogger(__name__)

MANIFEST_NAME = "fedct-manifest.yaml"
MISNAMED = tuple(
    f"fedct{joint}manifest{suffix}"
    for joint in "-_"
    for suffix in (".yaml", ".yml", ".yaml.txt", ".yml.txt")
    if f"fedct{joint}manifest{suffix}" != MANIFEST_NAME
)
NAMED = "manifest "
"""Goes before a name that a manifest gives, to keep it apart from Patient IDs."""
_Paths = tuple[str | int, ...] | str | int | None  # YAML takes a folder such as 2019 for a number


@dataclass(frozen=True)
class _Pair:
    degraded: str | int
    reference: str | int


@dataclass(frozen=True)
class _Written:
    exclude: _Paths = None
    patients: dict[str | int, _Paths] | None = None
    pairs: tuple[_Pair, ...] | None = None
    cone_beam: _Paths = None
    not_cone_beam: _Paths = None
    offset_hu: dict[str | int, float] | None = None
    held_out: _Paths = None


@dataclass(frozen=True)
class Manifest:
    """Each table is by absolute path. What is said of a folder holds for all in it, and the nearest entry wins."""

    path: Path | None = None
    excluded: dict[str, bool] = field(default_factory=dict)
    patients: dict[str, str] = field(default_factory=dict)
    cone_beam: dict[str, bool] = field(default_factory=dict)
    offset_hu: dict[str, float] = field(default_factory=dict)
    held_out: dict[str, bool] = field(default_factory=dict)
    pairs: tuple[tuple[str, str], ...] = ()  # degraded, reference

    def amend(self, file: str, shared: Shared, named_copy: str | None) -> Shared:
        """`named_copy` is any file of the same series whose patient the manifest names."""
        if patient := said_of(file, self.patients) or (named_copy and said_of(named_copy, self.patients)):
            shared = replace(shared, identity=Identity(NAMED + patient.casefold(), "", "", ""))
        if (cone_beam := said_of(file, self.cone_beam)) is not None:
            shared = replace(shared, protocol=replace(shared.protocol, cone_beam=cone_beam))
        if (offset_hu := said_of(file, self.offset_hu)) and not shared.from_fedct:
            if shared.storage.syntax != VOLUME:
                raise InputError(
                    f"{self.path}: offset_hu covers {file}, but is only for NIfTI and MetaImage."
                )
            shared = replace(
                shared, coding=replace(shared.coding, intercept=shared.coding.intercept + offset_hu)
            )
        return shared


def said_of[T](file: str, table: dict[str, T]) -> T | None:
    if not table:
        return None
    for name in _spellings(file):
        while name and name not in table:
            name = name.rpartition(os.sep)[0]
        if name:
            return table[name]
    return None


def manifest_in(folder: Path) -> Path | None:
    """One under a near miss of the name is refused: to pass it by would train on the patients that it excludes."""
    if is_present(path := folder / MANIFEST_NAME):
        return path
    if stray := next((one for name in MISNAMED if is_present(one := folder / name)), None):
        raise InputError(f"{stray} would not be followed. Rename it {MANIFEST_NAME}, or remove it.")
    return None


def find_manifest(images: Path) -> Manifest:
    """The nearest one, in the folder of the images or above it: an export may be read-only."""
    folders = (folder for start in map(Path, _spellings(images)) for folder in (start, *start.parents))
    path = next(filter(None, map(manifest_in, folders)), None)
    if path is None:
        return Manifest()
    from fedct.settings import parse_settings, read_settings  # pydantic is slow to import

    log.info("Following %s.", path)
    written = parse_settings(_Written, read_settings(path), str(path))

    def matches(name: str | int) -> list[Path]:
        # A name that exists is itself, even if it has brackets.
        literal = path.parent / (pattern := str(name).replace("\\", "/"))
        found = [literal] * literal.exists()
        if not found and not Path(pattern).is_absolute():
            if any("**" in part and part != "**" for part in pattern.split("/")):
                raise InputError(f"{path}: in {name!r}, ** must stand alone between slashes, as in a/**/b*.")
            # A last ** means the folders, so that an entry for one file in them is the nearer.
            found = sorted(path.parent.glob(f"{pattern}/" if pattern.endswith("**") else pattern))
        if not pattern.strip() or not found:
            raise InputError(
                f"{path} names {name!r}, but there is no such file or folder. Correct or remove it."
            )
        return found

    def table[T](*entries: tuple[_Paths, T]) -> dict[str, T]:
        said: dict[str, T] = {}
        for names, value in entries:
            listed = names if isinstance(names, tuple) else [] if names is None else [names]
            for name in (
                spelling for entry in listed for one in matches(entry) for spelling in _spellings(one)
            ):
                if said.setdefault(name, value) != value:
                    raise InputError(f"{path} says two different things of {name}. Remove one.")
        return said

    def single(name: str | int) -> str:
        if len(found := matches(name)) > 1:
            raise InputError(
                f"{path}: {name!r} matches {len(found)} paths, but a pair needs one on each side."
            )
        return _spellings(found[0])[-1]

    offsets_hu = written.offset_hu or {}
    if not all(abs(offset_hu) <= 1e5 for offset_hu in offsets_hu.values()):
        raise InputError(f"{path}: each offset_hu must be between -100000 and 100000.")
    return Manifest(
        path,
        table((written.exclude, True)),
        table(*((names, str(patient)) for patient, names in (written.patients or {}).items())),
        table((written.cone_beam, True), (written.not_cone_beam, False)),
        table(*offsets_hu.items()),
        table((written.held_out, True)),
        tuple((single(pair.degraded), single(pair.reference)) for pair in written.pairs or ()),
    )


@lru_cache(maxsize=1)  # each table asks in turn
def _resolved(name: str) -> str:
    return os.path.realpath(name)


def _spellings(path: str | Path) -> tuple[str, str]:
    """As the user sees it, and without its links."""
    return (name := os.path.abspath(path)), _resolved(name)  # noqa: PTH100
