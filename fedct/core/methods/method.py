"""The interface between a restoration method and everything that trains, calibrates or applies it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedct.core.protocol import Degradation
from fedct.core.slices import SlicePairs

ONLY_IF_SET = {"only_if_set": True}
"""For a setting that came after the first release. Left out of files at its default, it changes no model's id."""

Alignment = dict[str, tuple[float, ...]]
"""A site's own adjustments to a model. Only its method knows what they mean."""
Restore = Callable[[Tensor, Alignment], Tensor]
"""From a lone (H, W) slice to its candidates, exactly as denoising will compute them."""


@dataclass(frozen=True)
class Aligned:
    alignment: Alignment  # empty if nothing helped
    loss_before: float | None  # in HU, on what was not fitted
    loss_after: float | None
    notes: tuple[str, ...]  # what was kept, for the user


@dataclass(frozen=True)
class Objective:
    """A loss and the tensors that it trains, with an optimiser of their own."""

    parameters: dict[str, nn.Parameter]
    loss: Callable[[SlicePairs, torch.Generator], Tensor]
    """One loss per slice, shape (B,). Slices never mix, so gradients can be clipped per patient."""


@dataclass(frozen=True)
class Stage:
    """A phase of training. Its objectives take turns on each batch; the first one's loss is reported."""

    name: str
    objectives: tuple[Objective, ...]
    adapters: bool = False  # it trains adapters alone, whose plain mean is the mean of the merged weights
    begin: Callable[[], None] | None = None  # starts its tensors from what earlier stages learnt

    def __str__(self) -> str:
        count = sum(value.numel() for value in self.parameters().values())
        return f"{self.name} ({count:,} {'adapter' if self.adapters else 'dense'} weights, {4 * count / 1e6:.3g} MB)"

    def parameters(self) -> dict[str, nn.Parameter]:
        """What this stage changes, and so what a federated round exchanges."""
        return {name: value for objective in self.objectives for name, value in objective.parameters.items()}


class Method(nn.Module, ABC):
    """Images come and go as float32 HU without padding; any scaling is the method's own affair."""

    name: ClassVar[str]
    settings_type: ClassVar[type]
    degradation: ClassVar[Degradation] = "low_dose"  # what it undoes, and so what it trains on

    settings: Any  # a frozen dataclass that describes the model fully
    context_slices: int  # neighbours needed on each side
    hu_range: tuple[float, float]  # values outside it pass through unchanged
    calls_its_layers = True  # also in 16 bits, so that hooks on them see all that it computes
    replayable = False  # its losses launch the same kernels for every batch of a size, as a CUDA graph needs

    @abstractmethod
    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings

    @abstractmethod
    def stages(self) -> tuple[Stage, ...]:
        """The phases of training, in order."""

    @abstractmethod
    def schedule(self, steps: int | None = None) -> tuple[int, ...]:
        """The time steps that sampling visits: this many, or the model's default."""

    @abstractmethod
    def candidates(
        self, degraded_hu: Tensor, schedule: tuple[int, ...], alignment: Alignment | None = None
    ) -> Tensor:
        """Map (B, 2 * context_slices + 1, H, W) to estimates (B, K, H, W) of the middle slice.

        The first is the input itself and the last is the default result. Calibration blends them.
        """

    def align(
        self, degraded_hu: Tensor, reference_hu: Tensor, paired: bool, pixel_mm: float, restore: Restore
    ) -> Aligned:
        """Fit an alignment on one (H, W) slice. A method for cone-beam scans must offer this."""
        raise NotImplementedError

    def learned_state(self) -> dict[str, Tensor]:
        """What a model file holds: everything by default, never a frozen pretrained backbone."""
        return self.state_dict()

    def load_learned_state(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `learned_state`. Raises ValueError unless names and shapes all agree."""
        own = self.learned_state()
        for name in sorted(own.keys() | state.keys()):
            found, expected = (tuple(side[name].shape) if name in side else "absent" for side in (state, own))
            if found != expected:
                raise ValueError(f"tensor {name} is {found}, expected {expected}")
            if not state[name].isfinite().all():
                raise ValueError(f"tensor {name} holds values that are not finite")
        self.load_state_dict(state, strict=False)
