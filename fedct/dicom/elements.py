"""Finds chosen top-level elements of a DICOM file without building a dataset.

Indexing an export spends its time here, and pydicom's object per element is most of what a header
costs. Walking the encoding (PS3.5 section 7) ourselves also bounds what a damaged length can allocate.
"""

import os
import struct
import zlib
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from pydicom import uid

DAMAGED = "truncated or damaged; export it again"
MAX_FILE_BYTES = 128 * 2**20
_HEAD_BYTES = 16 * 2**10  # holds most headers; a longer one costs a second read
_MAX_SEQUENCE_DEPTH = 64

_STORED_CLASS, _TRANSFER_SYNTAX = 0x00020002, 0x00020010
_PIXEL_DATA = 0x7FE00010
_END_OF_ITEM, _END_OF_SEQUENCE = 0xFFFEE00D, 0xFFFEE0DD
_UNDEFINED = 0xFFFFFFFF
_LONG_VRS = frozenset(
    (b"OB", b"OD", b"OF", b"OL", b"OV", b"OW", b"SQ", b"SV", b"UC", b"UN", b"UR", b"UT", b"UV")
)
_UNPACKERS = {
    order: (struct.Struct(f"{order}HH2sH").unpack_from, struct.Struct(f"{order}L").unpack_from)
    for order in "<>"
}


class Unusable(Exception):
    """Why a file cannot be used, worded to follow its name. It quotes nothing that identifies a patient."""


@dataclass(frozen=True)
class Elements:
    values: dict[int, bytes]  # by tag, as stored
    syntax: str
    pixels_at: int | None  # where uncompressed pixels start in the file; None if they need decoding
    pixel_bytes: int | None  # their length; None if compressed
    stamp: tuple[int, int]


def stamp(status: os.stat_result) -> tuple[int, int]:
    """What tells that a file has changed."""
    return status.st_size, status.st_mtime_ns


def text(value: bytes | None) -> str:
    return value.decode("latin-1").strip(" \0") if value else ""


def require_ct_class(sop_class: str) -> None:
    if sop_class in (uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage):
        raise Unusable("enhanced multi-frame CT is not supported yet; export one file per slice")
    if sop_class != uid.CTImageStorage:
        raise Unusable(f"not a CT image but {uid_name(sop_class)}")


def uid_name(value: str) -> str:
    known = uid.UID(value, validation_mode=0)
    return known.name if known.keyword else "an unknown kind"


def read_elements(path: Path, tags: Container[int]) -> Elements:
    """Read the `tags` that stand before the pixels of a CT image, and check that the pixels are all there."""
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        head = file.read(_HEAD_BYTES)
        try:
            syntax, start = _read_file_meta(head)
            if status.st_size > MAX_FILE_BYTES:
                raise Unusable(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB for one slice")
            if syntax == uid.DeflatedExplicitVRLittleEndian:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(
                    head[start:] + file.read(), MAX_FILE_BYTES
                )
                values, _, length = _read_dataset(data, 0, "<", tags, len(data))
                return Elements(values, syntax, None, length, stamp(status))
            order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
            try:
                values, at, length = _read_dataset(head, start, order, tags, status.st_size)
            except struct.error:
                values, at, length = _read_dataset(head + file.read(), start, order, tags, status.st_size)
        except (struct.error, zlib.error):
            raise Unusable(DAMAGED) from None
    return Elements(values, syntax, None if length is None else at, length, stamp(status))


def _read_file_meta(head: bytes) -> tuple[str, int]:
    """The transfer syntax, and where the dataset starts."""
    if head[128:132] != b"DICM":
        if head[:2] == b"\x08\x00" and head[3:4] == b"\x00":  # a bare dataset, as old archives store it
            return uid.ExplicitVRLittleEndian if _is_explicit(head, 0) else uid.ImplicitVRLittleEndian, 0
        raise Unusable("not a DICOM file")
    meta: dict[int, bytes] = {}
    _, start, _, _ = _walk(head, 132, "<", True, (_STORED_CLASS, _TRANSFER_SYNTAX), meta, 0x00030000)
    if stored_class := text(meta.get(_STORED_CLASS)):
        require_ct_class(stored_class)
    return text(meta.get(_TRANSFER_SYNTAX)), start


def _is_explicit(data: bytes, at: int) -> bool:
    """The first element tells, as exporters do mislabel the syntax."""
    vr = data[at + 4 : at + 6]
    return vr.isalpha() and vr.isupper()


def _read_dataset(
    data: bytes, at: int, order: str, tags: Container[int], size: int
) -> tuple[dict[int, bytes], int, int | None]:
    values: dict[int, bytes] = {}
    tag, _, at, length = _walk(data, at, order, _is_explicit(data, at), tags, values, _PIXEL_DATA)
    if tag != _PIXEL_DATA:
        raise Unusable("holds no pixels")
    if length == _UNDEFINED:
        _skip_items(data, at, order, 0)
        return values, at, None
    if at + length > size:
        raise Unusable(DAMAGED)
    return values, at, length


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


def _skip_items(data: bytes, at: int, order: str, depth: int, explicit: bool = False) -> int:
    """Where a sequence, or a run of pixel fragments, ends."""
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
