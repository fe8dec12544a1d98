"""For libraries that write files by name themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fedct.storage.atomic_write import require_unused


@contextmanager
def new_files(folder: Path) -> Iterator[Path]:
    """Yield a hidden draft folder whose files join `folder` only if the block succeeds."""
    home = next(parent for parent in (folder.absolute(), *folder.absolute().parents) if parent.exists())
    with TemporaryDirectory(".partial", ".fedct-", home) as draft:
        yield Path(draft)
        files = list(Path(draft).iterdir())
        for file in files:
            require_unused(folder / file.name)
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            file.chmod(0o600)
            file.rename(folder / file.name)
