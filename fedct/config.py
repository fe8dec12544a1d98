"""Settings files and presets, checked against the dataclasses that declare the settings."""

import dataclasses
import difflib
import functools
import json
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import torch
import yaml

from fedct.core.methods.method import Method
from fedct.core.methods.registry import method_class
from fedct.core.training import StageSettings, TrainingSettings
from fedct.errors import InputError

T = TypeVar("T")

DEFAULT_PRESET = "compact"
_LARGEST_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build and train a model."""

    method: str
    preset: str
    model: dict[str, Any]
    training: TrainingSettings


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


def parse_settings(cls: type[T], values: Mapping[str, Any], source: str) -> T:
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


def load_recipe(
    method: str, preset: str, overrides: Mapping[str, Any] | None = None, source: str = "The settings"
) -> Recipe:
    """A preset, with any of its `model` and `training` settings replaced."""
    settings_type = method_class(method).settings_type
    presets = yaml.safe_load((resources.files("fedct") / "presets" / f"{method}.yaml").read_bytes())
    if preset not in presets:
        raise InputError(f"{method} has no preset {preset!r}. Choose one of: {', '.join(presets)}.")
    chosen, changes = presets[preset], parse_settings(_Overrides, overrides or {}, source)
    model: Any = parse_settings(settings_type, chosen["model"] | (changes.model or {}), f"{source}: model")
    training = parse_settings(
        TrainingSettings, chosen["training"] | (changes.training or {}), f"{source}: training"
    )
    stages = chosen["training"].get("stages", {})
    if strays := training.stages.keys() - stages.keys():
        known = ", ".join(stages) or "none that can be set"
        raise InputError(
            f"{source}: training.stages names {min(strays)!r}, but this preset's stages are: {known}."
        )
    given = (changes.training or {}).get("stages", {})
    stages = {
        name: parse_settings(StageSettings, own | given.get(name, {}), source) for name, own in stages.items()
    }
    return Recipe(
        method,
        preset,
        json.loads(json.dumps(dataclasses.asdict(model))),  # as it reads back from a file or a message
        dataclasses.replace(training, stages=stages),
    )


def build_method(name: str, model: Mapping[str, Any], seed: int = 0) -> Method:
    """An untrained model. The same seed gives the same weights."""
    cls = method_class(name)
    settings: Any = parse_settings(cls.settings_type, model, f"The settings of {name}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return cls(settings)


@dataclass(frozen=True)
class _Overrides:
    model: dict[str, Any] | None = None
    training: dict[str, Any] | None = None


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
