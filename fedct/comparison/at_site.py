"""Score every model on one site's held-out patients. The means go to the study, and the pictures stay."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedct.comparison import report
from fedct.comparison.own_model import OwnModel
from fedct.comparison.results import BASELINES, SiteResults
from fedct.comparison.travel import Travel
from fedct.core.hardware import choose_device
from fedct.core.inference import Blend, Restorer
from fedct.core.protocol import Protocol
from fedct.errors import FedctError, InputError
from fedct.federation.connection_faults import DistrustError, RefusedError, UnreachableError
from fedct.federation.messages import Baseline, Compared, Role
from fedct.federation.outbox import KeptComparison, keep_to_send, send_kept_reports
from fedct.federation.records import locked
from fedct.federation.site_privacy import require_ledgers
from fedct.federation.site_state import SiteSettings, SiteState
from fedct.metrics.scores import DEFAULT_WINDOW_HU, Scores, mean_scores
from fedct.progress import Progress, silent, tracked
from fedct.reports.page import Picture, Section, html_page
from fedct.storage.atomic_write import require_unused, write_file
from fedct.storage.home import find_site, private_folder
from fedct.storage.model_file import Model
from fedct.workflows.holdings import calibrations_of, personalised
from fedct.workflows.picture import picture
from fedct.workflows.prepare_series import HeldOut
from fedct.workflows.score_site import calibrated_series, gain_db, patient_scores

log = logging.getLogger(__name__)

_SHOWN_SERIES = 2
_FAULTS = (UnreachableError, RefusedError, DistrustError)
_Applied = tuple[Restorer | None, Mapping[Protocol, Blend | None]]


@dataclass(frozen=True)
class SiteComparison:
    methods: dict[str, SiteResults]
    status: dict[str, str]  # of each method's scores: sent, kept, withheld or refused
    problems: list[str]  # why a model was not offered as asked
    report: Path  # it shows patients, so it stays at the site


def compare_site(
    site: str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
    share_model: bool = False,
    wait_s: float = 0,
    output: Path | str | None = None,
    home: Path | None = None,
    progress: Progress = silent,
) -> SiteComparison:
    """`share_model` is the consent for the site's own model to go to the other sites.

    It waits up to `wait_s` for each method's models from the others.
    """
    state = SiteState(find_site(site, home))
    settings, preferences = state.settings(options=options)
    models, name = state.study_models(method), state.folder.name
    path = Path(
        output or state.folder.path / "reports" / f"comparison-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.html"
    )
    require_unused(path)
    if share_model:
        if settings.evaluate_only:
            raise InputError(f"{name} only evaluates, so it has no model to share. Leave --share-model out.")
        if settings.privacy and len(models) > 1:
            raise InputError(
                "The first model to travel would take the whole privacy budget. Choose it with --method."
            )
        require_ledgers(state, settings)
    comparer = _Comparer(state, settings, choose_device(settings.device), progress)
    results, kept, sections = {}, {}, []
    with locked(
        private_folder(state.folder.path / "reports"), busy=f"{name} is already comparing. Let that finish."
    ):
        for model in models:
            kind, (one, pictures, left_out) = model.method.name, comparer.compare(model, share_model, wait_s)
            sent = KeptComparison(
                model_id=model.id,
                patients=one.patients,
                window_hu=DEFAULT_WINDOW_HU,
                scores=dict(one.scores),
                visitors=dict(one.visitors),
                left_out=left_out,
            )
            results[kind], kept[kind] = one, keep_to_send(state, kind, sent)
            sections += [report.section(kind, [one], report.chart([one])), pictures]
    preferences.write(state.preferences)
    write_file(path, html_page(f"Was joining worth it for {name}?", sections))
    outcomes = send_kept_reports(state, settings)
    status = {kind: outcomes.get(key, "sent") for kind, key in kept.items()}
    return SiteComparison(results, status, comparer.problems, path)


class _Comparer:
    def __init__(
        self, state: SiteState, settings: SiteSettings, device: torch.device, progress: Progress
    ) -> None:
        self._state, self._settings, self._device, self._progress = state, settings, device, progress
        self.problems: list[str] = []

    def compare(self, federated: Model, share_model: bool, wait_s: float) -> tuple[SiteResults, Section, int]:
        """With how many held-out patients it leaves out."""
        state, settings, device = self._state, self._settings, self._device
        data = state.data(settings, federated.method.degradation, device, self._progress)
        travel = Travel(state.endpoint(settings), state.folder.name, federated)
        trainer, own = OwnModel(state.folder, federated, data, travel, device, self._progress), None
        if share_model:
            try:
                travel.offer(partial(trainer.for_travel, settings))
            except FedctError as error:
                self.problems.append(str(error))
        with suppress(*_FAULTS):
            travel.decline()
        if not data.held_out:
            raise InputError(
                f"{state.folder.name} has no held-out patient to compare on. Add patients to its data."
            )
        with _allowing_faults("The site cannot train alone without the model that the study began with"):
            own = trainer.alone() if data.training else None

        held_out, applied = self._models(federated, own, data.held_out)
        scoring = tracked(applied.items(), "Scoring models", len(applied), self._progress)
        scores = {role: patient_scores(held_out, *how) for role, how in scoring}
        baselines = {over: scores[over] for over in BASELINES if over in scores}
        visitors = {}
        with _allowing_faults("No other site's model can be scored"):
            for site, method in travel.visitors(wait_s):
                try:
                    theirs = patient_scores(held_out, Restorer(method, device))
                except FedctError as error:
                    log.warning("Left out the model of %s: %s", site, error)
                else:
                    visitors[site] = _compared(theirs, {"federated": scores["federated"]})
        compared = {role: _compared(one, baselines) for role, one in scores.items()}
        patients = len(scores["input"])
        results = SiteResults(
            state.folder.name, bool(data.training), patients, DEFAULT_WINDOW_HU, compared, visitors
        )
        return results, _pictures(held_out, applied), data.held_out_patients - patients

    def _models(
        self, federated: Model, own: Model | None, held_out: list[HeldOut]
    ) -> tuple[list[HeldOut], dict[Role, _Applied]]:
        """The series that none of the models has seen, and how each is applied to them."""
        folder = self._state.folder
        personal = personalised(folder, federated)
        models: dict[Role, Model | None] = {"alone": own, "federated": federated, "personalised": personal}
        applied: dict[Role, _Applied] = {"input": (None, {})}
        applied |= {role: (Restorer(one.method, self._device), {}) for role, one in models.items() if one}
        if calibrations_of(personal or federated, folder):
            series = calibrated_series(folder, personal or federated, held_out, any_protocol=False)
            if not series.held_out:
                log.warning("The calibration was fitted on the held-out patients, so it is left out.")
            elif any(series.blends.values()):
                held_out = series.held_out
                applied["calibrated"] = (
                    applied["personalised" if personal else "federated"][0],
                    series.blends,
                )
            else:
                log.warning("No calibration is for a held-out series' protocol, so none is scored.")
        return held_out, applied


@contextmanager
def _allowing_faults(consequence: str) -> Iterator[None]:
    """The rest of a site's comparison needs no coordinator."""
    try:
        yield
    except _FAULTS as error:
        log.warning("%s: %s", consequence, error)


def _compared(scores: Mapping[str, Scores], baselines: Mapping[Baseline, Mapping[str, Scores]]) -> Compared:
    mean = mean_scores(scores.values())
    gains = {over: gain_db(scores, theirs) for over, theirs in baselines.items() if theirs is not scores}
    margins_db = {over: gain.margin for over, gain in gains.items() if gain.margin is not None}
    return Compared(psnr=mean.psnr, ssim=mean.ssim, rmse=mean.rmse, margins_db=margins_db)


def _pictures(held_out: list[HeldOut], applied: Mapping[Role, _Applied]) -> Section:
    shown = [role for role in applied if role in ("input", "alone", list(applied)[-1])]
    rows = []
    for one in held_out[:_SHOWN_SERIES]:
        (degraded, reference_hu), index = one.load(), one.scored[len(one.scored) // 2]
        row = {}
        for role in shown:
            restorer, blends = applied[role]
            read, blend = degraded.hu.__getitem__, blends.get(one.protocol)
            row[role.capitalize()] = (
                next(restorer.restore(read, degraded.adjoins, blend, [index])) if restorer else read(index)
            )
        rows.append(row | {"Reference": reference_hu[index]})
    warning = "These are held-out patients' images. Keep this file at the site."
    return Section("", [warning, Picture(picture(rows), "Held-out slices, as each model restores them")])
