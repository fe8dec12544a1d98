"""The record of a running study. The journal on disk is the truth, and MLflow follows it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from fedct.federation.messages import Comparison, HeldOutScores
from fedct.federation.study import Event, comparison_figures, figures, mean_figures
from fedct.tracking import Entry, Tracker


class History:
    def __init__(self, path: Path, tracker: Tracker) -> None:
        self._path, self._tracker = path, tracker
        self._lock = threading.RLock()  # reports arrive on the gateway's threads
        self._rounds: dict[str, list[Event]] = defaultdict(list)
        self._latest: dict[tuple[str, str], dict[str, HeldOutScores | None]] = defaultdict(dict)
        self._trainers: dict[str, set[str]] = defaultdict(set)
        self._comparisons: dict[tuple[str, str], Comparison | None] = {}
        self._deliveries = Counter[str]()
        for event in Event.read_journal(path):
            self._take(event)

    def rounds(self, method: str) -> list[Event]:
        return self._rounds[method]

    def trainers(self, method: str) -> set[str]:
        """The sites that have had an update in one of its rounds."""
        return set(self._trainers[method])

    def holders(self, method: str) -> set[str]:
        """The sites that have confirmed its final model."""
        return set(self._latest["final", method])

    def add(self, event: Event) -> None:
        with self._lock:
            event.append_to(self._path)
            self._take(event)

    def add_scores(self, method: str, step: int, site: str, scores: HeldOutScores | None) -> None:
        """Note a site's scores of a final model, calibrated or not, unless they say nothing new."""
        kind: Literal["calibrated", "final"] = "calibrated" if scores and scores.calibrated else "final"
        with self._lock:
            known = self._latest[kind, method]
            if site not in known or scores not in (None, known[site]):
                shared = {site: scores} if scores else {}
                self.add(
                    Event(
                        kind=kind, time_s=time.time(), method=method, step=step, scores=shared, sites=(site,)
                    )
                )

    def add_comparison(self, method: str, step: int, site: str, comparison: Comparison) -> None:
        with self._lock:
            if self._comparisons.get((method, site)) != comparison:
                self.add(
                    Event(
                        kind="comparison",
                        time_s=time.time(),
                        method=method,
                        step=step,
                        scores={},
                        sites=(site,),
                        comparison=comparison,
                    )
                )

    def _take(self, event: Event) -> None:
        if event.kind == "round":
            self._rounds[event.method].append(event)
            self._trainers[event.method].update(event.sites)
        elif event.kind == "comparison":
            self._comparisons[event.method, event.sites[0]] = event.comparison
        else:
            self._latest[event.kind, event.method] |= {site: event.scores.get(site) for site in event.sites}
            self._deliveries[event.method] += event.kind == "final"
        self._tracker.log(self._entries(event))

    def _entries(self, event: Event) -> Iterator[Entry]:
        """What MLflow shows of an event. It follows from the journal, so a restart repeats it exactly."""

        def entry(
            site: str | None, step: int, prefix: str, values: Mapping[str, float], **tags: str
        ) -> Entry:
            metrics = {prefix + name: value for name, value in values.items()}
            return Entry(site, event.method, step, event.time_s, metrics, tags)

        for site in event.sites:
            if site not in self._trainers[event.method]:
                yield entry(site, event.step, "", {}, **{f"{event.method}/role": "evaluates only"})
            if event.comparison:
                yield entry(site, event.step, "compare/", comparison_figures(event.comparison))
            elif scores := event.scores.get(site):
                window = "{:g} to {:g}".format(*scores.window_hu)
                yield entry(site, event.step, "", figures(scores), scores="shared", window_hu=window)
            else:
                yield entry(
                    site, event.step, "", {}, **({"scores": "withheld"} if event.kind == "final" else {})
                )
        for site, spent in event.privacy.items():
            yield entry(site, event.step + 1, "", spent.model_dump(exclude={"unit"}), privacy_unit=spent.unit)
        if event.kind == "round":
            yield entry(None, event.step, "", mean_figures(event.scores.values()))
            yield entry(None, event.step + 1, "round_", {"sites": len(event.sites), "s": event.duration_s})
        elif event.kind == "final":
            # Sites may come for the final model at any time, so this mean moves on with each delivery.
            finals = [scores for scores in self._latest["final", event.method].values() if scores]
            yield entry(None, self._deliveries[event.method], "final_", mean_figures(finals))
