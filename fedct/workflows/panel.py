"""Takes several scorers through a set of patients, and sums up what they found."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from statistics import fmean

from fedct.metrics.intervals import Estimate, estimate
from fedct.metrics.scores import Unscorable
from fedct.progress import Progress
from fedct.workflows.scans import Pair, Scan
from fedct.workflows.scorer import Measure, Scorer

Values = dict[str, list[float | None]]
"""One patient's, by key: a value for each slice or scan."""


class Panel:
    """The scorers at work. One that fails for any patient leaves for all, or the means would differ in cohort."""

    def __init__(self, offers: Mapping[tuple[str, ...], Callable[[], Scorer]], named: set[str]) -> None:
        self.notes: list[str] = []
        self._named = named
        self._scorers: dict[tuple[str, ...], Scorer] = {}
        for names, make in offers.items():
            with self._excusing(names):
                self._scorers[names] = make()

    def score(self, patients: list[list[Scan]], progress: Progress) -> list[Values]:
        total = len(self._scorers) * sum(len(scan.pairs) for own in patients for scan in own)
        done = count()

        def reporting(pairs: Iterable[Pair]) -> Iterator[Pair]:
            for pair in pairs:
                progress("Scoring", next(done), total)
                yield pair

        results: list[Values] = []
        for own in patients:
            values: Values = defaultdict(list)
            results.append(values)
            for scan in own:  # every scorer in turn, while a volume is still in memory
                for names, scorer in list(self._scorers.items()):
                    with self._excusing(names):
                        for row in scorer.rows(scan, reporting(scan.pairs)):
                            for key, value in row.items():
                                values[key].append(value)
        progress("Scoring", total, total)
        return results

    def summarise(self, patients: list[Values]) -> tuple[dict[str, Measure], dict[str, Estimate]]:
        measures, estimates, scored = {}, {}, sum(bool(one["psnr"]) for one in patients)
        for scorer in self._scorers.values():
            for measure in scorer.measures:
                key = measure.key
                means = [mean for one in patients for mean in means_of(one, [key]).values()]
                blank = sum(one[key].count(None) for one in patients)
                why = "the background has no noise" if key.endswith("cnr") else "it finds nothing to compare"
                if means:
                    measures[key], estimates[key] = measure, estimate(means)
                    if blank:
                        self.notes.append(f"Slices left out of {key}, as {why}: {blank}.")
                elif key in self._named:
                    raise Unscorable(
                        f"{key} is defined on none of the slices, as {why}. Check the window and the region."
                    )
                else:
                    self.notes.append(f"No {key}: {why}.")
            for measure, value in scorer.pooled():
                measures[measure.key], estimates[measure.key] = measure, Estimate(value, scored, None)
            self.notes += scorer.notes
        return measures, estimates

    @contextmanager
    def _excusing(self, names: tuple[str, ...]) -> Iterator[None]:
        try:
            yield
        except Unscorable as reason:
            if self._named.intersection(names):
                raise
            self._scorers.pop(names, None)
            self.notes.append(f"No {' or '.join(names)}: {reason}")


def means_of(values: Values, keys: Iterable[str]) -> dict[str, float]:
    defined = {key: [value for value in values[key] if value is not None] for key in keys}
    return {key: fmean(own) for key, own in defined.items() if own}
