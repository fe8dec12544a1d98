"""The gradient of a batch, whole or added up from parts: one after another, or on several devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from fedct.core.hardware import computing_in, fastest_precision
from fedct.core.methods.method import Method, Objective, Stage
from fedct.core.portions import Portions, must_fit
from fedct.core.replay import WARM_UP_CALLS, Replay
from fedct.core.shortcuts import Shortcut, Shortcuts, compiled, nearly_equal
from fedct.core.slices import SlicePairs

_COMPILED_FROM_STEPS = 10_000
# A new network's last layer is zero, so its first gradients would prove nothing about the other layers.
_PLAIN_STEPS = 50
_ADVICE = "lower training.patch_px or data.memory_mb, or choose another device"


@dataclass(frozen=True)
class Gradient:
    """Of some slices' share of a batch's mean loss."""

    loss: Tensor
    values: Sequence[Tensor | None]  # by parameter; None where the loss does not depend on it

    def __add__(self, other: Gradient) -> Gradient:
        pairs = zip(self.values, other.values, strict=True)
        return Gradient(
            self.loss + other.loss, [a if b is None else b if a is None else a + b for a, b in pairs]
        )

    def agrees_with(self, other: Gradient) -> bool:
        return nearly_equal(self.values, other.values) and nearly_equal([self.loss], [other.loss])


def shortcuts_for(device: torch.device, steps: int) -> list[Shortcut]:
    return [compiled(_PLAIN_STEPS)] if device.type == "cuda" and steps >= _COMPILED_FROM_STEPS else []


class Gradients:
    """Computes them for one stage on one device, to which it moves the method. `steps` is the job's length."""

    def __init__(self, method: Method, stage: Stage, device: torch.device, steps: int) -> None:
        with must_fit("The model", device, "or choose another device"):
            method.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        method.requires_grad_(False)
        for value in stage.parameters().values():
            value.requires_grad_()
        self.method, self.stage, self.device, self.steps = method, stage, device, steps
        self.precision = fastest_precision(device, training=True)
        self._portions = Portions(device, _ADVICE)
        offered = shortcuts_for(device, steps)
        self._shortcuts = Shortcuts(method, offered)
        # What is recorded stays as it is, so each shortcut has its trial first.
        self._replay = Replay(max((one.after_batches for one in offered), default=0) + WARM_UP_CALLS)
        self._state = [*method.parameters(), *method.buffers()]
        self._rng = torch.Generator(device)  # a recording is tied to one
        self._part_size = 0

    def of(self, objective: int, batch: SlicePairs, rng: torch.Generator, step: int, rows: range) -> Gradient:
        """What these rows add to the batch's gradient.

        A whole batch draws on `rng`. A part leaves that as it is, and draws by its seed, the step and its place.
        """
        chosen, whole, state = self.stage.objectives[objective], len(batch.degraded_hu), rng.get_state()
        shape = batch.degraded_hu[rows.start : rows.stop].shape

        def backward(*values: Tensor) -> list[Tensor | None]:
            return self._backward(chosen, type(batch)(*values), whole)

        def of_part(part: range) -> Gradient:
            if len(part) == whole:
                self._rng.set_state(state)
            else:
                self._rng.manual_seed(hash((rng.initial_seed(), step, objective, part.start)) % 2**63)
            inputs = [value[part.start : part.stop] for value in vars(batch).values()]
            loss, *values = (
                self._replay.run((objective, whole), backward, inputs, state=self._state, rng=self._rng)
                if self.method.replayable
                else backward(*inputs)
            )
            assert loss is not None
            return Gradient(loss, values)

        def in_parts_of(size: int) -> Gradient:
            if size != self._part_size:  # after running out of memory, most likely
                self.release()
                self._part_size = size
            parts = (rows[start : start + size] for start in range(0, len(rows), size))
            gradients = (
                self._shortcuts.run(
                    (objective, len(part), shape[1:]), partial(of_part, part), Gradient.agrees_with
                )
                for part in parts
            )
            total = sum(gradients, next(gradients))
            if size == whole:
                rng.set_state(self._rng.get_state())
            return total

        if not rows:
            return Gradient(torch.zeros((), device=self.device), [None] * len(chosen.parameters))
        return self._portions.fitted(shape, in_parts_of)

    def release(self) -> None:
        """Give the device's memory back, for scoring."""
        self._replay.release()

    def _backward(self, objective: Objective, batch: SlicePairs, whole: int) -> list[Tensor | None]:
        """The loss, then its gradient by parameter."""
        parameters = list(objective.parameters.values())
        for value in parameters:
            value.grad = None
        with computing_in(self.precision, self.device):
            loss = objective.loss(batch, self._rng).mean() * (len(batch.degraded_hu) / whole)
        with computing_in(torch.float32, self.device):  # for cuDNN's tuning; autocast must be off here
            loss.backward(inputs=parameters)
        return [loss.detach(), *(value.grad for value in parameters)]


class Team(Protocol):
    """Other devices, which each take some rows of every batch."""

    def begin(self, own: Gradients) -> None:
        """Give them the method as it is now."""

    def gradient(
        self, own: Gradients, objective: int, batch: SlicePairs, rng: torch.Generator, step: int
    ) -> Gradient:
        """Of the whole batch."""
