"""A site's record of all the privacy that one cohort has spent. It only grows, and it stays at the site."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import filelock

from fedct.errors import FedctError, InputError
from fedct.presence import is_present, present_in
from fedct.storage.home import SiteFolder, private_folder
from fedct.storage.records import read_record, write_record

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Charge:
    id: str  # so that it is entered once, however often it is offered
    study: str
    method: str
    noise_multiplier: float
    sample_rate: float
    steps: int
    time: str  # ISO 8601, UTC


@dataclass(frozen=True)
class Entries:
    patients: tuple[str, ...] = ()  # the keys of all who were ever in the cohort
    charges: tuple[Charge, ...] = ()
    epsilon: float = 0.0  # what the charges come to at this delta, for those who only look
    delta: float = 1e-5
    sha256: str = ""

    def digest(self) -> str:
        values = json.loads(
            json.dumps(asdict(replace(self, sha256=""))), parse_int=float
        )  # 2 reads back as 2.0
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()


@dataclass(frozen=True)
class _Witness:
    """Lies apart from the ledgers, and tells if one is gone or has been put back to an earlier state."""

    charges: dict[str, int] = field(default_factory=dict)  # by cohort


class Ledgers:
    def __init__(self, site: SiteFolder) -> None:
        self._site, self._witness = site, site.path / "cohorts.json"

    def path(self, cohort: str) -> Path:
        return self._site.path / "ledgers" / f"{cohort}.json"

    def cohorts(self) -> list[str]:
        files = present_in(self.path("any").parent, "*.json")
        return sorted({*self._witnessed(), *(path.stem for path in files)})

    def read(self, cohort: str) -> Entries:
        """Empty only for a cohort that never had a ledger."""
        # The witness is written second, so it is read first.
        path, known = self.path(cohort), self._witnessed().get(cohort)
        if known is None and not is_present(path):
            return Entries()
        fault = "is missing"
        if is_present(path):
            try:
                entries = read_record(path, Entries, FORMAT_VERSION, "privacy ledger")
            except InputError as error:
                if "Upgrade fedct" in str(error):
                    raise
                entries = Entries()
            if entries.sha256 == entries.digest() and len(entries.charges) >= (known or 0):
                return entries
            fault = (
                "is damaged" if entries.sha256 != entries.digest() else "is older than the last one written"
            )
        raise FedctError(
            f"The privacy ledger {path} {fault}, so what its patients have spent is unknown, and nothing more may "
            "train on them. Restore the newest copy from a backup."
        )

    def update(self, cohort: str, change: Callable[[Entries], Entries]) -> Entries:
        """Durably, and with no other process in between."""
        private_folder(self._site.path)
        with filelock.FileLock(private_folder(self.path(cohort).parent) / "lock", mode=0o600):
            before = self.read(cohort)
            entries = change(before)
            entries = replace(entries, sha256=entries.digest())
            if entries != before:
                write_record(self.path(cohort), entries, FORMAT_VERSION, replace=True)
            if (witnessed := self._witnessed()).get(cohort) != len(entries.charges):
                witness = _Witness(witnessed | {cohort: len(entries.charges)})
                write_record(self._witness, witness, FORMAT_VERSION, replace=True)
            return entries

    def _witnessed(self) -> dict[str, int]:
        if not is_present(self._witness):
            return {}
        return read_record(self._witness, _Witness, FORMAT_VERSION, "list of privacy ledgers").charges
