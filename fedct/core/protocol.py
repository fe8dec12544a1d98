"""The scanner settings that decide what a series' noise looks like."""

import math
from dataclasses import dataclass, replace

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

    def at_dose(self, dose_fraction: float) -> "Protocol":
        return replace(self, exposure_mas=self.exposure_mas and self.exposure_mas * dose_fraction)

    def distance(self, other: "Protocol") -> float:
        """Zero for the same protocol, growing with the exposure ratio; infinite for another protocol."""
        if replace(self, exposure_mas=None) != replace(other, exposure_mas=None):
            return math.inf
        if not self.exposure_mas or not other.exposure_mas:
            return math.inf if self.exposure_mas or other.exposure_mas else 0.0
        log_ratio = abs(math.log(self.exposure_mas / other.exposure_mas))
        return log_ratio if log_ratio <= math.log(_EXPOSURE_RATIO_LIMIT) else math.inf

    def __str__(self) -> str:
        numbers = ((self.kvp, "kVp"), (self.thickness_mm, "mm"), (self.exposure_mas, "mAs"))
        parts = [self.scanner, self.kernel, *(f"{value:.4g} {unit}" for value, unit in numbers if value)]
        return ", ".join(filter(None, parts)) or "an unnamed protocol"
