"""The scanner settings that decide what a series' noise looks like."""

from dataclasses import dataclass, replace
from typing import Literal

Degradation = Literal["low_dose", "cone_beam"]
LOWEST_DOSE = 0.01

# Automatic exposure varies between patients, but half or twice the dose is another protocol.
_EXPOSURE_RATIO_LIMIT = 1.7


@dataclass(frozen=True)
class Protocol:
    """Values that a header lacks are empty or None."""

    scanner: str = ""  # manufacturer and model
    kernel: str = ""
    kvp: float | None = None
    thickness_mm: float | None = None
    exposure_mas: float | None = None  # the series' median
    cone_beam: bool = False

    def at_dose(self, dose_fraction: float) -> Protocol:
        return replace(self, exposure_mas=self.exposure_mas and self.exposure_mas * dose_fraction)

    def matches(self, other: Protocol) -> bool:
        if replace(self, exposure_mas=None) != replace(other, exposure_mas=None):
            return False
        low_mas, high_mas = sorted([self.exposure_mas or 0, other.exposure_mas or 0])
        return high_mas <= _EXPOSURE_RATIO_LIMIT * low_mas

    def __str__(self) -> str:
        numbers = ((self.kvp, "kVp"), (self.thickness_mm, "mm"), (self.exposure_mas, "mAs"))
        parts = [self.scanner, self.kernel, *(f"{value:.4g} {unit}" for value, unit in numbers if value)]
        return ", ".join(filter(None, [*parts, "cone beam" * self.cone_beam])) or "an unnamed protocol"
