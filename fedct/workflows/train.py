"""Train at one site, without a server."""

import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fedct.config import DEFAULT_PRESET, Recipe, build_method, load_recipe
from fedct.core.hardware import choose_devices
from fedct.core.methods.registry import DEFAULT_METHOD
from fedct.errors import InputError
from fedct.privacy.settings import in_section
from fedct.progress import Progress, silent
from fedct.settings import parse_settings, read_settings
from fedct.storage.atomic_write import require_unused
from fedct.storage.model_file import Model, load_model, save_model
from fedct.workflows.holdings import own_site
from fedct.workflows.plan_privacy import privacy_settings
from fedct.workflows.privacy_budget import Budget, Spent
from fedct.workflows.public_base import public_base
from fedct.workflows.score_site import SiteScores, score_model
from fedct.workflows.site_data import DataSettings, load_site_data
from fedct.workflows.stages import train_stages
from fedct.workflows.team import training_on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainSettings:
    """What `--config` may hold. `model` and `training` replace single settings of the preset."""

    method: str | None = None
    preset: str | None = None
    seed: int = 0
    model: dict[str, Any] | None = None
    training: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    privacy: dict[str, Any] | None = None
    credits: tuple[str, ...] = ()  # for public data, on the model's card


@dataclass(frozen=True)
class Trained:
    model: Path
    steps: int
    training_s: float
    scores: SiteScores | None  # on the held-out patients, if there are any
    privacy: Spent | None = None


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
    epsilon: float | None = None,
    site: str | None = None,
    cohort: str | None = None,
    config: Path | str | Mapping[str, Any] | None = None,
    device: str = "auto",
    progress: Progress = silent,
) -> Trained:
    """Train a model on the scans in `data`. Arguments outrank `config`, a YAML file or its content.

    With `epsilon`, it adapts `init` or else a base from generated patients, and the site's ledger pays.
    """
    require_unused(Path(output))
    source = str(config) if isinstance(config, Path | str) else "The settings"
    values = read_settings(Path(config)) if isinstance(config, Path | str) else config or {}
    settings = parse_settings(TrainSettings, in_section(values, source), source)
    settings = replace(settings, **_given(method=method, preset=preset, seed=seed))
    data_settings = parse_settings(
        DataSettings, (settings.data or {}) | _given(dose_fraction=dose_fraction), source
    )

    privacy = privacy_settings(settings.privacy, source, epsilon=epsilon, cohort=cohort)
    if privacy and steps is not None:  # the preset's steps are then the base's
        privacy, steps = privacy_settings(asdict(privacy), source, steps=steps), None
    if site and not privacy:
        raise InputError("--site names the ledger for --epsilon. Add that, or leave --site out.")
    folder = own_site(site) if privacy else None
    budget = Budget(folder, privacy) if folder and privacy else None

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
    devices = choose_devices(device)
    chosen_device = devices[0]
    scans = load_site_data(
        Path(data),
        data_settings,
        model.degradation,
        # A patient who is held out here must not be one whom the site's studies have trained on, or will.
        split_file=folder.split if folder else None,
        private=budget is not None,
        device=chosen_device,
        progress=progress,
    )
    provenance: dict[str, Any] = {
        "preset": recipe.preset,
        "training": asdict(recipe.training),
        "dose_fraction": data_settings.dose_fraction,
    }
    if budget:
        plan = budget.plan_alone(scans.training, len(model.stages()))
        log.info("%s", plan)
        start = _private_start(start, recipe, chosen_device, progress)
        model, began_s, steps = start.method, time.monotonic(), plan.steps
        from fedct.workflows.private_stages import train_privately  # Opacus is slow to import

        with training_on(devices, private=True):
            spent = train_privately(model, scans, recipe.training, budget, plan, chosen_device, progress)
        provenance["privacy"] = asdict(spent) | {"steps": steps, "noise_multiplier": plan.noise_multiplier}
    else:
        spent, began_s, steps = None, time.monotonic(), recipe.training.steps
        with training_on(devices):
            train_stages(
                model, scans, recipe.training, chosen_device, settings.seed, progress, fresh=start is None
            )
        provenance |= {"seed": settings.seed, "training_patients": scans.training_patients}
    training_s = time.monotonic() - began_s
    provenance["initial_model"] = start.id if start else None
    if credits := [*settings.credits, *(start.provenance.get("credits", ()) if start else ())]:
        provenance["credits"] = credits
    scores = None
    try:
        scores = score_model(model, scans.held_out, chosen_device)
    finally:  # the training must not be lost for its scores
        shown = {"scores": asdict(scores)} if scores and not budget else {}
        save_model(Path(output), model, provenance | shown)
    return Trained(Path(output), steps, training_s, scores, spent)


def _private_start(given: Model | None, recipe: Recipe, device: torch.device, progress: Progress) -> Model:
    if given and not given.provenance.get("public"):
        log.warning(
            "Epsilon does not cover what the initial model has learnt. It must not have seen these patients."
        )
    return given or public_base(recipe, device, progress)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}
