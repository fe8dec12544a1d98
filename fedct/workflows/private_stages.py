"""Train every stage of a method at one site, with differential privacy."""

import logging
import secrets
from collections import deque

import torch

from fedct.core.methods.method import Method
from fedct.core.training import TrainingSettings
from fedct.privacy.trainer import PrivateTrainer
from fedct.progress import Progress, silent, tracked
from fedct.workflows.privacy_budget import Budget, PrivacyPlan, Spent
from fedct.workflows.public_base import public_data
from fedct.workflows.site_data import SiteData

log = logging.getLogger(__name__)


def train_privately(
    method: Method,
    site: SiteData,
    settings: TrainingSettings,
    budget: Budget,
    plan: PrivacyPlan,
    device: torch.device,
    progress: Progress = silent,
) -> Spent:
    """Adapt the method in place, and charge the ledger before the caller can save it."""
    privacy, stages = budget.settings, method.stages()
    # All are made first, so that a stage that cannot be private is refused before any trains.
    trainers = [PrivateTrainer(method, stage, privacy, device) for stage in stages]
    stage_steps = settings.divided(plan.steps, stages)
    charge = budget.quote(secrets.token_hex(8), method.name, plan.noise_multiplier, sum(stage_steps.values()))
    budget.enrol(site.training)
    cohort = site.cohort(settings, method.context_slices, device, privacy)
    public = public_data(method.degradation, device, progress).sampler(
        settings, method.context_slices, device
    )
    for stage, trainer in zip(stages, trainers, strict=True):
        log.info("Training the stage %s, privately.", stage.name)
        trainer.find_directions(public, settings.batch_size)
        losses = trainer.run(cohort, plan.noise_multiplier, range(steps := stage_steps[stage.name]), steps)
        deque(tracked(losses, f"Training the {stage.name}", steps, progress), maxlen=0)
    return budget.charge(charge)
