"""Plans noise against a cohort's ledger, and charges it."""

import math
import secrets
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from fedct.errors import FedctError, InputError
from fedct.privacy.accounting import MOST_NOISE, Steps, epsilon_of, least_noise
from fedct.privacy.settings import UNIT, PrivacySettings
from fedct.storage.home import SiteFolder
from fedct.storage.privacy_ledger import Charge, Entries, Ledgers

_FAIR_SIGNAL = 25.0  # below this, measured gains are small or none
_NEARLY_ALL = 0.99


class BudgetSpentError(FedctError):
    pass


@dataclass(frozen=True)
class Spent:
    epsilon: float  # by the cohort, in all
    study_epsilon: float  # by one study or training alone
    delta: float
    unit: str = UNIT


@dataclass(frozen=True)
class PrivacyPlan:
    """It names the size of the cohort, so it stays at the site."""

    patients: int
    steps: int
    noise_multiplier: float
    sample_rate: float
    epsilon_before: float
    epsilon_after: float
    budget: float
    delta: float
    signal: float  # over the noise in one direction after all steps, if every patient pulled that way
    unit: str = UNIT

    def __str__(self) -> str:
        outlook = (
            "" if self.signal >= _FAIR_SIGNAL else " That is weak: expect little or no gain over the base."
        )
        return (
            f"{self.steps} private step(s) over {self.patients} patient(s), each sampled at {self.sample_rate:g}, with "
            f"a noise multiplier of {self.noise_multiplier:.3g}. They take epsilon from {self.epsilon_before:.3g} to "
            f"{self.epsilon_after:.3g} of {self.budget:g}, for each {UNIT} at delta {self.delta:g}. "
            f"The signal is at most {self.signal:.3g} times the noise.{outlook}"
        )


class Budget:
    def __init__(self, site: SiteFolder, settings: PrivacySettings) -> None:
        """Raises if the cohort's ledger is missing or damaged. Writes nothing."""
        self.settings, self._ledgers = settings, Ledgers(site)
        self._site, self._inherited = site, tuple[Charge, ...]()
        self._charges()

    def admit(self, patients: Collection[str]) -> None:
        """Before any planning. A patient belongs to one cohort, or a new name would be a new budget. Writes nothing.

        What the patients spent on this machine before it had a site counts too.
        """
        for other in set(self._ledgers.cohorts()) - {self.settings.cohort}:
            if shared := set(patients) & set(self._ledgers.read(other).patients):
                raise InputError(
                    f"{len(shared)} of these patients belong to the cohort {other!r}, whose ledger must pay for "
                    f"them. Use that cohort, or leave them out of {self.settings.cohort!r}."
                )
        if self._site != SiteFolder.local():
            earlier = map((local := Ledgers(SiteFolder.local())).read, local.cohorts())
            self._inherited = tuple(
                one for e in earlier if set(patients) & set(e.patients) for one in e.charges
            )

    def require_hope(self, patients: int) -> None:
        """Refuse what could teach nothing even with the whole budget.

        Only the site's own settings count, or a coordinator could find the cohort's size by varying its demands.
        """
        settings = self.settings
        if patients * settings.delta >= 0.1:
            raise InputError(
                f"delta is {settings.delta:g}, which would let one of {patients} patients go unprotected. "
                f"Set it to {0.01 / patients:.0e} or less."
            )
        noise = settings.noise_multiplier or least_noise(
            lambda noise: self._fits((), "", noise, settings.steps)
        )
        each = self._signal(noise or math.inf, self._most_steps((), "", noise or MOST_NOISE, settings.steps))
        if patients * each < 1:
            needed = (
                f"{math.ceil(1 / each)} who train, and {math.ceil(_FAIR_SIGNAL / each)} for a clear gain; or "
                if each
                else ""
            )
            epsilon = min(settings.epsilon, settings.study_epsilon or math.inf)
            raise InputError(
                f"This is hopeless: at epsilon {epsilon:g}, the noise "
                f"outweighs all that {patients} patient(s) could teach the model. It takes {needed}a larger epsilon."
            )

    def plan(self, study: str, patients: int, steps: int) -> PrivacyPlan:
        """For the steps that a study needs, or fewer if a fixed noise allows no more. Raises BudgetSpentError."""
        settings, charges, noise = self.settings, self._charges(), self.noise_for(study, steps)
        if not (steps := self._most_steps(charges, study, noise, steps)):
            raise self._spent_error(charges)
        before, after = (
            self._cost(charges, study, Steps(noise, settings.sample_rate, n)).epsilon for n in (0, steps)
        )
        return PrivacyPlan(
            *(patients, steps, noise, settings.sample_rate, before, after),
            *(settings.epsilon, settings.delta, patients * self._signal(noise, steps)),
        )

    def plan_alone(self, patients: Collection[str], stages: int) -> PrivacyPlan:
        """Admit the patients and plan a training outside any study, with at least a step for each stage."""
        self.admit(patients)
        self.require_hope(len(patients))
        return self.plan("", len(patients), max(self.settings.steps, stages))

    def noise_for(self, study: str, steps: int) -> float:
        """The set one, the one that this study began with, or the least that its steps allow. No patient affects it."""
        charges = self._charges()
        earlier = [one.noise_multiplier for one in charges if one.study == study]
        if noise := self.settings.noise_multiplier or next(reversed(earlier), None):
            return noise
        is_left = self._cost(charges, study).epsilon < _NEARLY_ALL * self.settings.epsilon
        if is_left and (noise := least_noise(lambda noise: self._fits(charges, study, noise, steps))):
            return noise
        raise self._spent_error(charges)

    def enrol(self, patients: Collection[str]) -> None:
        """Admit the patients, and open the ledger."""

        def joined(entries: Entries) -> Entries:
            self.admit(patients)
            charges, delta = self._charges(), self.settings.delta
            return Entries(
                tuple(sorted({*entries.patients, *patients})), charges, self._cost(charges, "").epsilon, delta
            )

        self._ledgers.update(self.settings.cohort, joined)

    def quote(self, study: str, method: str, noise_multiplier: float, steps: int) -> Charge:
        """The charge for steps that are about to be taken. Raises BudgetSpentError."""
        if not self._fits(charges := self._charges(), study, noise_multiplier, steps):
            raise self._spent_error(charges)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return Charge(
            secrets.token_hex(8), study, method, noise_multiplier, self.settings.sample_rate, steps, now
        )

    def charge(self, charge: Charge) -> Spent:
        """Call it before anything that the steps have shaped can leave. Raises BudgetSpentError."""

        def charged(entries: Entries) -> Entries:
            if charge in entries.charges:
                return entries
            spent = self._cost(entries.charges, charge.study, _steps(charge))
            if not self._within(spent):  # another process has spent it meanwhile, or the budget was lowered
                raise self._spent_error(entries.charges)
            return replace(
                entries, charges=(*entries.charges, charge), epsilon=spent.epsilon, delta=spent.delta
            )

        return self._cost(self._ledgers.update(self.settings.cohort, charged).charges, charge.study)

    def spent(self, study: str) -> Spent:
        return self._cost(self._charges(), study)

    def _charges(self) -> tuple[Charge, ...]:
        return tuple(dict.fromkeys((*self._ledgers.read(self.settings.cohort).charges, *self._inherited)))

    def _cost(self, charges: Sequence[Charge], study: str, *more: Steps) -> Spent:
        delta, own = self.settings.delta, [one for one in charges if one.study == study]
        in_all, in_study = (epsilon_of([*map(_steps, some), *more], delta) for some in (charges, own))
        return Spent(in_all, in_study, delta)

    def _fits(self, charges: Sequence[Charge], study: str, noise_multiplier: float, steps: int) -> bool:
        return self._within(
            self._cost(charges, study, Steps(noise_multiplier, self.settings.sample_rate, steps))
        )

    def _most_steps(self, charges: Sequence[Charge], study: str, noise_multiplier: float, steps: int) -> int:
        return bisect_left(
            range(1, steps + 1), True, key=lambda n: not self._fits(charges, study, noise_multiplier, n)
        )

    def _signal(self, noise_multiplier: float, steps: int) -> float:
        """Of one patient."""
        return self.settings.sample_rate * math.sqrt(steps) / noise_multiplier

    def _within(self, spent: Spent) -> bool:
        settings = self.settings
        return spent.epsilon <= settings.epsilon and spent.study_epsilon <= (
            settings.study_epsilon or math.inf
        )

    def _spent_error(self, charges: Sequence[Charge]) -> BudgetSpentError:
        settings = self.settings
        limit = f", and {settings.study_epsilon:g} for one study" if settings.study_epsilon else ""
        return BudgetSpentError(
            f"The cohort {settings.cohort!r} has spent epsilon {self._cost(charges, '').epsilon:.3g}. Its budget is "
            f"{settings.epsilon:g}{limit}, which leaves too little to train on. Only a larger one, which weakens "
            "these patients' guarantee, or a cohort of other patients allows more."
        )


def _steps(charge: Charge) -> Steps:
    return Steps(charge.noise_multiplier, charge.sample_rate, charge.steps)
