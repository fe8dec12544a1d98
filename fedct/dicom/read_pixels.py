"""The stored values of one slice."""

import math
import os

import numpy as np
from pydicom import uid

from fedct.dicom.decoder import decode
from fedct.dicom.elements import DAMAGED, Unusable, stamp
from fedct.dicom.header import Header
from fedct.dicom.pixel_coding import Stored


def read_stored(header: Header) -> Stored:
    """(rows, columns) integers, before rescaling. Raises Unusable."""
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
    try:
        with header.path.open("rb") as file:
            if stamp(os.fstat(file.fileno())) != header.stamp:
                raise Unusable("changed while fedct was at work; start again once the export has finished")
            file.seek(header.pixels_at or 0)
            pixels = decode(header.path) if header.pixels_at is None else file.read(count)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    if len(pixels) != count:
        raise Unusable(DAMAGED)
    return pixels
