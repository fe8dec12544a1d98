"""Flower's object store, with its large parts in the spool."""

import logging
from collections.abc import Iterable
from pathlib import Path

from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import get_object_id
from flwr.supercore.inflatable.inflatable_utils import validate_object_content
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

from fedct.federation.spool import write_or_remove

log = logging.getLogger(__name__)

_SMALL_BYTES = 4096
_ON_DISK = b"on disk"


class SpoolingStore(InMemoryObjectStore):
    """Flower's store of message parts, with those that sites upload in files."""

    def __init__(self, folder: Path) -> None:
        super().__init__(verify=False)
        self._folder, self._failing = folder, False

    def preregister(self, run_id: int, object_tree: ObjectTree) -> list[str]:
        """In one piece: a reply or a reconnection meanwhile would delete the parts that tasks share."""
        with self.lock_store:
            return super().preregister(run_id, object_tree)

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
            write_or_remove(self._folder / object_id, content)
        except OSError as error:
            if not self._failing:
                log.warning(
                    "Cannot take an upload into %s: %s. Sites keep trying.", self._folder, error.strerror
                )
            self._failing = True
            raise
        self._failing = False
