"""A study's latest scores, as its runs in MLflow hold them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fedct.comparison.results import BASELINES, ROLES, SiteResults
from fedct.errors import InputError
from fedct.federation.messages import Compared, Quality, Role

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_MOST_RUNS = 1000  # as many as a study may have sites
_OF_A_ROUND: dict[Role, str] = {"input": "input_", "federated": ""}
_OF_A_REPORT: dict[Role, str] = {
    "input": "report_input_",
    "federated": "uncalibrated_",
    "calibrated": "calibrated_",
}


@dataclass(frozen=True)
class TrackedStudy:
    run_id: str
    name: str
    finished: bool
    methods: dict[str, list[SiteResults]]


def read_study(client: MlflowClient, experiment_id: str, study: str | None) -> TrackedStudy:
    """The newest study, or the one with this number or id."""
    found = client.search_runs([experiment_id], "tags.`fedct.site` IS NULL", max_results=_MOST_RUNS)
    runs = [run for run in found if "fedct.study" in run.data.tags]
    if not runs:
        raise InputError("MLflow holds no study yet. Run 'fedct server start' first.")
    wanted = [
        run
        for run in runs
        if study is None or study == run.data.tags["fedct.study"] or run.info.run_name == f"study {study:0>3}"
    ]
    if not wanted:
        known = ", ".join(sorted({run.info.run_name.removeprefix("study ") for run in runs}))
        raise InputError(f"MLflow holds no study {study!r}. Choose one with --study: {known}.")
    parent = wanted[0]
    found = client.search_runs(
        [experiment_id], f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'", max_results=_MOST_RUNS
    )
    children = sorted((run for run in found if "fedct.site" in run.data.tags), key=_site)
    methods = [key.removesuffix(".preset") for key in sorted(parent.data.params) if key.endswith(".preset")]
    finished = parent.info.status == "FINISHED"
    # A site that left early has scores of a model that is not the final one.
    final_steps = {method: int(parent.data.params[f"{method}.rounds"]) * finished for method in methods}
    results = {
        method: [_results(run, method, step) for run in children] for method, step in final_steps.items()
    }
    return TrackedStudy(parent.info.run_id, parent.info.run_name, finished, results)


def _site(run: Run) -> str:
    return run.data.tags["fedct.site"]


def _results(run: Run, method: str, least_step: int) -> SiteResults:
    """Scores are set side by side only if one message brought them, since only then are the patients the same."""
    messages: dict[int, dict[str, float]] = defaultdict(dict)
    for metric in run.data.to_proto().metrics:  # the latest of each name, with its time
        if metric.key.startswith(f"{method}/") and metric.step >= least_step:
            messages[metric.timestamp][metric.key.removeprefix(f"{method}/")] = metric.value

    def latest(count: str) -> Mapping[str, float]:
        return next((values for values in messages.values() if count in values), {})

    site = SiteResults(_site(run), trained=f"{method}/role" not in run.data.tags)
    if values := {key.removeprefix("compare/"): value for key, value in latest("compare/patients").items()}:
        scores = {role: _compared(values, f"{role}/") for role in ROLES if f"{role}/psnr" in values}
        names = sorted({key.split("/")[1] for key in values if key.startswith("model_of/")})
        visitors = {name: _compared(values, f"model_of/{name}/") for name in names}
        window_hu = (values["window_low_hu"], values["window_high_hu"])
        return replace(
            site, patients=round(values["patients"]), window_hu=window_hu, scores=scores, visitors=visitors
        )
    for count, prefixes in (("report_patients", _OF_A_REPORT), ("patients", _OF_A_ROUND)):
        if values := dict(latest(count)):
            low_hu, high_hu = map(float, run.data.tags["window_hu"].split(" to "))
            scores = {role: _compared(values, prefix) for role, prefix in prefixes.items()}
            return replace(site, patients=round(values[count]), window_hu=(low_hu, high_hu), scores=scores)
    return site


def _compared(values: Mapping[str, float], prefix: str) -> Compared:
    margins_db = {over: values[key] for over in BASELINES if (key := f"{prefix}margin_to_{over}") in values}
    return Compared(**{name: values[prefix + name] for name in Quality.model_fields}, margins_db=margins_db)
