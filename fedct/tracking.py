"""A study's scores in MLflow: one run for the study, and a child run for each site."""

import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode, urlsplit

from fedct.presence import is_present
from fedct.telemetry import switch_off_telemetry

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

EXPERIMENT = "fedct"
COMPARISON = "comparison"  # its folder among a study's files
HEADLINE = ("patients", "input dB", "model dB", "calibrated dB")
TRAINING_VIEW = "workflowType=machine_learning"  # without it, a link opens MLflow's menus for language models

_RETRY_S = 15
_CLOSE_S = 120
_CLOSE_FAILING_S = 5


@dataclass(frozen=True)
class Entry:
    """Values for one run at one step. MLflow stores an identical entry once, so sending it again is safe."""

    site: str | None  # None for the study's own run
    method: str
    step: int
    time_s: float
    metrics: Mapping[str, float]
    tags: Mapping[str, str] = field(default_factory=dict)


class Tracker:
    """Writes from a thread of its own, so that a slow or dead MLflow never holds up a round."""

    def __init__(
        self,
        store: Path | str,
        study_id: str,
        name: str,
        params: Mapping[str, object],
        artifacts: Path | None = None,
    ) -> None:
        """`store` and `artifacts` are as for `open_store`."""
        self._store, self._study_id, self._name, self._params = store, study_id, name, params
        self._artifacts = artifacts
        self._follower: Callable[[MlflowClient, str], None] | None = None
        self._client: MlflowClient | None = None
        self._experiment_id = ""
        self._runs: dict[str | None, str] = {}
        self._running: set[str] = set()
        self._entries: list[Entry] = []
        self._latest: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)  # by site and method
        self._complete = self._closing = self._failing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name="tracker", daemon=True)
        self._thread.start()

    def log(self, entries: Iterable[Entry]) -> None:
        self._entries.extend(list(entries))
        self._wake.set()

    def follow_with(self, follower: Callable[[MlflowClient, str], None]) -> None:
        """Call this with the study's run, on the tracker's thread: after each write, and every few seconds."""
        self._follower = follower
        self._wake.set()

    def finish(self) -> None:
        """Mark the runs as finished. They still take entries."""
        self._complete = True
        self._wake.set()

    def close(self) -> None:
        """Make one last attempt at whatever is unwritten."""
        self._closing = True
        self._wake.set()
        self._thread.join(_CLOSE_FAILING_S if self._failing else _CLOSE_S)

    def _work(self) -> None:
        while True:
            self._wake.clear()
            closing = self._closing
            try:
                self._flush()
                self._failing = False
            except Exception as error:
                if not self._failing:  # the error's text may hold the URI's password
                    log.warning(
                        "MLflow is not taking the scores (%s): check tracking_uri. The study goes on. "
                        "Its scores are kept, and are written when MLflow answers or at the next start.",
                        type(error).__name__,
                    )
                self._client, self._failing = None, True
            if closing:
                return
            self._wake.wait(_RETRY_S)

    def _flush(self) -> None:
        client = self._client or self._connect()
        from mlflow.entities import Metric, RunTag

        complete, entries = self._complete, self._entries[:]
        metrics: dict[str | None, list[Metric]] = defaultdict(list)
        tags: dict[str | None, dict[str, str]] = defaultdict(dict)
        for entry in entries:
            time_ms = round(1000 * entry.time_s)
            for name, value in entry.metrics.items():
                metrics[entry.site].append(Metric(f"{entry.method}/{name}", value, time_ms, entry.step))
            tags[entry.site] |= entry.tags
            if entry.site is not None:
                self._latest[entry.site, entry.method] |= entry.metrics
        for site, values in tags.items():
            site_tags = [RunTag(*item) for item in values.items()]
            client.log_batch(self._run(client, site), metrics[site], tags=site_tags, synchronous=True)
        if entries:
            client.set_tag(self._run(client, None), "mlflow.note.content", self._summary(), synchronous=True)
        del self._entries[: len(entries)]
        for run_id in list(self._running) if complete else ():
            client.set_terminated(run_id)
            self._running.remove(run_id)
        if self._follower:
            self._follower(client, self._run(client, None))

    def _summary(self) -> str:
        """The study's description, in Markdown. MLflow's own table starts with no scores and no child runs."""
        table = [_row("site", "method", *HEADLINE), "|---" * (2 + len(HEADLINE)) + "|"]
        charted = defaultdict(list)
        for (site, method), scores in sorted(self._latest.items()):
            link = f"[{site}]({run_page(self._experiment_id, self._runs[site])})"
            table.append(_row(link, method, *headline(scores)))
            if "psnr" in scores:
                charted[method].append(self._runs[site])
        caption = "Latest held-out PSNR; a dash means withheld or not yet sent."
        for method, runs in charted.items():
            chart = _chart_page(self._experiment_id, runs, [f"{method}/psnr", f"{method}/input_psnr"])
            caption += f" [Chart of {method} by round]({chart})."
        report = run_page(self._experiment_id, f"{self._runs[None]}/artifacts/{COMPARISON}/report.html")
        caption += f" After `fedct compare`: [was joining worth it?]({report})"
        return "\n".join([caption, "", *table])

    def _connect(self) -> MlflowClient:
        client, self._experiment_id = open_store(self._store, self._artifacts)
        from mlflow.entities import Param

        runs = client.search_runs([self._experiment_id], f"tags.`fedct.study` = '{self._study_id}'")
        self._runs = {run.data.tags.get("fedct.site"): run.info.run_id for run in runs}
        self._running = {run.info.run_id for run in runs if run.info.status == "RUNNING"}
        params = [Param(key, str(value)) for key, value in self._params.items()]
        client.log_batch(self._run(client, None), params=params, synchronous=True)
        self._client = client
        return client

    def _run(self, client: MlflowClient, site: str | None) -> str:
        if site not in self._runs:
            tags = {"fedct.study": self._study_id}
            if site is not None:
                tags |= {"fedct.site": site, "mlflow.parentRunId": self._run(client, None)}
            run = client.create_run(self._experiment_id, run_name=site or self._name, tags=tags)
            self._runs[site] = run.info.run_id
            self._running.add(run.info.run_id)
        return self._runs[site]


def headline(scores: Mapping[str, float]) -> list[str]:
    """A site's latest scores under `HEADLINE`. A report may cover fewer patients, so it fills the whole row."""
    if "calibrated_psnr" in scores:
        keys = ("report_patients", "report_input_psnr", "uncalibrated_psnr", "calibrated_psnr")
    else:
        keys = ("patients", "input_psnr", "psnr", "calibrated_psnr")
    return [f"{scores[key]:.{2 if 'psnr' in key else 0}f}" if key in scores else "-" for key in keys]


def store_uri(store: Path | str) -> str:
    return f"sqlite:///{quote(store.as_posix(), safe='/: ')}" if isinstance(store, Path) else store


def is_server(uri: str) -> bool:
    """As opposed to a database, which holds no files."""
    return urlsplit(uri).scheme in ("http", "https")


def open_store(store: Path | str, artifacts: Path | None = None) -> tuple[MlflowClient, str]:
    """A client for an SQLite file or a tracking URI, and the id of fedct's experiment there.

    Both are created if need be. In a database, the new experiment expects its files in `artifacts`.
    """
    switch_off_telemetry()
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # its retries would last minutes
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_ALLOW_HTTP_REDIRECTS", "false")  # one could send a model to another host
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # the URI may hold a password
    from mlflow import MlflowClient

    uri = store_uri(store)
    if isinstance(store, Path):
        artifacts = artifacts or store.with_name("artifacts")
        if not is_present(store):
            _create_database(store, artifacts.as_uri())
    client = MlflowClient(uri, registry_uri=uri)  # or MLFLOW_REGISTRY_URI would choose the registry
    if experiment := client.get_experiment_by_name(EXPERIMENT):
        return client, experiment.experiment_id
    # Without this tag, MLflow's page opens on its views for language models.
    tags = {"mlflow.experimentKind": "custom_model_development"}
    location = artifacts.as_uri() if artifacts and not is_server(uri) else None
    return client, client.create_experiment(EXPERIMENT, location, tags)


def run_page(experiment_id: str, run_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}?{TRAINING_VIEW}"


def _chart_page(experiment_id: str, runs: list[str], metrics: list[str]) -> str:
    chart = {"experiments": [experiment_id], "runs": runs, "metric": metrics[0], "plot_metric_keys": metrics}
    query = urlencode({key: json.dumps(value, separators=(",", ":")) for key, value in chart.items()})
    return f"#/metric?{query}&x_axis=step&{TRAINING_VIEW}"


def _row(*cells: str) -> str:
    return "|" + "".join(f"{cell}&emsp;|" for cell in cells)  # MLflow pads no cell


def _create_database(path: Path, artifacts: str) -> None:
    """Build it aside: MLflow takes seconds over its tables, and cannot open a database that is half made."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    draft = path.with_name(f".{path.name}.partial")
    for leftover in path.parent.glob(f"{draft.name}*"):
        leftover.unlink()
    draft.touch(mode=0o600)
    SqlAlchemyStore(store_uri(draft), artifacts).engine.dispose()
    draft.replace(path)
