"""A site's privacy in one study: how its budget is spread over the rounds."""

from collections.abc import Collection, Iterator
from dataclasses import asdict

import torch

from fedct.config import Recipe
from fedct.core.methods.method import Method, Stage
from fedct.errors import FedctError, InputError
from fedct.federation.messages import Privacy, Training, Welcome
from fedct.federation.site_policy import SitePolicy
from fedct.federation.site_state import SiteState
from fedct.privacy.settings import PrivacySettings
from fedct.storage.privacy_ledger import Charge, Ledgers
from fedct.workflows.privacy_budget import Budget, BudgetSpentError
from fedct.workflows.public_base import public_data
from fedct.workflows.site_data import SiteData


def require_ledgers(state: SiteState, policy: SitePolicy) -> None:
    """A site that has promised privacy goes on neither without it nor without its record."""
    ledgers = Ledgers(state.folder)
    cohorts = ledgers.cohorts()
    if not policy.privacy:
        if cohorts and not policy.waive_privacy:
            raise InputError(
                f"{state.folder.name} has a privacy ledger, and training without privacy would void its guarantee. "
                "Give --epsilon. To give the guarantee up, set waive_privacy: true in a site file."
            )
        return
    charges = sum(len(ledgers.read(cohort).charges) for cohort in cohorts)
    if not charges and any(one.is_private for one in state.sent.read()):
        raise FedctError(
            f"The privacy ledger {ledgers.path(policy.privacy.cohort)} is missing, though private updates have left "
            "this site. Restore the newest copy from a backup."
        )


def unprotected_updates(state: SiteState) -> int:
    return sum(bool(one.weights) and not one.is_private for one in state.sent.read())


class StudyPrivacy:
    def __init__(
        self, state: SiteState, policy: SitePolicy, settings: PrivacySettings, welcome: Welcome
    ) -> None:
        self.budget, self.study = Budget(state.folder, settings), welcome.study
        self._spans = [span for method, span in welcome.rounds.items() if method in policy.methods]
        self.round_steps = max(1, round(settings.steps / self._rounds_from(1)))

    def describe(self, patients: Collection[str]) -> str:
        """For a site that takes part from the first round. Writes nothing."""
        self.budget.admit(patients)
        try:
            if self.budget.spent(self.study).study_epsilon:
                return f"It goes on with a noise multiplier of {self.budget.noise_for(self.study, 1):.3g}."
            return str(self.budget.plan(self.study, len(patients), self.round_steps * self._rounds_from(1)))
        except BudgetSpentError as error:
            return f"{error} The site will only receive the final models."

    def quote(self, method: str, number: int) -> Charge:
        """For one round. Raises BudgetSpentError."""
        noise = self.budget.noise_for(self.study, self.round_steps * self._rounds_from(number))
        return self.budget.quote(self.study, method, noise, self.round_steps)

    def pay(self, charge: Charge) -> Privacy:
        return Privacy(**asdict(self.budget.charge(charge)))

    def _rounds_from(self, number: int) -> int:
        return max(1, sum(max(0, last - max(first, number) + 1) for first, last in self._spans))


class PrivateRounds:
    """Stands for the plain trainer and its sampler."""

    def __init__(
        self,
        privacy: StudyPrivacy,
        recipe: Recipe,
        method: Method,
        stage: Stage,
        data: SiteData,
        device: torch.device,
    ) -> None:
        from fedct.privacy.trainer import PrivateTrainer  # Opacus is slow to import

        settings, self._steps = privacy.budget.settings, privacy.round_steps
        self.trainer = PrivateTrainer(method, stage, settings, device)
        self._cohort = data.cohort(recipe.training, method.context_slices, device, settings)
        self._recipe, self._method, self._device = recipe, method, device

    def run(self, work: Training, charge: Charge) -> Iterator[float]:
        training, method = self._recipe.training, self._method
        if not len(self.trainer.directions):
            public = public_data(method.degradation, self._device).sampler(
                training, method.context_slices, self._device
            )
            self.trainer.find_directions(public, training.batch_size)
        first, stage_steps = (
            steps // training.round_steps * self._steps for steps in (work.first_step, work.stage_steps)
        )
        return self.trainer.run(
            self._cohort, charge.noise_multiplier, range(first, first + charge.steps), stage_steps
        )
