"""Presets, and the models that they describe."""

import dataclasses
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
import yaml

from fedct.core.methods.method import Method
from fedct.core.methods.registry import method_class
from fedct.core.training import StageSettings, TrainingSettings
from fedct.errors import InputError
from fedct.settings import parse_settings

DEFAULT_PRESET = "compact"
_SEEDING = threading.Lock()  # all threads share torch's default generator


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build and train a model."""

    method: str
    preset: str
    model: dict[str, Any]
    training: TrainingSettings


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
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return cls(settings)


@dataclass(frozen=True)
class _Overrides:
    model: dict[str, Any] | None = None
    training: dict[str, Any] | None = None
