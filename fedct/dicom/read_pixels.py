"""The stored values of one slice."""

import hashlib
import math
import os

import numpy as np
from pydicom import uid

from fedct.core.hounsfield import AIR_HU
from fedct.dicom.decoder import decode
from fedct.dicom.elements import DAMAGED, Stamp, Unusable, stamp
from fedct.dicom.header import VOLUME, Header
from fedct.dicom.pixel_coding import Stored
from fedct.dicom.read_volume import read_volume_slice, volume_stamp


def read_stored(header: Header, *, in_hu: bool = True) -> Stored:
    """(rows, columns) values, before rescaling: integers, unless a volume holds others. Raises Unusable."""
    try:
        if header.shared.storage.syntax != VOLUME:
            return _read_frame(header)
        _require_unchanged(header, volume_stamp(header.file))
        return read_volume_slice(header, in_hu=in_hu)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None


def pixel_digest(header: Header) -> tuple[str, list[int]]:
    """A hash, equal for slices of equal HU however they are stored; and a few means, close for a lossy copy."""
    hu = header.shared.coding.to_hu(read_stored(header))
    seen_hu = np.nan_to_num(hu, nan=AIR_HU).clip(AIR_HU, 1e5)
    bands = (band for band in np.array_split(seen_hu, 4) if band.size)
    means_hu = [
        round(float(part.mean())) for band in bands for part in np.array_split(band, 4, 1) if part.size
    ]
    return hashlib.sha256(hu.tobytes()).hexdigest()[:32], means_hu


def needs_decoding(header: Header) -> bool:
    """If so, damage shows only once the pixels are read."""
    return header.pixels_at is None or header.shared.storage.syntax not in uid.UncompressedTransferSyntaxes


def _read_frame(header: Header) -> Stored:
    storage, coding, shape = header.shared.storage, header.shared.coding, header.shared.grid.shape
    order = ">" if storage.syntax == uid.ExplicitVRBigEndian else "<"
    dtype = np.dtype(f"{order}{'i' if coding.signed else 'u'}{storage.bits_allocated // 8}")
    stored = np.frombuffer(_pixel_bytes(header, math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    if not (spare_bits := storage.bits_allocated - storage.bits_stored):
        return stored
    # Spare high bits may hold an overlay, or lack the sign. A padding value that needs them keeps them.
    trimmed = (stored << spare_bits) >> spare_bits
    return (
        np.where(stored == coding.declared_padding[0], stored, trimmed)
        if coding.declared_padding
        else trimmed
    )


def _pixel_bytes(header: Header, count: int) -> bytes:
    with header.path.open("rb") as file:
        _require_unchanged(header, stamp(os.fstat(file.fileno())))
        if needs_decoding(header):
            pixels = decode(header.path, header.stamp, header.pixels_at, header.frame or 0)
        else:
            file.seek((header.pixels_at or 0) + (header.frame or 0) * count)
            pixels = file.read(count)
    if len(pixels) != count:
        raise Unusable(DAMAGED)
    return pixels


def _require_unchanged(header: Header, now: Stamp) -> None:
    # A new owner or link alters the last part, but no pixel.
    if now[:2] != header.stamp[:2]:
        raise Unusable("changed while fedct was at work; start again once the export has finished")
