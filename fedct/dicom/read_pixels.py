"""The stored values of one slice."""

import math
import os
import warnings

import numpy as np
import pydicom
from pydicom import uid

from fedct.dicom.elements import Unusable, stamp
from fedct.dicom.header import Header
from fedct.dicom.pixel_coding import Stored


def read_stored(header: Header) -> Stored:
    """(rows, columns) integers, before rescaling. Raises Unusable."""
    storage, shape = header.shared.storage, header.shared.grid.shape
    dtype = np.dtype(f"{'i' if header.shared.coding.signed else 'u'}{storage.bits_allocated // 8}")
    try:
        with header.path.open("rb") as file:
            if stamp(os.fstat(file.fileno())) != header.stamp:
                raise Unusable("changed while fedct was at work; start again once the export has finished")
            if header.pixels_at is None:
                stored = _decode(header).astype(dtype, copy=False)
            else:
                file.seek(header.pixels_at)
                order = dtype.newbyteorder(">" if storage.syntax == uid.ExplicitVRBigEndian else "<")
                stored = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), order).reshape(shape)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    # Spare high bits may hold an overlay, or lack the sign.
    spare_bits = storage.bits_allocated - storage.bits_stored
    return (stored << spare_bits) >> spare_bits if spare_bits else stored


def _decode(header: Header) -> Stored:
    try:
        with warnings.catch_warnings(action="ignore"):
            return pydicom.dcmread(header.path).pixel_array.reshape(header.shared.grid.shape)
    except Exception:  # each codec has errors of its own
        raise Unusable("its compressed pixels are damaged; export it again") from None
