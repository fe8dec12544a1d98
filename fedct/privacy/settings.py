"""What a site chooses about its privacy. Nothing in it may be derived from the data: all of it is public."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedct.core.limits import require_within
from fedct.errors import InputError

UNIT = "patient"
_SHORT_FORMS = ("epsilon", "delta", "cohort")


@dataclass(frozen=True)
class PrivacySettings:
    epsilon: float  # the cohort's budget, for all that ever trains on it
    delta: float = 1e-5
    cohort: str = "default"  # names the ledger
    study_epsilon: float | None = None  # the most that one study or training may take of the budget
    steps: int = 100  # of one study or training, over all of its methods and stages
    sample_rate: float = 0.2  # each patient's chance to be in a step
    noise_multiplier: float | None = None  # in place of the planned one
    directions: int = 128  # in which the adapter moves
    clip_norm: float = 1.0
    learning_rate: float = (
        0.04  # over the root of a stage's steps, so that noise adds up to the same in any number
    )
    patient_slices: int = 2  # drawn anew from all of a patient's series, in each step that the patient is in
    physical_batch: int = 32  # slices that are in memory at a time
    weight: int | None = None  # stands for the count of training slices in a study's mean

    def __post_init__(self) -> None:
        require_within(1e-3, 1e4, epsilon=self.epsilon, study_epsilon=self.study_epsilon)
        require_within(1e-12, 1e-2, delta=self.delta)
        require_within(1, 1e6, steps=self.steps)
        require_within(1e-4, 1, sample_rate=self.sample_rate)
        require_within(0.1, 1e4, noise_multiplier=self.noise_multiplier)
        require_within(1e-4, 1e3, clip_norm=self.clip_norm)
        require_within(1e-4, 1, learning_rate=self.learning_rate)
        require_within(1, 1024, physical_batch=self.physical_batch, directions=self.directions)
        require_within(1, self.physical_batch, patient_slices=self.patient_slices)
        require_within(1, 1e9, weight=self.weight)
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,62}", self.cohort):
            raise ValueError(
                f"cohort is {self.cohort!r}, but must be up to 63 small letters, digits, '-' or '_'"
            )


def in_section(values: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Settings whose `epsilon`, `delta` and `cohort`, which may stand at the top, are all in the section `privacy`."""
    short = {name: values[name] for name in _SHORT_FORMS if name in values}
    if not isinstance(section := values.get("privacy", {}), Mapping):  # an empty one must not mean no privacy
        raise InputError(
            f"{source}: privacy must hold settings, such as 'epsilon: 8'. Add them, or remove it."
        )
    if twice := short.keys() & section.keys():
        raise InputError(f"{source}: {min(twice)} is set both at the top and under privacy. Remove one.")
    rest = {name: value for name, value in values.items() if name not in short}
    return rest | ({"privacy": {**section, **short}} if short else {})
