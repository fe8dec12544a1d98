"""What fedct has worked out about one data folder. It may be deleted at any time, and is then made again."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedct.storage.atomic_write import write_file
from fedct.storage.home import home_folder, private_folder

_VERSION = 2  # raise it with any change to what is cached, or to how that is computed
_UNUSED_S = 30 * 24 * 3600
_DRAFT_S = 24 * 3600


class Cache:
    """A folder of files that are written whole, and that only their owner can read."""

    def __init__(self, data: Path, home: Path | None = None) -> None:
        root = (home or home_folder()) / "cache"
        self.folder = root / key_of(str(data.resolve()), _VERSION, version("fedct"))
        if self.folder.exists():
            self.folder.touch()
        for other in root.glob("*"):
            if _age_s(other) > _UNUSED_S:
                shutil.rmtree(other, ignore_errors=True)
        self._known = self._read_answers()
        self._answers: dict[str, Any] = {}

    def read(self, name: str) -> bytes:
        """Empty if it is missing or damaged."""
        try:
            digest, _, content = (self.folder / name).read_bytes().partition(b"\n")
        except FileNotFoundError:
            return b""
        return content if digest == _digest(content) else b""

    def write(self, name: str, content: bytes) -> None:
        self.write_parts(name, (_digest(content), b"\n", content))

    def write_parts(self, name: str, parts: Iterable[bytes]) -> None:
        private_folder(self.folder.parent)
        write_file(private_folder(self.folder) / name, parts, replace=True)

    def answer[T](self, question: object, work_out: Callable[[], T]) -> T:
        """A small result that JSON can hold. `save_answers` keeps it for the next run."""
        key = key_of(question)
        self._answers[key] = self._known[key] if key in self._known else work_out()
        return self._answers[key]

    def save_answers(self) -> None:
        if self._answers.keys() - self._known.keys():
            self._known |= self._answers
            self.write("answers", json.dumps(self._known).encode())

    def keep_only(self, fingerprints: Callable[[], Collection[str]]) -> None:
        """Delete the pixels of series that have changed or gone, and those that no run has used for long."""
        paths = list(self.folder.glob("*.*"))
        present = fingerprints() if paths else ()
        for path in paths:
            if path.suffix == ".partial":
                stale = _age_s(path) > _DRAFT_S
            else:
                owners = path.name.split(".")[0].split("-")
                stale = not all(owner in present for owner in owners) or _age_s(path) > _UNUSED_S
            if stale:
                path.unlink(missing_ok=True)

    def _read_answers(self) -> dict[str, Any]:
        return json.loads(self.read("answers") or b"{}")


def key_of(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _age_s(path: Path) -> float:
    with suppress(FileNotFoundError):  # another process has deleted it
        return time.time() - path.stat().st_mtime
    return 0.0
