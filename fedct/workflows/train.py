"""Train at one site, without a server."""

import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fedct.config import DEFAULT_PRESET, build_method, load_recipe, parse_settings, read_settings
from fedct.core.hardware import choose_device
from fedct.core.methods.method import Method
from fedct.core.methods.registry import DEFAULT_METHOD
from fedct.core.training import Trainer, TrainingSettings, WeightAverage
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked
from fedct.storage.atomic_write import require_unused
from fedct.storage.model_file import load_model, save_model
from fedct.workflows.score_site import SiteScores, score_model
from fedct.workflows.site_data import DataSettings, SiteData, load_site_data

log = logging.getLogger(__name__)

_AVERAGE_EVERY_STEPS = 10


@dataclass(frozen=True)
class TrainSettings:
    """What `--config` may hold. `model` and `training` replace single settings of the preset."""

    method: str | None = None
    preset: str | None = None
    seed: int = 0
    model: dict[str, Any] | None = None
    training: dict[str, Any] | None = None
    data: dict[str, Any] | None = None


@dataclass(frozen=True)
class Trained:
    model: Path
    steps: int
    training_s: float
    scores: SiteScores | None  # on the held-out patients, if there are any


def train(
    data: Path | str,
    output: Path | str,
    *,
    method: str | None = None,
    preset: str | None = None,
    steps: int | None = None,
    init: Path | str | None = None,
    dose_fraction: float | None = None,
    seed: int | None = None,
    config: Path | str | Mapping[str, Any] | None = None,
    device: str = "auto",
    progress: Progress = silent,
) -> Trained:
    """Train a model on the scans in `data`. Arguments outrank `config`, a YAML file or its content."""
    require_unused(Path(output))
    source = str(config) if isinstance(config, Path | str) else "The settings"
    values = read_settings(Path(config)) if isinstance(config, Path | str) else config or {}
    settings = parse_settings(TrainSettings, values, source)
    settings = replace(settings, **_given(method=method, preset=preset, seed=seed))
    data_settings = parse_settings(
        DataSettings, (settings.data or {}) | _given(dose_fraction=dose_fraction), source
    )

    start = None if init is None else load_model(Path(init))
    if start and (settings.model or settings.method not in (None, start.method.name)):
        raise InputError(f"{init} fixes the method and the model's settings. Leave those out, or --init.")
    recipe = load_recipe(
        start.method.name if start else settings.method or DEFAULT_METHOD,
        settings.preset or (start.provenance.get("preset") if start else None) or DEFAULT_PRESET,
        {"model": settings.model, "training": (settings.training or {}) | _given(steps=steps)},
        source,
    )
    model = start.method if start else build_method(recipe.method, recipe.model, settings.seed % 2**63)
    chosen_device = choose_device(device)
    site = load_site_data(
        Path(data), data_settings, model.degradation, device=chosen_device, progress=progress
    )

    began_s = time.monotonic()
    train_stages(model, site, recipe.training, chosen_device, settings.seed, progress, fresh=start is None)
    training_s = time.monotonic() - began_s
    provenance = {
        "preset": recipe.preset,
        "training": asdict(recipe.training),
        "seed": settings.seed,
        "dose_fraction": data_settings.dose_fraction,
        "training_patients": site.training_patients,
        "initial_model": start.id if start else None,
    }
    save_model(Path(output), model, provenance)
    return Trained(
        Path(output), recipe.training.steps, training_s, score_model(model, site.held_out, chosen_device)
    )


def train_stages(
    method: Method,
    site: SiteData,
    settings: TrainingSettings,
    device: torch.device,
    seed: int = 0,
    progress: Progress = silent,
    fresh: bool = True,
) -> None:
    """Train each stage in turn, and leave its averaged weights in the method."""
    sampler = site.sampler(settings, method.context_slices, device)
    stage_steps = settings.divided(settings.steps, method.stages())
    for stage in method.stages():
        log.info("Training the stage %s.", stage)
        if stage.begin and fresh:
            stage.begin()
        steps, average = stage_steps[stage.name], WeightAverage(settings.average_steps)
        trainer = Trainer(method, stage, settings.for_stage(stage.name, steps), device, seed)
        for done, _ in enumerate(
            tracked(trainer.run(sampler, range(steps)), f"Training the {stage.name}", steps, progress), 1
        ):
            if done % _AVERAGE_EVERY_STEPS == 0 or done == steps:
                average.update(stage.parameters(), done - average.steps)
        method.load_state_dict(average.weights, strict=False)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}
