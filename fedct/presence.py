"""Whether a file is there, where taking it for absent would start afresh or pass over its rules."""

from pathlib import Path


def is_present(path: Path) -> bool:
    """`Path.exists` denies a file that it cannot reach, as on a failing network disk. This raises instead."""
    try:
        path.lstat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True
