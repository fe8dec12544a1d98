"""Versioned JSON, as the federation stores and sends it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

import filelock
import pydantic

from fedct.errors import FedctError, InputError
from fedct.presence import is_present
from fedct.storage.atomic_write import write_file

Version = Annotated[int, pydantic.Field(ge=1)]


class NewerVersionError(InputError):
    """Written by a later fedct."""


class Fields(pydantic.BaseModel):
    """Holds the declared fields and nothing else."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Record(Fields):
    """A whole file, a line of a journal or a message.

    A format that changes raises its own `version`, and gives its new fields defaults that suit older records.
    """

    version: Version = 1

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, content: bytes | str, source: object) -> Self:
        """Errors never quote the content, which may be a secret or a stranger's text."""
        newest = cls.model_fields["version"].default
        try:
            values = json.loads(content)
            if values["version"] > newest:
                raise NewerVersionError(
                    f"{source} has a format newer than version {newest}, which this fedct reads. "
                    "Upgrade fedct."
                )
            return cls.model_validate(values).model_copy(update={"version": newest})
        except ValueError, TypeError, KeyError, RecursionError:
            raise InputError(
                f"{source} is damaged, or is not a fedct {cls.__name__.lower()}. Use an intact copy."
            ) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.decode(path.read_bytes(), path)

    def write(self, path: Path) -> None:
        write_file(path, self.encode() + b"\n", replace=True)

    @classmethod
    def read_journal(cls, path: Path) -> list[Self]:
        """The records appended so far. Text after the last newline is a write that a crash cut short."""
        lines = path.read_bytes().split(b"\n")[:-1] if is_present(path) else []
        return [cls.decode(line, path) for line in lines]

    def append_to(self, path: Path) -> None:
        """Add one whole line or, if the write fails, nothing."""
        with (
            locked(path),
            open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
        ):
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.truncate(path.read_bytes().rfind(b"\n") + 1)
            end, line = file.seek(0, os.SEEK_END), self.encode() + b"\n"
            try:
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(end)
                raise


@contextmanager
def locked(path: Path, *, busy: str | None = None) -> Iterator[None]:
    """Hold a file or folder against other processes: wait for it or, given `busy`, fail with that message."""
    lock = _lock(path)
    try:
        lock.acquire(timeout=1 if busy else -1)  # a second outlasts a look by `is_locked`
    except filelock.Timeout:
        raise FedctError(busy) from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    try:
        with _lock(folder).acquire(timeout=0.1):
            return False
    except filelock.Timeout:
        return True


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(
        path / ".lock" if path.is_dir() else path.with_name(f".{path.name}.lock"), mode=0o600
    )
