"""Finds chosen top-level elements of a DICOM file without building a dataset.

Indexing an export spends its time here, and pydicom's object per element is most of what a header
costs. Walking the encoding (PS3.5 section 7) ourselves also bounds what a damaged length can allocate.
"""

import os
import struct
import warnings
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from pydicom import uid

DAMAGED = "truncated or damaged; export it again"
CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
MAX_HELD_BYTES = 128 * 2**20
"""Of a header, a single slice's file, or a deflated file once it is inflated."""
_HEAD_BYTES = 16 * 2**10  # holds most headers; a longer one costs further reads
_MAX_SEQUENCE_DEPTH = 64
_MAX_FRAGMENTS = 2**20

_STORED_CLASS, _TRANSFER_SYNTAX = 0x00020002, 0x00020010
_SERIES_UID, _PIXEL_DATA = 0x0020000E, 0x7FE00010
_END_OF_ITEM, _END_OF_SEQUENCE = 0xFFFEE00D, 0xFFFEE0DD
_UNDEFINED = 0xFFFFFFFF
_LONG_VRS = frozenset(
    (b"OB", b"OD", b"OF", b"OL", b"OV", b"OW", b"SQ", b"SV", b"UC", b"UN", b"UR", b"UT", b"UV")
)
_UNPACKERS = {
    order: (struct.Struct(f"{order}HH2sH").unpack_from, struct.Struct(f"{order}L").unpack_from)
    for order in "<>"
}


Stamp = tuple[int, int, int]


class Unusable(Exception):
    """Why a file cannot be used, worded to follow its name. It quotes nothing that identifies a patient."""

    series: str | None = None  # set if the file is an image or a report: what it shares with its siblings


class Needless(Unusable):
    """No slice is lost with it: it is another kind of image, or a copy."""


@dataclass(frozen=True)
class Elements:
    values: dict[int, bytes]  # by tag, as stored
    syntax: str
    pixels_at: int | None  # where the pixels start in the file; None if the whole file is deflated
    pixel_bytes: int | None  # their length; None if they come in fragments
    stamp: Stamp


@contextmanager
def decoding() -> Iterator[None]:
    """For a library that reads a user's file: its warnings about quirks are dropped, and its errors become reasons."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Unusable, PermissionError, FileNotFoundError:
        raise
    except MemoryError:
        raise Unusable("too large for the memory that is free") from None
    except Exception:  # the readers have no one class for a malformed file
        raise Unusable(DAMAGED) from None


def stamp(status: os.stat_result) -> Stamp:
    """What tells that a file has changed. The last part tells even where a copy has kept the first two."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def text(value: bytes | None) -> str:
    return value.decode("latin-1").strip(" \0") if value else ""


def require_ct_class(sop_class: str) -> None:
    if sop_class not in CT_CLASSES:
        raise Needless(f"not a CT image but {uid_name(sop_class)}")


def uid_name(value: str) -> str:
    known = uid.UID(value, validation_mode=0)
    return known.name if known.keyword else "an unknown kind"


def read_elements(path: str, tags: Container[int], values: dict[int, bytes]) -> Elements:
    """Read the `tags` that stand before the pixels of a CT image, and check that the pixels are all there.

    `values` is filled on the way, so it tells the caller something of a file that is then refused.
    """
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each file slows an index down)
        status, head = os.fstat(file.fileno()), file.read(_HEAD_BYTES)
        try:
            syntax, start = _read_file_meta(head, values)
            order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
            if deflated := syntax == uid.DeflatedExplicitVRLittleEndian:
                head, start = _inflated(head[start:] + file.read(MAX_HELD_BYTES)), 0
            at, length = _read_to_pixels(file, head, start, order, tags, values)
            if length == _UNDEFINED:
                _require_whole_fragments(file, at)
            elif at + length > (len(head) if deflated else status.st_size):
                raise Unusable(DAMAGED)
        except struct.error, zlib.error:
            raise Unusable(DAMAGED) from None
    return Elements(
        values, syntax, None if deflated else at, None if length == _UNDEFINED else length, stamp(status)
    )


def _read_file_meta(head: bytes, values: dict[int, bytes]) -> tuple[str, int]:
    """The transfer syntax, and where the dataset starts."""
    start = 132 if head[128:132] == b"DICM" else 0
    # Old archives store a dataset without its preamble, or without its meta information too.
    if not start and head[:2] == b"\x08\x00" and head[3:4] == b"\x00":
        return uid.ExplicitVRLittleEndian if _is_explicit(head, 0) else uid.ImplicitVRLittleEndian, 0
    if not start and not (head[:2] == b"\x02\x00" and _is_explicit(head, 0)):
        archive = head.startswith((b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!"))
        raise Unusable(
            "an archive; unpack it" if archive else "not a DICOM file" if head else "an empty file"
        )
    values[_SERIES_UID] = b""
    meta: dict[int, bytes] = {}
    _, start, _, _ = _walk(head, start, "<", True, (_STORED_CLASS, _TRANSFER_SYNTAX), meta, 0x00030000)
    if (stored_class := text(meta.get(_STORED_CLASS))) == uid.MediaStorageDirectoryStorage:
        values.clear()
        raise Unusable("a DICOMDIR, which only lists images")
    if stored_class and stored_class not in CT_CLASSES:
        with suppress(struct.error):
            _walk(head, start, "<", _is_explicit(head, start), (_SERIES_UID,), values, _SERIES_UID + 1)
        require_ct_class(stored_class)
    return text(meta.get(_TRANSFER_SYNTAX)), start


def _inflated(deflated: bytes) -> bytes:
    data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, MAX_HELD_BYTES)
    if len(data) == MAX_HELD_BYTES:
        raise Unusable(f"inflates past the limit of {MAX_HELD_BYTES >> 20} MiB; export it in another syntax")
    return data


def _is_explicit(data: bytes, at: int) -> bool:
    """The first element tells, as exporters do mislabel the syntax."""
    vr = data[at + 4 : at + 6]
    return vr.isalpha() and vr.isupper()


def _read_to_pixels(
    file: BinaryIO, head: bytes, start: int, order: str, tags: Container[int], values: dict[int, bytes]
) -> tuple[int, int]:
    """Where the pixels start, and their declared length."""
    while True:
        try:
            tag, _, at, length = _walk(
                head, start, order, _is_explicit(head, start), tags, values, _PIXEL_DATA
            )
        except struct.error:
            if not (more := file.read(max(0, min(3 * len(head), MAX_HELD_BYTES - len(head))))):
                raise
            head += more
            continue
        if tag != _PIXEL_DATA:
            raise Unusable("holds no pixels")
        return at, length


def _require_whole_fragments(file: BinaryIO, at: int) -> None:
    for _ in range(_MAX_FRAGMENTS):
        file.seek(at)
        group, number, length = struct.unpack("<HHL", file.read(8))
        if group << 16 | number == _END_OF_SEQUENCE:
            return
        if group != 0xFFFE:
            break
        at += 8 + length
    raise Unusable(DAMAGED)


def _walk(
    data: bytes,
    at: int,
    order: str,
    explicit: bool,
    tags: Container[int],
    values: dict[int, bytes],
    stop_tag: int,
    depth: int = 0,
) -> tuple[int, int, int, int]:
    """Fill `values` up to the first tag at or past `stop_tag`; return its tag, start, value start and length.

    Raises struct.error when the data ends first.
    """
    unpack_element, unpack_length = _UNPACKERS[order]
    while True:
        start = at
        group, number, vr, length = unpack_element(data, at)
        tag = group << 16 | number
        at += 8
        if not explicit or group == 0xFFFE:
            (length,) = unpack_length(data, at - 4)
        elif vr in _LONG_VRS:
            (length,) = unpack_length(data, at)
            at += 4
        if tag >= stop_tag:
            return tag, start, at, length
        if length == _UNDEFINED:
            if tag in tags:
                values[tag] = b""
            at = _skip_items(data, at, "<" if vr == b"UN" else order, depth + 1, explicit)
        elif not tag and not length:
            raise struct.error("a run of zeros, as an interrupted copy leaves")
        else:
            if tag in tags:
                values[tag] = data[at : at + length]
            at += length


def _skip_items(data: bytes, at: int, order: str, depth: int, explicit: bool) -> int:
    """Where a sequence ends."""
    unpack_element, unpack_length = _UNPACKERS[order]
    while True:
        group, number, _, _ = unpack_element(data, at)
        (length,) = unpack_length(data, at + 4)
        at += 8
        if group != 0xFFFE or depth > _MAX_SEQUENCE_DEPTH:
            raise struct.error("not an item")
        if group << 16 | number == _END_OF_SEQUENCE:
            return at
        if length == _UNDEFINED:
            # Items of a sequence with VR UN are implicit even in an explicit file.
            at = _walk(data, at, order, explicit and _is_explicit(data, at), (), {}, _END_OF_ITEM, depth)[2]
        else:
            at += length
