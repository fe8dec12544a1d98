"""A calibration is a JSON file, bound to one model and one scanner protocol. It stays at its site."""

from dataclasses import dataclass
from pathlib import Path

from fedct.core.inference import Blend
from fedct.core.protocol import Protocol
from fedct.presence import present_in
from fedct.storage.home import SiteFolder
from fedct.storage.records import read_record, write_record

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Calibration:
    method: str
    model_id: str
    protocol: Protocol
    blend: Blend
    objective: str
    paired: bool
    kept: bool  # false if the uncalibrated model did as well; the blend is then the model's default
    loss_before: float | None  # by the objective, on pixels that were not fitted
    loss_after: float | None
    patients: tuple[str, ...]  # keys of those whose slices it saw, so that they are never scored
    created: str  # ISO 8601, UTC; the same for all that one command fitted

    @property
    def is_personal(self) -> bool:
        """An alignment to a pair holds that patient's shading, which would spoil another's scan."""
        return self.paired and bool(self.blend.alignment)

    def suits(self, patient: str) -> bool:
        return not self.is_personal or patient in self.patients


def save_calibration(path: Path, calibration: Calibration) -> None:
    write_record(path, calibration, FORMAT_VERSION)


def load_calibration(path: Path) -> Calibration:
    return read_record(path, Calibration, FORMAT_VERSION, "calibration")


def site_calibrations(*sites: SiteFolder) -> list[tuple[Path, Calibration]]:
    """Newest first."""
    paths = [path for site in sites for path in present_in(site.calibrations, "*.json")]
    found = [(path, load_calibration(path)) for path in paths]
    return sorted(found, key=lambda entry: entry[1].created, reverse=True)


def matching_calibration(
    calibrations: list[tuple[Path, Calibration]], protocol: Protocol, patient: str
) -> tuple[Path, Calibration] | None:
    """The newest of those made for this protocol, so that calibrating again replaces an earlier result."""
    matches = [
        entry for entry in calibrations if entry[1].protocol.matches(protocol) and entry[1].suits(patient)
    ]
    if any(one.is_personal for _, one in matches):  # what was fitted on others does not replace that
        matches = [entry for entry in matches if patient in entry[1].patients]
    return next(iter(matches), None)
