"""What a site would have had without the study: the same network and steps, on its own patients."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from fedct.config import Recipe, build_method, load_recipe
from fedct.core.methods.method import Method
from fedct.federation.messages import Privacy
from fedct.federation.site_state import SiteSettings, SiteState
from fedct.progress import Progress
from fedct.storage.cache import key_of
from fedct.storage.model_file import Model, load_model, save_model
from fedct.workflows.holdings import recipe_of
from fedct.workflows.privacy_budget import Budget
from fedct.workflows.public_base import public_base
from fedct.workflows.site_data import SiteData
from fedct.workflows.stages import train_stages

log = logging.getLogger(__name__)


def alone(
    state: SiteState, federated: Model, data: SiteData, device: torch.device, progress: Progress
) -> Model:
    """Trained once for each final model and set of scans. It has no privacy, so a private site's never leaves."""
    recipe = recipe_of(federated)

    def train() -> tuple[Method, dict[str, Any]]:
        log.info("Training %s on this site's patients alone, for the study's steps.", recipe.method)
        method = build_method(recipe.method, recipe.model)
        train_stages(method, data, recipe.training, device, progress=progress)
        return method, {"training_patients": data.training_patients}

    scans = key_of(*sorted(one.name for one in data.training_series))
    return _kept(_folder(state) / f"{federated.id}-{scans}.safetensors", recipe, train)


def for_travel(
    state: SiteState,
    settings: SiteSettings,
    federated: Model,
    data: SiteData,
    device: torch.device,
    progress: Progress,
) -> tuple[Model, Privacy | None]:
    """The site's own model as it may leave. A private site adapts a public base instead, and its ledger pays once."""
    recipe = recipe_of(federated)
    settings.require_cohort(data.training_patients)
    if not settings.privacy:
        settings.require_steps(recipe.training.steps)
        return alone(state, federated, data, device, progress), None
    budget = Budget(state.folder, settings.privacy)

    def train() -> tuple[Method, dict[str, Any]]:
        from fedct.workflows.private_stages import train_privately  # Opacus is slow to import

        budget.admit(data.training)
        budget.require_hope(data.training_patients)
        plan = budget.plan(
            "", data.training_patients, max(budget.settings.steps, len(federated.method.stages()))
        )
        log.info("For a model that may travel: %s", plan)
        training = replace(recipe.training, steps=load_recipe(recipe.method, recipe.preset).training.steps)
        method = public_base(replace(recipe, training=training), device, progress).method
        return method, {
            "privacy": asdict(train_privately(method, data, training, budget, plan, device, progress))
        }

    model = _kept(_folder(state) / f"{federated.id}-private.safetensors", recipe, train)
    return model, Privacy(**model.provenance["privacy"])


def _folder(state: SiteState) -> Path:
    return state.folder.path / "models" / "alone"


def _kept(path: Path, recipe: Recipe, train: Callable[[], tuple[Method, dict[str, Any]]]) -> Model:
    if not path.exists():
        method, facts = train()
        save_model(path, method, {"preset": recipe.preset, "training": asdict(recipe.training)} | facts)
    return load_model(path)
