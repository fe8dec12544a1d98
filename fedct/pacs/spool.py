"""The service's work, on disk. Each step is one rename, so a kill at any moment loses nothing."""

import hashlib
import logging
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import filelock

from fedct.errors import InputError
from fedct.presence import is_present, present_in
from fedct.storage.atomic_write import remove_drafts, sync, write_file
from fedct.storage.home import home_folder, private_folder
from fedct.storage.records import read_record, write_record

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_LEAST_FREE_BYTES = 2**30  # left for the results of what is acknowledged already


@dataclass(frozen=True)
class _Record:
    title: str


class Spool:
    """A series moves from `incoming` through `working` to `done` or `failed`; its result waits in `outgoing`."""

    def __init__(self, title: str) -> None:
        self.folder = private_folder(
            private_folder(home_folder() / "pacs") / quote(title, "").replace(".", "%2E")
        )
        self._incoming, self._working, self._drafts, self.outgoing, self.done, self.failed = (
            private_folder(self.folder / name)
            for name in ("incoming", "working", "drafts", "outgoing", "done", "failed")
        )
        self._lock = threading.Lock()
        self._senders: Counter[str] = Counter()  # open associations, by series
        self._last_s: dict[str, float] = {}
        self._title, self._next_sweep_s = title, 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            lock = filelock.FileLock(self.folder / "lock", mode=0o600).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"A service called {self._title} is running already. Give this one another --aet."
            ) from None
        with lock:
            if is_present(record := self.folder / "spool.json"):
                read_record(record, _Record, FORMAT_VERSION, "PACS spool")
            else:
                write_record(record, _Record(self._title), FORMAT_VERSION)
            for draft in _folders(self._drafts):
                shutil.rmtree(draft)
            for series in _folders(self._incoming):
                remove_drafts(series)  # they were never acknowledged
            yield

    def begin(self, series_uid: str) -> str:
        """A series stays in `incoming` until each sender has called `end` with the key that it gets here."""
        key = _name(series_uid.encode(errors="replace"))
        with self._lock:
            self._senders[key] += 1
        return key

    def end(self, key: str) -> None:
        with self._lock:
            self._senders -= Counter([key])
            self._last_s[key] = time.monotonic()

    def store(self, key: str, content: bytes) -> None:
        """Durably. It is named for its content, so nothing that a caller says becomes a path or replaces a file."""
        if shutil.disk_usage(self.folder).free < _LEAST_FREE_BYTES + len(content):
            raise OSError(f"less than {_LEAST_FREE_BYTES >> 30} GiB is free in {self.folder}")
        if not is_present(folder := self._incoming / key):
            private_folder(folder)
            sync(self._incoming)
        write_file(folder / f"{_name(content)}.dcm", content, replace=True)

    def ready(self, wait_s: float) -> list[Path]:
        """The series to denoise, oldest first, with those that have been quiet for `wait_s`."""
        with self._lock:
            now_s = time.monotonic()
            for folder in _folders(self._incoming):
                # After a restart the wait begins anew, so that an interrupted sender can finish.
                if (
                    folder.name not in self._senders
                    and now_s - self._last_s.setdefault(folder.name, now_s) >= wait_s
                ):
                    _move(folder, self._working / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")
                    del self._last_s[folder.name]
        return _folders(self._working)

    def count_attempt(self, job: Path) -> int:
        """Counts on disk, because what it guards against is a series that kills the process."""
        with (self.folder / "attempt").open("a+") as file:
            file.seek(0)
            if not (before := file.read().split().count(job.name)):
                file.truncate(0)
            file.write(f"{job.name}\n")
        return before + 1

    def end_attempt(self) -> None:
        (self.folder / "attempt").unlink(missing_ok=True)

    @contextmanager
    def result(self, job: Path, part: int) -> Iterator[Path]:
        """Yield a folder whose files are queued for forwarding if the block succeeds."""
        draft = private_folder(self._drafts / f"{job.name}-{part}-{secrets.token_hex(4)}")
        try:
            yield draft
            for file in draft.iterdir():
                file.chmod(0o600)
                sync(file)
            sync(draft)
            _move(draft, self.outgoing / draft.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def finish(self, job: Path, failed: bool) -> Path:
        job.touch()  # its age counts from now
        _move(job, place := (self.failed if failed else self.done) / job.name)
        return place

    def forget_done(self, keep_days: float) -> None:
        """Only once nothing of its result waits, so that an original outlives a destination that is down."""
        if time.monotonic() < self._next_sweep_s:
            return
        self._next_sweep_s = time.monotonic() + min(60, keep_days * 86400)
        for job in _folders(self.done):
            is_old = time.time() - job.stat().st_mtime >= keep_days * 86400
            if is_old and not present_in(self.outgoing, f"{job.name}-*"):
                shutil.rmtree(job)


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.iterdir() if path.is_dir())


def _name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _move(source: Path, target: Path) -> None:
    source.rename(target)
    sync(target.parent)
