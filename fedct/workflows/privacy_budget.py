"""Plans noise against a cohort's ledger, and charges it."""

import math
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from fedct.errors import FedctError, InputError
from fedct.privacy.accounting import Steps, epsilon_of, least_noise
from fedct.privacy.settings import UNIT, PrivacySettings
from fedct.storage.home import SiteFolder
from fedct.storage.privacy_ledger import Charge, Entries, Ledgers

_FAIR_SIGNAL = 50.0  # below this, measured gains are small or none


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
        self._charges()

    def plan(self, study: str, patients: int, steps: int) -> PrivacyPlan:
        """For the steps that a study still needs; fewer, if a fixed noise does not allow them all.

        Refuses a hopeless setting, and raises BudgetSpentError if not one step is left.
        """
        settings, charges, noise = self.settings, self._charges(), self.noise_for(study, steps)
        low, high = 0, steps
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self._fits(charges, study, noise, middle) else (low, middle - 1)
        if not low:
            raise self._spent_error(charges)
        before = self.spent(study).epsilon
        after = self._cost(charges, study, Steps(noise, settings.sample_rate, low)).epsilon
        signal = patients * settings.sample_rate * math.sqrt(low) / noise
        if patients * settings.delta >= 0.1:
            raise InputError(
                f"delta is {settings.delta:g}, which would let one of {patients} patients go unprotected. "
                f"Set it to {0.01 / patients:.0e} or less."
            )
        if signal < 1 and not any(one.study == study for one in charges):
            if before:
                raise self._spent_error(charges)
            each = settings.sample_rate * math.sqrt(low) / noise
            raise InputError(
                f"This is hopeless: at epsilon {after:.3g}, the noise outweighs all that {patients} patient(s) could "
                f"teach the model, so training would only harm it. It takes at least {math.ceil(1 / each)} who "
                f"train, and {math.ceil(_FAIR_SIGNAL / each)} for a clear gain; or a larger epsilon."
            )
        return PrivacyPlan(
            *(
                patients,
                low,
                noise,
                settings.sample_rate,
                before,
                after,
                settings.epsilon,
                settings.delta,
                signal,
            )
        )

    def noise_for(self, study: str, steps: int) -> float:
        """The set one, the one that this study began with, or the least that its steps allow. No patient affects it."""
        charges = self._charges()
        earlier = [one.noise_multiplier for one in charges if one.study == study]
        if noise := self.settings.noise_multiplier or next(reversed(earlier), None):
            return noise
        if noise := least_noise(lambda noise: self._fits(charges, study, noise, steps)):
            return noise
        raise self._spent_error(charges)

    def enrol(self, patients: Collection[str]) -> None:
        """Open the ledger. A patient belongs to one cohort, or a new name would be a new budget."""

        def joined(entries: Entries) -> Entries:
            for other in set(self._ledgers.cohorts()) - {self.settings.cohort}:
                if shared := set(patients) & set(self._ledgers.read(other).patients):
                    raise InputError(
                        f"{len(shared)} of these patients belong to the cohort {other!r}, whose ledger must pay for "
                        f"them. Use that cohort, or leave them out of {self.settings.cohort!r}."
                    )
            return replace(entries, patients=tuple(sorted({*entries.patients, *patients})))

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
        return self._ledgers.read(self.settings.cohort).charges

    def _cost(self, charges: Sequence[Charge], study: str, *more: Steps) -> Spent:
        delta, own = self.settings.delta, [one for one in charges if one.study == study]
        in_all, in_study = (epsilon_of([*map(_steps, some), *more], delta) for some in (charges, own))
        return Spent(in_all, in_study, delta)

    def _fits(self, charges: Sequence[Charge], study: str, noise_multiplier: float, steps: int) -> bool:
        return self._within(
            self._cost(charges, study, Steps(noise_multiplier, self.settings.sample_rate, steps))
        )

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
