"""Writes that finish or leave no trace."""

import errno
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedct.errors import InputError

log = logging.getLogger(__name__)

_SPACE_RETRY_S = 1


def require_unused(path: Path, *, folder: bool = False) -> None:
    """Refuse an output path that holds anything. Call it before long work, too."""
    if folder and path.is_dir() and not any(path.iterdir()):
        return
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and fedct overwrites nothing. Choose another output path.")
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {path}: {parent} is not a writable folder. Choose another path.")


def write_file(path: Path, content: bytes | Iterable[bytes], *, replace: bool = False) -> None:
    """Write a file durably, readable by its owner alone. `replace` is for fedct's own state."""
    if not replace:
        require_unused(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_path(path.parent)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            require_unused(path)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if replace:  # so that a power cut cannot bring the older state back
        sync(path.parent)


def sync(path: Path) -> None:
    """Force a file, or a folder's names, onto the disk."""
    if os.name == "posix":  # Windows cannot open a folder, and journals its names
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def when_space_allows(write: Callable[[], object], path: Path) -> None:
    """Repeat a write to `path` until the disk has room for it. A write that fails must leave no trace."""
    warned = False
    while True:
        try:
            write()
            return
        except OSError as error:
            if not is_disk_full(error):
                raise
        if not warned:
            log.warning("The disk is too full for %s. Free some space, and the work goes on by itself.", path)
            warned = True
        time.sleep(_SPACE_RETRY_S)


def remove_drafts(folder: Path) -> None:
    """Delete the files that a killed process left half written. Nobody else may be writing in `folder`."""
    for draft in folder.glob(".fedct-*.partial"):
        draft.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden draft folder whose content appears at `path` only if the block succeeds."""
    require_unused(path, folder=True)
    # An existing empty folder may be a mount point or the working directory, so it is filled, not replaced.
    home = path if path.is_dir() else next(parent for parent in path.absolute().parents if parent.exists())
    draft = _draft_path(home)
    draft.mkdir()
    try:
        yield draft
        if home is path:
            for entry in list(draft.iterdir()):
                require_unused(path / entry.name)
                entry.rename(path / entry.name)
        else:
            require_unused(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_path(folder: Path) -> Path:
    return folder / f".fedct-{secrets.token_hex(8)}.partial"
