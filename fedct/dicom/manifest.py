"""What a site says about its own files, where their headers do not tell or tell wrongly."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from fedct.dicom.header import VOLUME, Identity, Shared
from fedct.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")
MANIFEST_NAME = "fedct-manifest.yaml"


@dataclass(frozen=True)
class _Pair:
    degraded: str
    reference: str


@dataclass(frozen=True)
class _Written:
    exclude: tuple[str, ...] = ()
    patients: dict[str | int, tuple[str, ...] | str] = field(default_factory=dict)
    pairs: tuple[_Pair, ...] = ()
    cone_beam: tuple[str, ...] = ()
    not_cone_beam: tuple[str, ...] = ()
    offset_hu: dict[str, float] = field(default_factory=dict)
    held_out: tuple[str, ...] = ()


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

    def amend(self, file: str, shared: Shared) -> Shared:
        if (patient := said_of(file, self.patients)) is not None:
            shared = replace(shared, identity=Identity(patient.casefold(), "", "", ""))
        if (cone_beam := said_of(file, self.cone_beam)) is not None:
            shared = replace(shared, protocol=replace(shared.protocol, cone_beam=cone_beam))
        if offset_hu := said_of(file, self.offset_hu):
            if shared.storage.syntax != VOLUME:
                raise InputError(
                    f"{self.path}: offset_hu covers {file}, but is only for NIfTI and MetaImage."
                )
            shared = replace(
                shared, coding=replace(shared.coding, intercept=shared.coding.intercept + offset_hu)
            )
        return shared


def said_of(file: str, table: dict[str, T]) -> T | None:
    if not table:
        return None
    name = _absolute(file)
    while name and name not in table:
        name = name.rpartition(os.sep)[0]
    return table.get(name)


def find_manifest(images: Path) -> Manifest:
    """The nearest one, in the folder of the images or above it: an export may be read-only."""
    start = Path(_absolute(images))
    path = next(
        (one for folder in (start, *start.parents) if (one := folder / MANIFEST_NAME).is_file()), None
    )
    if path is None:
        return Manifest()
    from fedct.config import parse_settings, read_settings

    log.info("Following %s.", path)
    written = parse_settings(_Written, read_settings(path), str(path))

    def matches(pattern: str) -> list[str]:
        # A name that exists is itself, even if it has brackets.
        literal = path.parent / pattern.replace("\\", "/")
        wild = not literal.exists() and not Path(pattern).is_absolute()
        found = sorted(path.parent.glob(pattern)) if wild else [literal] * literal.exists()
        if not pattern.strip() or not found:
            raise InputError(
                f"{path} names {pattern!r}, but there is no such file or folder. Correct or remove it."
            )
        return [_absolute(one) for one in found]

    def table(entries: Iterable[tuple[str, T]]) -> dict[str, T]:
        said: dict[str, T] = {}
        for pattern, value in entries:
            for name in matches(pattern):
                if said.setdefault(name, value) != value:
                    raise InputError(f"{path} says two different things of {name}. Remove one.")
        return said

    def single(pattern: str) -> str:
        if len(found := matches(pattern)) > 1:
            raise InputError(
                f"{path}: {pattern!r} matches {len(found)} paths, but a pair needs one on each side."
            )
        return found[0]

    if not all(abs(offset_hu) <= 1e5 for offset_hu in written.offset_hu.values()):
        raise InputError(f"{path}: each offset_hu must be between -100000 and 100000.")
    return Manifest(
        path,
        table((pattern, True) for pattern in written.exclude),
        table(
            (pattern, str(name))
            for name, patterns in written.patients.items()
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        ),
        table(
            [*((one, True) for one in written.cone_beam), *((one, False) for one in written.not_cone_beam)]
        ),
        table(written.offset_hu.items()),
        table((pattern, True) for pattern in written.held_out),
        tuple((single(pair.degraded), single(pair.reference)) for pair in written.pairs),
    )


def _absolute(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (links stay as the user sees them)
