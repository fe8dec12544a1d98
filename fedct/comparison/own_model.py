"""What a site would have had without the study: the same start, network and steps, on its own patients."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from fedct.comparison.travel import Travel
from fedct.config import Recipe, build_method
from fedct.core.methods.method import Method
from fedct.federation.messages import Privacy
from fedct.federation.site_state import SiteSettings
from fedct.presence import is_present
from fedct.progress import Progress
from fedct.storage.cache import key_of
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import Model, load_model, save_model
from fedct.workflows.holdings import recipe_of
from fedct.workflows.privacy_budget import Budget
from fedct.workflows.public_base import at_preset_length, public_base
from fedct.workflows.site_data import SiteData
from fedct.workflows.stages import train_stages

log = logging.getLogger(__name__)

_Train = Callable[[Recipe, Method | None], tuple[Method, dict[str, Any]]]


@dataclass(frozen=True)
class OwnModel:
    site: SiteFolder
    federated: Model
    data: SiteData
    travel: Travel
    device: torch.device
    progress: Progress

    def alone(self) -> Model:
        """Trained once for each final model and set of scans. It has no privacy, so a private site's never leaves."""

        def train(recipe: Recipe, initial: Method | None) -> tuple[Method, dict[str, Any]]:
            log.info("Training %s on this site's patients alone, as the study did.", recipe.method)
            method = initial or build_method(recipe.method, recipe.model)
            train_stages(method, self.data, recipe.training, self.device, 0, self.progress, fresh=not initial)
            return method, {"training_patients": self.data.training_patients}

        return self._kept(key_of(*sorted(one.name for one in self.data.training_series)), train)

    def for_travel(self, settings: SiteSettings, max_epsilon: float | None) -> tuple[Model, Privacy | None]:
        """As it may leave. A private site adapts the study's start, or a public base, and its ledger pays once."""
        data, privacy = self.data, settings.privacy_for(max_epsilon)
        settings.require_cohort(data.training_patients)
        if not privacy:
            settings.require_steps(recipe_of(self.federated).training.steps)
            return self.alone(), None

        def train(recipe: Recipe, initial: Method | None) -> tuple[Method, dict[str, Any]]:
            from fedct.workflows.private_stages import train_privately  # Opacus is slow to import

            budget = Budget(self.site, privacy)
            plan = budget.plan_alone(data.training, len(self.federated.method.stages()))
            log.info("For a model that may travel: %s", plan)
            recipe = at_preset_length(recipe)
            method = initial or public_base(recipe, self.device, self.progress).method
            spent = train_privately(method, data, recipe.training, budget, plan, self.device, self.progress)
            return method, {"privacy": asdict(spent)}

        model = self._kept("private", train)
        return model, Privacy(**model.provenance["privacy"])

    def _kept(self, name: str, train: _Train) -> Model:
        path = self.site.path / "models" / "alone" / f"{self.federated.id}-{name}.safetensors"
        if not is_present(path):
            # From random weights, joining would get the credit for what the study's first model already knew.
            recipe, initial = recipe_of(self.federated), self.federated.provenance.get("initial_model")
            method, facts = train(recipe, self.travel.initial_model() if initial else None)
            facts |= {"preset": recipe.preset, "training": asdict(recipe.training), "initial_model": initial}
            save_model(path, method, facts)
        return load_model(path)
