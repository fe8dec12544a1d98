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
from contextlib import suppress
from pathlib import Path

import pydicom

_TIME_LIMIT_S = 60
_MEMORY_LIMIT_BYTES = 2 * 2**30
_LENGTH = struct.Struct("<Q")
# libjpeg only prints this, and returns wrong pixels. A few bytes too many are an encoder's harmless habit.
_CORRUPT_JPEG = re.compile(rb"Corrupt JPEG data: (?!\d extraneous)")

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[bytes]] = {}  # by owner, since a forked child must not share the pipes


def decode(path: Path) -> bytes:
    """A file's pixels as uncompressed integers; empty if they are damaged."""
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
            worker.stdin.write(json.dumps(str(path.absolute())).encode() + b"\n")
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
    """Answer each path with a length and the pixels. Any failure ends the process."""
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
            pixels = pydicom.dcmread(json.loads(line)).pixel_array.tobytes()
            faulthandler.cancel_dump_traceback_later()
            printed.seek(start)
            if _CORRUPT_JPEG.search(printed.read()):
                return
            answers.write(_LENGTH.pack(len(pixels)) + pixels)
            answers.flush()


if __name__ == "__main__":
    _serve()
