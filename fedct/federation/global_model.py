"""The model that a study trains, from round to round and across restarts."""

from dataclasses import replace
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from fedct.config import Recipe, build_method
from fedct.core.methods.method import Stage
from fedct.core.training import WeightAverage
from fedct.errors import InputError
from fedct.federation.strategy import StrategySettings, Updates, build_strategy
from fedct.federation.study import Event, Plan
from fedct.presence import is_present
from fedct.settings import parse_settings
from fedct.storage.atomic_write import write_file
from fedct.storage.model_file import load_model


class GlobalModel:
    """One method, taken through its stages in order."""

    def __init__(self, plan: Plan, name: str, initial: Path | None = None) -> None:
        """`initial` is the model to start from."""
        self.plan = plan.methods[name]
        self.recipe = parse_settings(Recipe, self.plan.recipe, "The study's recipe")
        self.method = (
            load_model(initial).method if initial else build_method(name, self.recipe.model, plan.seed)
        )
        self.rounds_done, self._fresh = 0, initial is None
        self._strategy_settings = parse_settings(StrategySettings, plan.strategy, "The study's strategy")
        self._begin_stage()

    @property
    def stage_index(self) -> int:
        return self.plan.place(self.rounds_done)[0]

    @property
    def stage(self) -> Stage:
        return self.method.stages()[self.stage_index]

    @property
    def first_step(self) -> int:
        """Where the next round begins in its stage's schedule."""
        return self.plan.place(self.rounds_done)[1] * self.recipe.training.round_steps

    @property
    def stage_steps(self) -> int:
        return self.plan.stages[self.stage_index][1] * self.recipe.training.round_steps

    @property
    def reach(self) -> float:
        return self.recipe.training.for_stage(self.stage.name, self.stage_steps).reach(self.first_step)

    @torch.no_grad()
    def advance(self, updates: Updates) -> None:
        """Finish a round. A stage ends on the average of its recent weights."""
        parameters = self.stage.parameters()
        weights = (
            self.strategy.step(parameters, updates)
            if updates
            else {k: v.clone() for k, v in parameters.items()}
        )
        self._average.update(weights, self.recipe.training.round_steps)
        self.rounds_done += 1
        if self.first_step == 0:
            weights = self._average.weights
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
        if self.first_step == 0 and self.rounds_done < self.plan.rounds:
            self._begin_stage()

    def save(self, path: Path, event: Event) -> None:
        """One file holds the state and its round's line of history, so a crash cannot part them."""
        groups = {
            "model": self.method.learned_state(),
            "strategy": self.strategy.state,
            "average": self._average.weights,
        }
        tensors = {f"{group}/{name}": t.contiguous() for group in groups for name, t in groups[group].items()}
        write_file(path, safetensors.torch.save(tensors, {"fedct": event.encode().decode()}), replace=True)

    def restore(self, path: Path) -> Event | None:
        """Go on from the checkpoint, if there is one of this method, and return its round."""
        if not is_present(path):
            return None
        groups: dict[str, dict[str, torch.Tensor]] = {"model": {}, "strategy": {}, "average": {}}
        try:
            with safetensors.safe_open(path, "pt") as file:
                event = Event.decode((file.metadata() or {})["fedct"], path)
                if event.method != self.recipe.method:
                    return None
                for key in file.keys():  # noqa: SIM118
                    group, name = key.split("/", 1)
                    groups[group][name] = file.get_tensor(key).clone()
            self.method.load_learned_state(groups["model"])
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise InputError(
                f"{path} is damaged ({error}). Restore it, or begin another study with --new."
            ) from None
        self.rounds_done = event.step + 1
        if self.rounds_done < self.plan.rounds:
            self._reset_optimiser()
        self.strategy.state = groups["strategy"]
        self._average.weights, self._average.steps = groups["average"], self.first_step
        return event

    def _begin_stage(self) -> None:
        if self.stage.begin and self._fresh:
            self.stage.begin()
        self._reset_optimiser()

    def _reset_optimiser(self) -> None:
        settings = self._strategy_settings
        if self.stage.adapters and settings.name in ("nesterov", "median"):
            settings = replace(settings, name="fedavg")  # adapters are promised the exact mean
        self.strategy = build_strategy(settings)
        self._average = WeightAverage(self.recipe.training.average_steps)
