"""Whether a file is there, where taking it for absent would start afresh or pass over its rules."""

from pathlib import Path


def is_present(path: Path) -> bool:
    """`Path.exists` denies a file that it cannot reach, as on a failing network disk. This raises instead."""
    try:
        path.lstat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def present_in(folder: Path, pattern: str = "*") -> list[Path]:
    """Sorted. `Path.glob` likewise takes a folder that it cannot read for an empty one."""
    try:
        return sorted(path for path in folder.iterdir() if path.match(pattern))
    except FileNotFoundError, NotADirectoryError:
        return []
