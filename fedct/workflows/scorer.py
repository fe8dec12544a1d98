"""What `evaluate` asks of each kind of score."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedct.workflows.scans import Pair, Scan

Row = Mapping[str, float | None]
"""By the measures' keys. None where a score is not defined."""


@dataclass(frozen=True)
class Measure:
    key: str
    label: str
    decimals: int
    window_hu: tuple[float, float] | None  # None if nothing is clipped
    convention: str  # two values compare only if this is equal


class Scorer(ABC):
    measures: Sequence[Measure]
    notes: Sequence[str] = ()

    @abstractmethod
    def rows(self, scan: Scan, pairs: Iterable[Pair]) -> Iterator[Row]:
        """One for each slice, or one for the scan. `pairs` are the scan's own, which report progress."""

    def pooled(self) -> list[tuple[Measure, float]]:
        """After the last scan: scores that belong to the whole set, and to no patient."""
        return []


def span(window_hu: tuple[float, float]) -> str:
    return f"[{window_hu[0]:g}, {window_hu[1]:g}] HU"
