"""One comparison, its verdict, and the table of them all."""

from dataclasses import dataclass

from timing.runs import Run


@dataclass(frozen=True)
class Row:
    job: str
    ours: Run | None  # None if the job failed
    baseline: Run | None = None
    beside: str = ""  # the baseline's name
    tuned: Run | None = None  # the baseline again, with fedct's allocator setting
    least_ratio: float | None = None
    condition: str = ""  # what else the target asks
    holds: bool = True  # whether that is so
    lower_bound: bool = False  # the baseline was stopped before it was done
    notes: str = ""

    @property
    def target(self):
        return ", ".join(filter(None, [self.least_ratio and f"{self.least_ratio:,g}x", self.condition]))

    @property
    def verdict(self):
        if self.ours is None:
            return "failed"
        if not self.target:
            return ""
        fast = not self.least_ratio or (self._ratio(self.baseline) or 0) >= self.least_ratio
        return "met" if fast and self.holds else "missed"

    def record(self):
        runs = {"ours": self.ours, "baseline": self.baseline, "tuned": self.tuned}
        return (
            vars(self)
            | {name: run and {"seconds": run.seconds, "peak_mb": run.peak_mb} for name, run in runs.items()}
            | {"ratio": self._ratio(self.baseline), "tuned_ratio": self._ratio(self.tuned)}
            | {"verdict": self.verdict}
        )

    def cells(self):
        baseline = ratio = ""
        if self.baseline:
            over = "over " * self.lower_bound
            baseline = f"{over}{_duration(self.baseline.seconds)}, {self.beside}"
            ratio = f"{over}{_figure(self._ratio(self.baseline))}x"
            if self.tuned:
                ratio += f" ({_figure(self._ratio(self.tuned))}x)"
        peaks = " / ".join(f"{run.peak_mb:,.0f}" for run in (self.ours, self.baseline) if run and run.peak_mb)
        ours = _duration(self.ours.seconds) if self.ours else ""
        return [self.job, ours, baseline, ratio, self.target, self.verdict, peaks, self.notes]

    def _ratio(self, other):
        return other and other.seconds / self.ours.seconds


def table(rows):
    head = ["Job", "Ours", "Baseline", "Ratio (same allocator)", "Target", "Verdict"]
    head += ["Peak MB: ours / baseline", "Notes"]
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *(row.cells() for row in rows))]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _duration(seconds):
    return f"{_figure(seconds)} s" if seconds >= 0.1 else f"{_figure(1e3 * seconds)} ms"
