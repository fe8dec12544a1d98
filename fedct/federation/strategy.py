"""How the sites' changes become the next global weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from fedct.federation.weights import unflatten

StrategyName = Literal["fedavg", "fedprox", "nesterov", "median"]
DEFAULT_STRATEGY: StrategyName = "median"

_BLOCK_VALUES = 1 << 20  # read at a time, from all sites together


class Change(Protocol):
    """A site's flat change to the weights, which may lie on disk."""

    def __getitem__(self, span: slice, /) -> Tensor: ...


Updates = Sequence[tuple[Change, float]]
"""Each site's change and share, in a fixed order, so that the sum is repeatable."""


@dataclass(frozen=True)
class StrategySettings:
    name: StrategyName = DEFAULT_STRATEGY
    proximal_weight: float = 0.01  # fedprox: mu, the pull of local training towards the global weights
    learning_rate: float = 1.0  # nesterov: the server's step, in units of the sites' mean change
    momentum: float = 0.5  # nesterov

    def __post_init__(self) -> None:
        if not 0 <= self.proximal_weight < math.inf:
            raise ValueError(f"proximal_weight is {self.proximal_weight}, but must be 0 or more")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate is {self.learning_rate}, but must be above 0")
        if not 0 <= self.momentum < 1:
            raise ValueError(f"momentum is {self.momentum}, but must be at least 0 and below 1")


class FedAvg:
    """The weighted mean of the sites' weights (McMahan et al., 2017)."""

    def __init__(self, settings: StrategySettings) -> None:
        self.settings = settings
        self.state: dict[str, Tensor] = {}  # all that a checkpoint must keep

    @property
    def proximal_weight(self) -> float:
        """What the sites pass to `Trainer.run`."""
        return 0.0

    def step(self, weights: Mapping[str, Tensor], updates: Updates) -> dict[str, Tensor]:
        """The next global weights. Its memory does not depend on the number of sites."""
        combined = torch.empty(sum(value.numel() for value in weights.values()))
        shares, block = [share for _, share in updates], max(_BLOCK_VALUES // len(updates), 10_000)
        for start in range(0, len(combined), block):
            span = slice(start, start + block)
            combined[span] = self._combine(torch.stack([one[span].float() for one, _ in updates]), shares)
        changes = unflatten(combined, weights)
        return {name: value.detach() + self._move(name, changes[name]) for name, value in weights.items()}

    def _combine(self, changes: Tensor, shares: Sequence[float]) -> Tensor:
        """(sites, N) to (N,). Site by site, so that the result does not depend on the number of threads."""
        mean, total = torch.zeros_like(changes[0]), sum(shares)
        for change, share in zip(changes, shares, strict=True):
            mean += change * (share / total)
        return mean

    def _move(self, name: str, change: Tensor) -> Tensor:
        return change


class FedProx(FedAvg):
    """FedAvg whose sites add mu/2 * |w - w_global|^2 to their loss (Li et al., 2020)."""

    @property
    def proximal_weight(self) -> float:
        return self.settings.proximal_weight


class Nesterov(FedAvg):
    """SGD with Nesterov momentum at the server, on the sites' mean change as the negative gradient."""

    def _move(self, name: str, change: Tensor) -> Tensor:
        momentum = self.settings.momentum
        self.state[name] = velocity = change + momentum * self.state.get(name, 0.0)
        return self.settings.learning_rate * (change + momentum * velocity)


class Median(FedAvg):
    """Each weight's median change, with one vote a site (Yin et al., 2018).

    While most sites are sound, every weight moves within the range of what they propose.
    """

    def _combine(self, changes: Tensor, shares: Sequence[float]) -> Tensor:
        if len(changes) < 3:  # nobody can be outvoted
            return super()._combine(changes, shares)
        ordered = torch.from_numpy(np.sort(changes.numpy(), axis=0))  # several times as fast as torch's
        return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def build_strategy(settings: StrategySettings) -> FedAvg:
    kinds = {"fedavg": FedAvg, "fedprox": FedProx, "nesterov": Nesterov, "median": Median}
    return kinds[settings.name](settings)
