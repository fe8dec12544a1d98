"""The version check that every stored format shares."""

from pathlib import Path

from fedct.errors import InputError


def require_readable(version: object, newest: int, path: Path) -> None:
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise InputError(
            f"{path} has format version {version!r}, and this fedct reads up to {newest}. Upgrade fedct."
        )
