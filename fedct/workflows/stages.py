"""Train every stage of a method at one site, without privacy."""

import logging

import torch

from fedct.core.methods.method import Method
from fedct.core.training import Trainer, TrainingSettings, WeightAverage, fitting_data
from fedct.progress import Progress, silent, tracked
from fedct.workflows.site_data import SiteData
from fedct.workflows.team import current_team

log = logging.getLogger(__name__)

_AVERAGE_EVERY_STEPS = 10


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
    with fitting_data(device):
        sampler = site.sampler(settings, method.context_slices, device)
    stage_steps = settings.divided(settings.steps, method.stages())
    for stage in method.stages():
        log.info("Training the stage %s.", stage)
        if stage.begin and fresh:
            stage.begin()
        steps, average = stage_steps[stage.name], WeightAverage(settings.average_steps)
        trainer = Trainer(method, stage, settings.for_stage(stage.name, steps), device, seed, current_team())
        for done, _ in enumerate(
            tracked(trainer.run(sampler, range(steps)), f"Training the {stage.name}", steps, progress), 1
        ):
            if done % _AVERAGE_EVERY_STEPS == 0 or done == steps:
                average.update(stage.parameters(), done - average.steps)
        method.load_state_dict(average.weights, strict=False)
