"""The one training loop, for a site on its own and for each round of a study."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from fedct.core.gradients import Gradients, Team
from fedct.core.limits import require_within
from fedct.core.methods.method import Method, Stage
from fedct.core.optimiser import Optimiser
from fedct.core.portions import must_fit
from fedct.core.slices import Sampler, SlicePairs
from fedct.errors import FedctError

_CHECK_EVERY_STEPS = 10


@dataclass(frozen=True)
class StageSettings:
    share: float = 1.0  # of the steps, relative to the other stages'
    learning_rate: float | None = None  # in place of the general one

    def __post_init__(self) -> None:
        require_within(1e-3, 1e6, share=self.share)
        require_within(1e-8, 1, learning_rate=self.learning_rate)


@dataclass(frozen=True)
class TrainingSettings:
    steps: int  # of all stages together, at one site
    round_steps: int  # between two aggregations of a study
    batch_size: int
    patch_px: int
    learning_rate: float  # the peak: a linear rise leads to it, and a cosine down to zero
    average_steps: int  # the final weights average over about this many steps; 0 keeps the last ones
    optimiser: Literal["muon", "adam"] = "muon"
    other_dose_share: float = 0.5  # of patches at a random dose, from half the site's to the full dose
    other_kernel_share: float = 0.5  # of patches sharpened or softened at random
    stages: dict[str, StageSettings] = field(default_factory=dict)
    own_noise_weight: float = 1.0  # in a relative loss; less makes a model more careful of nearly clean scans
    reference_noise_hu: float = 0.0  # a cleaner reference gets noise up to a random level below this

    def __post_init__(self) -> None:
        require_within(1, 1e8, steps=self.steps, round_steps=self.round_steps)
        require_within(1, 1024, batch_size=self.batch_size)
        require_within(16, 1024, patch_px=self.patch_px)
        if self.patch_px % 8:
            raise ValueError(f"patch_px is {self.patch_px}, but must be a multiple of 8")
        require_within(1e-8, 1, learning_rate=self.learning_rate)
        require_within(0, 1, own_noise_weight=self.own_noise_weight)
        require_within(0, 100, reference_noise_hu=self.reference_noise_hu)
        require_within(0, 1e6, average_steps=self.average_steps)
        require_within(
            0, 1, other_dose_share=self.other_dose_share, other_kernel_share=self.other_kernel_share
        )

    def divided(self, total: int, stages: Sequence[Stage]) -> dict[str, int]:
        """Deal steps or rounds out to the stages by their shares. Each gets at least one."""
        shares = {stage.name: self.stages.get(stage.name, StageSettings()).share for stage in stages}
        counts = {name: max(1, round(total * share / sum(shares.values()))) for name, share in shares.items()}
        largest = max(shares, key=shares.__getitem__)
        return counts | {largest: max(1, counts[largest] + total - sum(counts.values()))}

    def for_stage(self, name: str, steps: int) -> TrainingSettings:
        rate = self.stages.get(name, StageSettings()).learning_rate
        return replace(self, steps=steps, learning_rate=rate or self.learning_rate)

    def reach(self, first_step: int) -> float:
        """The sum of a round's learning rates: about how far a weight can move in it."""
        return sum(map(self.rate_at, range(first_step, first_step + self.round_steps)))

    def rate_at(self, step: int) -> float:
        rise = min(1.0, (step + 1) / min(100, 0.1 * self.steps))
        return self.learning_rate * rise * (1 + math.cos(math.pi * min(1.0, step / self.steps))) / 2


def fitting_data(device: torch.device) -> AbstractContextManager[None]:
    """Around what a split batch does not make smaller."""
    advice = "lower data.memory_mb or training.batch_size, or choose another device"
    return must_fit("The training data", device, advice)


class Trainer:
    """Trains one stage of a method in place. The optimisers' state lasts from one call to the next."""

    def __init__(
        self,
        method: Method,
        stage: Stage,
        settings: TrainingSettings,
        device: torch.device,
        seed: int,
        team: Team | None = None,
    ) -> None:
        self._gradients = Gradients(method, stage, device, settings.steps)
        self._method, self._stage, self._settings, self._seed, self._team = (
            method,
            stage,
            settings,
            seed,
            team,
        )
        self._rng = torch.Generator(device)
        self._optimisers = [
            Optimiser(objective.parameters.values(), self._gradients.precision, settings.optimiser == "muon")
            for objective in stage.objectives
        ]

    def optimiser_state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": tensor
            for index, optimiser in enumerate(self._optimisers)
            for name, tensor in optimiser.state().items()
        }

    def load_optimiser_state(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            index, name = key.split("/", 1)
            self._optimisers[int(index)].load_state({name: tensor})

    def run(self, sampler: Sampler, steps: range, proximal_weight: float = 0.0) -> Iterator[Tensor]:
        """Take these steps of the schedule, yielding each one's loss (left on the device, so as not to wait).

        `proximal_weight` is FedProx's mu: it pulls towards the weights that this call began with.
        """
        anchors = {name: value.detach().clone() for name, value in self._stage.parameters().items()}
        # A repeated or resumed round draws the same patches.
        self._rng.manual_seed(hash((self._seed, steps.start)) % 2**63)
        self._method.train()
        if self._team:
            self._team.begin(self._gradients)
        for step in steps:
            with fitting_data(self._rng.device):
                batch = sampler.draw(self._settings.batch_size, self._rng)
                losses = [
                    self._step(objective, batch, step, anchors, proximal_weight)
                    for objective in range(len(self._optimisers))
                ]
            if (step % _CHECK_EVERY_STEPS == 0 or step == steps[-1]) and not losses[0].isfinite():
                raise FedctError(f"Training diverged by step {step}. Lower training.learning_rate.")
            yield losses[0]
        self._gradients.release()

    def _step(
        self,
        objective: int,
        batch: SlicePairs,
        step: int,
        anchors: Mapping[str, Tensor],
        proximal_weight: float,
    ) -> Tensor:
        if self._team:
            gradient = self._team.gradient(self._gradients, objective, batch, self._rng, step)
        else:
            gradient = self._gradients.of(objective, batch, self._rng, step, range(len(batch.degraded_hu)))
        parameters = self._stage.objectives[objective].parameters
        for (name, value), grad in zip(parameters.items(), gradient.values, strict=True):
            value.grad = grad
            if proximal_weight and grad is not None:
                grad.add_(value.detach() - anchors[name], alpha=proximal_weight)
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0, foreach=True)
        self._optimisers[objective].step(self._settings.rate_at(step))
        return gradient.loss


class WeightAverage:
    """An exponential moving average of weights, which forgets its start quickly in a short run."""

    def __init__(self, horizon_steps: int) -> None:
        self.horizon_steps = horizon_steps
        self.steps = 0
        self.weights: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self, weights: Mapping[str, Tensor], steps: int) -> None:
        """Take in the weights as they are `steps` steps after the last update."""
        horizon = min(self.horizon_steps, self.steps / 10)
        share = 1 - math.exp(-steps / horizon) if horizon else 1.0
        self.weights = {name: self.weights.get(name, new).lerp(new, share) for name, new in weights.items()}
        self.steps += steps
