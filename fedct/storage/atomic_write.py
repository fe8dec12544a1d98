"""Writes that finish or leave no trace."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedct.errors import InputError


def require_unused(path: Path, *, folder: bool = False) -> None:
    """Refuse an output path that holds anything. Call it before long work, too."""
    if folder and path.is_dir() and not any(path.iterdir()):
        return
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and fedct overwrites nothing. Choose another output path.")
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {path}: {parent} is not a writable folder. Choose another path.")


def write_file(path: Path, content: bytes, *, replace: bool = False) -> None:
    """Write a file durably, readable by its owner alone. `replace` is for fedct's own state."""
    if not replace:
        require_unused(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_path(path.parent)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            require_unused(path)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
