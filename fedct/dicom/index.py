"""Reads each file's headers once, and again only when the file has changed."""

import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedct.core.protocol import Protocol
from fedct.dicom.elements import Needless, Stamp, Unusable, stamp
from fedct.dicom.header import Grid, Header, Identity, Shared, Storage
from fedct.dicom.pixel_coding import PixelCoding
from fedct.dicom.read_header import read_dicom_headers
from fedct.dicom.read_pixels import pixel_digest
from fedct.dicom.read_volume import read_volume_headers
from fedct.dicom.volume_file import is_volume
from fedct.dicom.volume_names import is_mask, is_other_modality


def read_headers(file: str) -> list[Header]:
    """One for each slice in a DICOM, NIfTI or MetaImage file. Raises Unusable."""
    try:
        return _volume_headers(file) if is_volume(file) else read_dicom_headers(file)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None


def _volume_headers(file: str) -> list[Header]:
    if is_mask(Path(file)):
        raise Unusable("a mask, by its name")
    try:
        if is_other_modality(Path(file)):
            raise Needless("not a CT, by its name")
        return read_volume_headers(file)
    except Unusable as reason:
        reason.series = file
        raise


@dataclass(slots=True)
class _Entry:
    stamp: Stamp
    headers: list[Header]
    refusal: tuple[str, str | None, bool] | None = None  # the reason, the series, and whether it is needless
    digests: dict[str, tuple[str, list[int]]] = field(
        default_factory=dict
    )  # by frame and intercept, which a manifest can change


class Index:
    """What is known of the files below one folder. Keeping it between runs is the caller's job."""

    def __init__(self, root: Path, stored: bytes = b"") -> None:
        # Files are known by their place below the root, however the root is spelled.
        self._prefix = os.path.join(root, "")  # noqa: PTH118 (keeps the last separator)
        with _collector_paused():
            self._known = self._loaded(json.loads(stored)) if stored else {}
        self._seen: dict[str, _Entry] = {}
        self._learnt = False

    @property
    def changed(self) -> bool:
        return self._learnt or len(self._seen) != len(self._known)

    def headers(self, file: str) -> list[Header]:
        """As `read_headers`."""
        try:
            now = stamp(os.stat(file))  # noqa: PTH116 (a Path for each file would double the time)
        except OSError:
            return read_headers(file)
        if (entry := self._known.get(file)) is None or entry.stamp != now:
            if file.lower().endswith(".mhd"):  # its voxels can change without it
                return read_headers(file)
            try:
                entry = _Entry(now, read_headers(file))
            except Unusable as reason:
                if isinstance(reason.__context__, OSError | MemoryError):  # the next try may work
                    raise
                entry = _Entry(now, [], (str(reason), reason.series, isinstance(reason, Needless)))
            self._learnt = True
        self._seen[file] = entry
        if entry.refusal:
            words, series, needless = entry.refusal
            refusal = Needless(words) if needless else Unusable(words)
            refusal.series = series
            raise refusal
        return entry.headers

    def digest(self, header: Header) -> tuple[str, list[int]]:
        """As `pixel_digest`."""
        digests = self._seen[header.file].digests if header.file in self._seen else {}
        if (key := f"{header.frame} {header.shared.coding.intercept}") not in digests:
            digests[key], self._learnt = pixel_digest(header), True
        return digests[key]

    def dumps(self) -> bytes:
        """Only the files that were asked for, so that nothing stays of those that are gone."""
        shared = {
            id(header.shared): header.shared for entry in self._seen.values() for header in entry.headers
        }
        numbers = {key: number for number, key in enumerate(shared)}
        files = {
            file.removeprefix(self._prefix): (
                entry.stamp,
                [(*header[2:-1], numbers[id(header.shared)]) for header in entry.headers],
                entry.refusal,
                entry.digests,
            )
            for file, entry in self._seen.items()
        }
        return json.dumps(
            {"shared": list(map(asdict, shared.values())), "files": files}, separators=(",", ":")
        ).encode()

    def _loaded(self, stored: dict[str, Any]) -> dict[str, _Entry]:
        shared, entries = list(map(_shared, stored["shared"])), {}
        for name, (then, frames, refusal, digests) in stored["files"].items():
            file, then = self._prefix + name, tuple(then)
            headers = [
                Header(file, then, frame, at, instance, tuple(corner_mm), acquisition, mas, shared[number])
                for frame, at, instance, corner_mm, acquisition, mas, number in frames
            ]
            entries[file] = _Entry(then, headers, refusal, digests)
        return entries


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Looking for cycles among so many new objects would take longer than making them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _shared(values: dict[str, Any]) -> Shared:
    def tuples(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

    parts = {"protocol": Protocol, "grid": Grid, "coding": PixelCoding, "storage": Storage}
    built: dict[str, Any] = {name: cls(**tuples(values[name])) for name, cls in parts.items()}
    built["identity"] = Identity(*values["identity"])
    return Shared(**values | built)
