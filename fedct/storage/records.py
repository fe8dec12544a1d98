"""Small records, kept as versioned JSON."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedct.errors import InputError
from fedct.settings import parse_settings
from fedct.storage.atomic_write import write_file
from fedct.storage.versions import require_readable

_LARGEST_BYTES = 64 << 20


def write_record(path: Path, record: Any, version: int, *, replace: bool = False) -> None:
    text = json.dumps({"version": version, **asdict(record)}, indent=2, allow_nan=False)
    write_file(path, f"{text}\n".encode(), replace=replace)


def read_record[T](path: Path, cls: type[T], version: int, kind: str) -> T:
    """`kind` names the record in errors."""
    if not path.is_file():
        raise InputError(f"There is no {kind} file {path}. Check the path.")
    damaged = f"{path} is damaged, or is not a fedct {kind}"
    try:
        values = json.loads(path.read_bytes()) if path.stat().st_size <= _LARGEST_BYTES else None
    except ValueError, RecursionError:
        values = None
    if not isinstance(values, dict) or "version" not in values:
        raise InputError(f"{damaged}. Restore it, or make it again.")
    require_readable(values.pop("version"), version, path)
    return parse_settings(cls, values, damaged)
