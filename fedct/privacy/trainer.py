"""DP-SGD (Abadi et al., 2016) whose unit is the patient."""

import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from fedct.core.hardware import computing_in, fastest_precision
from fedct.core.methods.method import Method, Stage
from fedct.core.slices import Sampler, SlicePairs
from fedct.privacy import randomness
from fedct.privacy.adapter import Adapter
from fedct.privacy.directions import strongest_directions
from fedct.privacy.settings import PrivacySettings

_SLICES_PER_DIRECTION = 2
_MOMENTUM = 0.9


class Cohort(Protocol):
    def __len__(self) -> int: ...
    def batches(
        self, patients: Sequence[int], rng: torch.Generator
    ) -> Iterable[tuple[SlicePairs, list[int]]]:
        """Physical batches, each with how many of its slices, in turn, are each patient's. None is in two."""


class _Optimiser(DPOptimizer):
    def add_noise(self) -> None:
        """Opacus would take it from one of torch's generators."""
        for value in self.params:
            noise = self.noise_multiplier * self.max_grad_norm * randomness.normal(len(value))
            value.grad = (value.summed_grad.cpu().double() + noise).to(value)


class PrivateTrainer:
    """Trains the adapter of one stage in place. Nothing that it leaves in the weights depends on the cohort's size."""

    def __init__(self, method: Method, stage: Stage, settings: PrivacySettings, device: torch.device) -> None:
        self._method = method.to(device, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]
        self._settings, self._device = settings, device
        self._precision = (
            fastest_precision(device, training=True) if method.calls_its_layers else torch.float32
        )
        self.adapter = Adapter(method, stage)
        self.directions = torch.empty(0)  # (directions, adapter size), once they are found or loaded
        self.loss_unit = torch.ones((), device=device)
        # One step's change. Adam needs no mean, and so no count of patients, because it ignores the gradient's scale.
        self._change = nn.Parameter(torch.zeros(settings.directions, device=device))
        self._adam = torch.optim.Adam([self._change], betas=(_MOMENTUM, 0.99))
        self._optimiser = _Optimiser(
            self._adam,
            noise_multiplier=0,
            max_grad_norm=settings.clip_norm,
            expected_batch_size=None,
            loss_reduction="sum",
        )

    def find_directions(self, public: Sampler, batch_size: int) -> None:
        """Before the first step. `public` must hold no patient."""
        rng, parts = torch.Generator(self._device).manual_seed(0), []
        self._method.train()
        for _ in range(math.ceil(_SLICES_PER_DIRECTION * self._settings.directions / batch_size)):
            batch = public.draw(batch_size, rng)
            with computing_in(self._precision, self._device):
                parts.append(self.adapter.slice_gradients(batch, rng))
        gradients, losses = map(torch.cat, zip(*parts, strict=True))
        self.directions = strongest_directions(gradients, losses, self._settings.directions)
        self.loss_unit = losses.median().clamp(min=1e-12)

    def optimiser_state(self) -> dict[str, Tensor]:
        return self._adam.state[self._change] | {"directions": self.directions, "loss_unit": self.loss_unit}

    def load_optimiser_state(self, state: Mapping[str, Tensor]) -> None:
        own = {name: value.to(self._device, copy=True) for name, value in state.items()}
        self.directions, self.loss_unit = own.pop("directions"), own.pop("loss_unit")
        self._adam.load_state_dict(self._adam.state_dict() | {"state": {0: own}})

    def run(self, cohort: Cohort, noise_multiplier: float, steps: range, stage_steps: int) -> Iterator[float]:
        """Take these steps of the stage's schedule, yielding each one's mean loss. That is not private."""
        rng = torch.Generator(self._device).manual_seed(secrets.randbits(63))
        self._method.train()
        for step in steps:
            patients = randomness.poisson_sample(len(cohort), self._settings.sample_rate)
            loss = self.accumulate(cohort.batches(patients, rng), rng)
            rate = self._settings.learning_rate / math.sqrt(stage_steps) * (1 - step / stage_steps)
            self.step(noise_multiplier, rate)
            yield loss / max(1, len(patients))

    def patient_gradients(
        self, batch: SlicePairs, counts: list[int], rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The gradient of each patient's mean loss, (patients, directions), and that loss."""
        with computing_in(self._precision, self._device):
            gradients, losses = self.adapter.slice_gradients(batch, rng)
        gradients = gradients @ self.directions.T / self.loss_unit
        gradients, losses = (
            torch.stack([own.mean(0) for own in one.split(counts)]) for one in (gradients, losses)
        )
        # Clipping cannot bound what is not finite, and the result would show that this patient took part.
        return torch.where(gradients.norm(dim=1, keepdim=True).isfinite(), gradients, 0), losses

    def accumulate(self, batches: Iterable[tuple[SlicePairs, list[int]]], rng: torch.Generator) -> float:
        """Begin a step: clip each patient's gradient once, and add them up. Returns the sum of their losses."""
        self._change.summed_grad, total = torch.zeros_like(self._change), 0.0  # type: ignore[attr-defined]
        for batch, counts in batches:
            self._change.grad_sample, losses = self.patient_gradients(batch, counts, rng)  # type: ignore[attr-defined]
            self._optimiser.clip_and_accumulate()
            total += float(losses.sum())
        return total

    @property
    def clipped_sum(self) -> Tensor:
        return self._change.summed_grad  # type: ignore[attr-defined]

    def step(self, noise_multiplier: float, learning_rate: float) -> Tensor:
        """End a step, even one without a patient. Returns the noisy sum."""
        self._optimiser.noise_multiplier, self._adam.param_groups[0]["lr"] = noise_multiplier, learning_rate
        self._optimiser.add_noise()
        self._adam.step()
        self.adapter.apply(self._signal_share() * self._change.detach() @ self.directions)
        self._change.data.zero_()
        assert self._change.grad is not None
        return self._change.grad

    def _signal_share(self) -> Tensor:
        """How much of the momentum is not noise (James and Stein), so that too small a cohort does no harm.

        It is judged from the noisy sums alone, and so costs no privacy.
        """
        state, deviation = (
            self._adam.state[self._change],
            self._optimiser.noise_multiplier * self._settings.clip_norm,
        )
        noise = (
            deviation**2 * (1 - _MOMENTUM) / (1 + _MOMENTUM) * (1 - _MOMENTUM ** (2 * float(state["step"])))
        )
        chance = 1 + math.sqrt(2 / len(self._change))  # noise alone is often this much stronger than its mean
        return (1 - chance * noise / state["exp_avg"].square().mean().clamp(min=1e-30)).clamp(min=0)
