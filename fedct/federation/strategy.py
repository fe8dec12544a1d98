"""How the sites' weights become the next global weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

StrategyName = Literal["fedavg", "fedprox", "nesterov"]
DEFAULT_STRATEGY: StrategyName = "fedavg"

Weights = Mapping[str, Tensor]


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

    def step(self, weights: Weights, updates: Sequence[tuple[Weights, float]]) -> dict[str, Tensor]:
        """The next global weights, from the current ones and each site's (trained weights, share)."""
        total = sum(share for _, share in updates)
        result = {}
        for name, current in weights.items():
            current = current.detach()
            # Summing changes, not weights, keeps float32's precision for the small part that moved.
            change = torch.zeros_like(current)
            for trained, share in updates:
                change.add_(trained[name] - current, alpha=share / total)
            result[name] = current + self._move(name, change)
        return result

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


def build_strategy(settings: StrategySettings) -> FedAvg:
    return {"fedavg": FedAvg, "fedprox": FedProx, "nesterov": Nesterov}[settings.name](settings)
