"""A study's plan and history, as the coordinator stores them."""

from collections.abc import Collection, Iterator, Mapping
from statistics import fmean
from typing import Any, Literal

from pydantic import Field

from fedct.federation.messages import Comparison, HeldOutScores, Hex, Privacy, Quality
from fedct.federation.records import Fields, Record, Version


class MethodPlan(Fields):
    recipe: dict[str, Any]
    stages: tuple[tuple[str, int], ...]  # in order, each with its rounds
    initial_model: Hex | None = None  # the id of the model to start from

    @property
    def rounds(self) -> int:
        return sum(rounds for _, rounds in self.stages)

    def place(self, rounds_done: int) -> tuple[int, int]:
        """The index of the next round's stage, and the rounds that this stage has had."""
        for index, (_, rounds) in enumerate(self.stages):
            if rounds_done < rounds:
                return index, rounds_done
            rounds_done -= rounds
        return len(self.stages), 0


class Plan(Fields):
    """All that decides the models, with the presets filled in. It is fixed from the first round on."""

    methods: dict[str, MethodPlan]  # trained in this order
    strategy: dict[str, Any]
    seed: int

    @property
    def rounds(self) -> int:
        return sum(method.rounds for method in self.methods.values())

    def flat(self) -> dict[str, Any]:
        """Each setting under one dotted name."""
        values = {"methods": list(self.methods), "strategy": self.strategy, "seed": self.seed}
        for name, method in self.methods.items():
            recipe = {key: value for key, value in method.recipe.items() if key != "method"}
            initial = {"initial_model": method.initial_model} if method.initial_model else {}
            values[name] = {"rounds": method.rounds, **initial, **recipe}
        return dict(_dotted(values))


class Study(Record):
    version: Version = 2
    id: Hex
    plan: Plan
    given: dict[str, Any]  # the settings as the user gave them, for the next start


class Event(Record):
    """A line of the history: a finished round, a delivered model, or a site's report or comparison."""

    version: Version = 2
    kind: Literal["round", "final", "calibrated", "comparison"]
    time_s: float
    method: str
    step: int  # the rounds of this method that had shaped the scored weights
    scores: dict[str, HeldOutScores]
    sites: tuple[str, ...]  # who took part; scores that they withheld are missing above
    faults: dict[str, str] = Field(default_factory=dict)  # who was asked and did not take part, and why
    duration_s: float = 0
    capped: tuple[str, ...] = ()  # who claimed more slices than were counted
    privacy: dict[str, Privacy] = Field(default_factory=dict)  # of the sites that trained with it
    usual_size: float | None = None  # of an update, against which the next round's are judged
    comparison: Comparison | None = None


class Activity(Record):
    """What a running server tells `server status`."""

    version: Version = 2
    training: bool
    online: tuple[str, ...]
    # The rest is about the open round.
    round: int | None = None
    awaited: tuple[str, ...] = ()
    faults: dict[str, str] = Field(default_factory=dict)
    deadline_s: float | None = None  # since 1970


def figures(scores: HeldOutScores) -> dict[str, float]:
    """A site's scores by name. A report covers other patients than a round does, so its names differ."""
    if scores.calibrated is None:
        count, groups = "patients", {"": scores.restored, "input_": scores.input}
    else:
        count, groups = "report_patients", {"report_input_": scores.input}
        groups |= {"uncalibrated_": scores.restored, "calibrated_": scores.calibrated}
    values = {prefix + name: value for prefix, quality in groups.items() for name, value in quality}
    return values | {count: scores.patients}


def comparison_figures(comparison: Comparison) -> dict[str, float]:
    """A comparison as flat numbers. `fedct compare` reads them back from MLflow."""
    figures: dict[str, float] = {"patients": comparison.patients}
    figures |= dict(zip(("window_low_hu", "window_high_hu"), comparison.window_hu, strict=True))
    visitors = {f"model_of/{site}": one for site, one in comparison.visitors.items()}
    for name, one in (*comparison.scores.items(), *visitors.items()):
        figures |= {f"{name}/{score}": getattr(one, score) for score in Quality.model_fields}
        figures |= {f"{name}/margin_to_{other}": margin_db for other, margin_db in one.margins_db.items()}
    return figures


def mean_figures(sites: Collection[HeldOutScores]) -> dict[str, float]:
    """Means over the patients of all sites. Scores in different windows do not compare, so they have none."""
    if len({scores.window_hu for scores in sites}) != 1:
        return {}
    rows = [figures(scores) for scores in sites]
    patients = [row.pop("patients") for row in rows]
    return {key: fmean([row[key] for row in rows], patients) for key in rows[0]} | {"patients": sum(patients)}


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
