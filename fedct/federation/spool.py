"""Replies wait on disk, so that the coordinator's memory does not grow with the number of sites."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from flwr.supercore.inflatable.inflatable_object import get_object_id
from flwr.supercore.inflatable.inflatable_utils import validate_object_content
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from torch import Tensor

from fedct.federation.weights import raw_bytes
from fedct.storage.atomic_write import when_space_allows
from fedct.storage.home import private_folder

log = logging.getLogger(__name__)

_SMALL_BYTES = 4096
_ON_DISK = b"on disk"


@contextmanager
def emptied(folder: Path) -> Iterator[Path]:
    """A private folder that is empty before the block, even after a kill, and gone after it."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield private_folder(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class SpoolingStore(InMemoryObjectStore):
    """Flower's store of message parts, with those that sites upload in files."""

    def __init__(self, folder: Path) -> None:
        super().__init__(verify=False)
        self._folder, self._failing = folder, False

    def hold(self, object_id: str, content: bytes) -> None:
        """Keep a part of a task in memory. All sites share it."""
        super().put(object_id, content)

    def put(self, object_id: str, object_content: bytes) -> None:
        """Flower answers an error here by telling the site to upload again."""
        if object_id != get_object_id(object_content):  # which also makes it a safe file name
            raise ValueError("a part that does not match its hash")
        validate_object_content(object_content)
        with self.lock_store:
            if len(object_content) > _SMALL_BYTES and not self.store[object_id].is_available:
                self._write(object_id, object_content)
                object_content = _ON_DISK
            super().put(object_id, object_content)

    def get(self, object_id: str) -> bytes | None:
        with self.lock_store:
            content = super().get(object_id)
            return (self._folder / object_id).read_bytes() if content == _ON_DISK else content

    def has_all(self, object_ids: Iterable[str]) -> bool:
        with self.lock_store:
            return all(one in self.store and self.store[one].is_available for one in object_ids)

    def delete(self, object_id: str) -> None:
        with self.lock_store:
            on_disk = super().get(object_id) == _ON_DISK
            super().delete(object_id)
            if on_disk and object_id not in self.store:
                (self._folder / object_id).unlink(missing_ok=True)

    def _write(self, object_id: str, content: bytes) -> None:
        try:
            _write_or_remove(self._folder / object_id, content)
        except OSError as error:
            if not self._failing:
                log.warning(
                    "Cannot take an upload into %s: %s. Sites keep trying.", self._folder, error.strerror
                )
            self._failing = True
            raise
        self._failing = False


class SpooledChange:
    """A site's change to the weights, read back a span at a time."""

    def __init__(self, path: Path, values: Tensor) -> None:
        self._path, self._dtype, self._length = path, values.dtype, len(values)
        when_space_allows(lambda: _write_or_remove(path, raw_bytes(values)), path)

    def __getitem__(self, span: slice) -> Tensor:
        start, stop, _ = span.indices(self._length)
        values = torch.empty(stop - start, dtype=self._dtype)
        with self._path.open("rb") as file:
            file.seek(start * self._dtype.itemsize)
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise OSError(f"{self._path} was cut short while its round was open")
        return values


def _write_or_remove(path: Path, content: bytes | memoryview) -> None:
    """No fsync: after a crash the round is repeated."""
    try:
        path.touch(mode=0o600)
        path.write_bytes(content)
    except OSError:
        path.unlink(missing_ok=True)
        raise
