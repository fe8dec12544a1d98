"""Replies wait on disk, so that the coordinator's memory does not grow with the number of sites."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from fedct.federation.weights import raw_bytes
from fedct.storage.atomic_write import when_space_allows
from fedct.storage.home import private_folder


@contextmanager
def emptied(folder: Path) -> Iterator[Path]:
    """A private folder that is empty before the block, even after a kill, and gone after it."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield private_folder(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class SpooledChange:
    """A site's change to the weights, read back a span at a time."""

    def __init__(self, path: Path, values: Tensor) -> None:
        self._path, self._dtype, self._length = path, values.dtype, len(values)
        when_space_allows(lambda: write_or_remove(path, raw_bytes(values)), path)

    def __getitem__(self, span: slice) -> Tensor:
        start, stop, _ = span.indices(self._length)
        values = torch.empty(stop - start, dtype=self._dtype)
        with self._path.open("rb") as file:
            file.seek(start * self._dtype.itemsize)
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise OSError(f"{self._path} was cut short while its round was open")
        return values


def write_or_remove(path: Path, content: bytes | memoryview) -> None:
    """No fsync: after a crash the round is repeated."""
    try:
        path.touch(mode=0o600)
        path.write_bytes(content)
    except OSError:
        path.unlink(missing_ok=True)
        raise
