"""Decompresses pixels in a process of its own, which stays warm.

On a damaged stream the native codecs abort, hang or take all memory. Here that costs one file, not a study.
"""

import atexit
import faulthandler
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import as_pixel_options, get_decoder


def _compressions(*endings: int) -> tuple[str, ...]:
    return tuple(f"1.2.840.10008.1.2.4.{ending}" for ending in endings)


_FRAMES_UNCOMPRESSED, _FRAMES_DEFLATED = "1.2.840.10008.1.2.1.98", "1.2.840.10008.1.2.8.1"
# What pydicom cannot decode through GDCM, by its name in imagecodecs.
_OTHER_CODECS = (
    dict.fromkeys(_compressions(51, 53, 55), "jpeg8")
    | dict.fromkeys(_compressions(92, 93, 201, 202, 203), "jpeg2k")
    | dict.fromkeys(_compressions(110, 111, 112), "jpegxl")
)
LOSSY_SYNTAXES = _compressions(50, 51, 53, 55, 81, 111)
MAYBE_LOSSY_SYNTAXES = _compressions(91, 93, 112, 203)
SYNTAXES = frozenset(
    (
        *uid.UncompressedTransferSyntaxes,
        *_compressions(50, 57, 70, 80, 81, 90, 91),
        *_OTHER_CODECS,
        *(uid.RLELossless, _FRAMES_UNCOMPRESSED, _FRAMES_DEFLATED),
    )
)

_TIME_LIMIT_S = 60
_MEMORY_LIMIT_BYTES = 2 * 2**30
_LENGTH = struct.Struct("<Q")
# libjpeg only prints this, and returns wrong pixels. A few bytes too many are an encoder's harmless habit.
_CORRUPT_JPEG = re.compile(rb"Corrupt JPEG data: (?!\d extraneous)")

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[bytes]] = {}  # by owner, since a forked child must not share the pipes


def decode(path: Path, stamp: object, pixels_at: int | None, frame: int) -> bytes:
    """A frame's pixels as uncompressed integers; empty if they are damaged."""
    with _lock:
        worker = _workers.get(os.getpid())
        if worker is None or worker.poll() is not None:
            _stop()
            worker = _workers[os.getpid()] = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves address space
            )
        assert worker.stdin and worker.stdout
        pixels = b""
        try:
            worker.stdin.write(
                json.dumps([str(path.absolute()), str(stamp), pixels_at, frame]).encode() + b"\n"
            )
            worker.stdin.flush()
            with suppress(struct.error):
                pixels = worker.stdout.read(*_LENGTH.unpack(worker.stdout.read(_LENGTH.size)))
        finally:
            if not pixels:  # it has died, or owes an answer that the next file would take for its own
                _stop()
        return pixels


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()
        worker.communicate()


def _serve() -> None:
    """Answer each request with a length and the pixels. Any failure ends the process."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold a patient's image
        with suppress(ValueError):  # a stricter limit is in force
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    with os.fdopen(os.dup(1), "wb") as answers, tempfile.TemporaryFile(buffering=0) as printed:
        for stream in (1, 2):
            os.dup2(printed.fileno(), stream)
        for line in sys.stdin:
            faulthandler.dump_traceback_later(_TIME_LIMIT_S, exit=True)
            start = printed.tell()
            pixels = _decoded(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            printed.seek(start)
            if _CORRUPT_JPEG.search(printed.read()):
                return
            answers.write(_LENGTH.pack(len(pixels)) + pixels)
            answers.flush()


def _decoded(path: str, stamp: str, pixels_at: int | None, frame: int) -> bytes:
    dataset = _dataset(path, stamp, pixels_at is None)
    syntax, options = dataset.file_meta.TransferSyntaxUID, as_pixel_options(dataset)
    if pixels_at is None:
        return get_decoder(syntax).as_array(dataset, index=frame)[0].tobytes()
    with Path(path).open("rb") as file:
        file.seek(pixels_at)
        stream = get_frame(file, frame, number_of_frames=options["number_of_frames"])
    shape, width = (dataset.Rows, dataset.Columns), dataset.BitsAllocated // 8
    if syntax == _FRAMES_UNCOMPRESSED:
        return stream[: shape[0] * shape[1] * width]
    if syntax == _FRAMES_DEFLATED:
        return zlib.decompress(stream, -zlib.MAX_WBITS)
    if syntax in _OTHER_CODECS:
        import imagecodecs

        pixels = getattr(imagecodecs, f"{_OTHER_CODECS[syntax]}_decode")(stream)
        fits = pixels.shape == shape and pixels.dtype.kind in "iu"
        return pixels.astype(np.dtype(f"<u{width}")).tobytes() if fits else b""
    alone: dict[str, Any] = options | {"number_of_frames": 1, "extended_offsets": None}
    return get_decoder(syntax).as_array(encapsulate([stream]), **alone)[0].tobytes()


@lru_cache(maxsize=4)  # for the next frame of the same file, or of its copies
def _dataset(path: str, stamp: str, with_pixels: bool) -> pydicom.Dataset:
    return pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)


if __name__ == "__main__":
    _serve()
