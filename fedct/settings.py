"""Settings files, checked against the dataclasses that declare the settings."""

import dataclasses
import difflib
import functools
import re
import typing
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import pydantic
import yaml

from fedct.errors import InputError

_LARGEST_FILE_BYTES = 1 << 20


class _StrictLoader(yaml.SafeLoader):
    """Refuses what would silently drop a setting or expand without bound."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="aliases are not read", problem_mark=self.get_mark())
        return super().compose_node(parent, index)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and re.match(r"[-+]?(0\d|[\d_]+:)", value):
            return self.DEFAULT_SCALAR_TAG  # YAML would read 010 as 8, and 1:30 as 90
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no settings file {path}. Check the path.")
    if path.stat().st_size > _LARGEST_FILE_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, so it is not a settings file.")
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _StrictLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} holds a {type(values).__name__}. Expected lines of the form 'name: value'.")
    return values or {}


def parse_settings[T](cls: type[T], values: Mapping[str, Any], source: str) -> T:
    """Build a settings dataclass. `source` names where the values came from, for the error."""
    _refuse_misfits(cls, values, source, "")
    try:
        return _validator(cls).validate_python(values)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if first["type"] not in ("missing", "value_error"):
            problem += f", found {first['input']!r:.80}"
        raise InputError(": ".join(filter(None, [source, name, problem])) + ".") from None


@functools.cache
def _validator(cls: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(cls)


def _refuse_misfits(cls: Any, values: Any, source: str, prefix: str) -> None:
    """Refuse what pydantic lets through in a plain dataclass: unknown names, and yes or no for a number."""
    if not isinstance(values, Mapping):
        return
    hints, known = typing.get_type_hints(cls), [field.name for field in dataclasses.fields(cls)]
    for name, value in values.items():
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 1)
            advice = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
            raise InputError(f"{source}: there is no setting '{prefix}{name}'. {advice}")
        options = (hints[name], *typing.get_args(hints[name]))
        if isinstance(value, bool) and bool not in options and {int, float} & set(options):
            raise InputError(f"{source}: {prefix}{name} is {value}, but must be a number.")
        by_name = typing.get_origin(hints[name]) is dict and isinstance(value, Mapping)
        parts = {f"{name}.{key}": part for key, part in value.items()} if by_name else {name: value}
        for option, (path, part) in product(filter(dataclasses.is_dataclass, options), parts.items()):
            _refuse_misfits(option, part, source, f"{prefix}{path}.")
