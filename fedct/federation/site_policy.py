"""What a site agrees to do, and what it lets out. No message can change it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from fedct.config import Recipe
from fedct.core.limits import require_within
from fedct.core.methods.registry import METHOD_NAMES
from fedct.errors import InputError
from fedct.federation.messages import HeldOutScores, Quality, Training
from fedct.metrics.scores import Scores
from fedct.privacy.settings import PrivacySettings
from fedct.settings import parse_settings
from fedct.workflows.score_site import SiteScores

Shared = Literal["slice_count", "round_scores", "final_scores", "calibrated_scores", "comparison_scores"]


class DeclinedError(InputError):
    """The site's settings forbid what the coordinator asks."""


@dataclass(frozen=True)
class SitePolicy:
    methods: tuple[str, ...] = METHOD_NAMES
    backbones: tuple[str, ...] = ()  # the folders and hub ids that a study may name
    min_steps: int = 10  # behind each update
    min_training_patients: int = 1
    share: tuple[Shared, ...] = get_args(Shared)
    min_patients: int = 3  # behind each score
    privacy: PrivacySettings | None = None
    waive_privacy: bool = False  # lets a site that has a ledger train without it
    evaluate_only: bool = False  # it never trains, and scores the final models on all of its patients

    def __post_init__(self) -> None:
        if not self.methods or set(self.methods) - set(METHOD_NAMES):
            raise ValueError(
                f"methods is {list(self.methods)}, but must be some of {', '.join(METHOD_NAMES)}"
            )
        require_within(1, 1e8, min_steps=self.min_steps)
        require_within(
            1, 1e6, min_patients=self.min_patients, min_training_patients=self.min_training_patients
        )

    # What the site does

    def accepted(self, recipes: Mapping[str, Mapping[str, Any]]) -> list[Recipe]:
        """The parts of a study that this site takes part in, in their order."""
        if not (wanted := [self.recipe(recipes[name]) for name in recipes if name in self.methods]):
            raise DeclinedError(
                f"The study trains {list(recipes)!r:.80}, but this site's methods are {list(self.methods)}. "
                "To take part, add one to its setting 'methods'."
            )
        return wanted

    def recipe(self, values: Mapping[str, Any]) -> Recipe:
        """A coordinator's recipe, if it is allowed. Nothing that it names has been opened yet."""
        recipe = parse_settings(Recipe, values, "The coordinator's recipe")
        if recipe.method not in self.methods:
            raise DeclinedError(
                f"The coordinator asks for {recipe.method!r:.80}, which is not in this site's methods."
            )
        backbone = recipe.model.get("backbone")
        if backbone is not None and backbone not in self.backbones:
            raise DeclinedError(
                f"The study builds on the backbone {backbone!r:.200}, which this site has not allowed. If it may "
                "read that folder or cached hub model, add it to its setting 'backbones', or use --backbone."
            )
        if recipe.training.round_steps < self.min_steps and not (self.privacy or self.evaluate_only):
            raise DeclinedError(
                f"The study asks for an update after {recipe.training.round_steps} step(s), but this site's "
                f"min_steps is {self.min_steps}. Ask the coordinator for longer rounds, or lower min_steps."
            )
        return recipe

    def privacy_for(self, max_epsilon: float | None) -> PrivacySettings | None:
        """A study's demand can only tighten the site's own settings. None also if no update can leave."""
        if self.evaluate_only:
            return None
        if max_epsilon is None:
            return self.privacy
        if self.privacy is None:
            raise DeclinedError(
                f"The study demands differential privacy, and takes at most epsilon {max_epsilon:g}. "
                "Give this site's budget with --epsilon."
            )
        return replace(
            self.privacy, study_epsilon=min(max_epsilon, self.privacy.study_epsilon or max_epsilon)
        )

    def require_whole_round(self, work: Training, recipe: Recipe) -> None:
        """Steps beyond the schedule's end have no learning rate, so they would not count towards `min_steps`."""
        if self.evaluate_only:
            raise DeclinedError("The coordinator asks for training, but this site only evaluates.")
        if work.first_step + recipe.training.round_steps > work.stage_steps:
            raise DeclinedError("The coordinator asks for steps beyond the end of its own schedule.")

    def require_steps(self, steps: int) -> None:
        if steps < self.min_steps:
            raise DeclinedError(
                f"The site's own model has had {steps} step(s), but its min_steps is {self.min_steps}."
            )

    def require_cohort(self, training_patients: int) -> None:
        if training_patients < self.min_training_patients and not self.evaluate_only:
            raise DeclinedError(
                f"{training_patients} patient(s) would train, but this site's min_training_patients is "
                f"{self.min_training_patients}. Add patients to its data, or lower that setting."
            )

    # What the site reports

    def withholds(self, kind: Shared, patients: int, left_out: int = 0) -> str | None:
        """Why scores over this many patients must stay, if they must. `left_out` more are held out."""
        if self.privacy:
            return "they are exact, and so outside its privacy guarantee."
        if kind not in self.share:
            return f"its setting 'share' leaves out {kind}."
        if patients < self.min_patients:
            advice = (
                f"To share them, add --min-patients {patients}." if patients else "Add patients to its data."
            )
            return (
                f"they cover {patients} held-out patient(s), and its minimum is {self.min_patients}. {advice}"
            )
        if 0 < left_out < self.min_patients:
            return (
                f"they leave out {left_out} held-out patient(s) on whom it calibrated, whose own scores would follow "
                "from the difference to its other means. Calibrate on one who is not held out, or add --min-patients "
                f"{left_out}."
            )
        return None

    def shared_scores(self, kind: Shared, scores: SiteScores | None) -> HeldOutScores | None:
        if scores is None or self.withholds(kind, scores.patients):
            return None
        return HeldOutScores(
            patients=scores.patients,
            window_hu=scores.window_hu,
            input=quality(scores.input),
            restored=quality(scores.restored),
        )

    def shared_count(self, training_slices: int) -> int | None:
        if self.privacy:
            return self.privacy.weight
        return training_slices if "slice_count" in self.share else None


def quality(scores: Scores) -> Quality:
    return Quality(psnr=scores.psnr, ssim=scores.ssim, rmse=scores.rmse)
