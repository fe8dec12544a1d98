"""Tell the study how a site's calibrated models score."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedct.core.hardware import choose_device
from fedct.errors import InputError
from fedct.federation.connection_faults import RefusedError, UnreachableError
from fedct.federation.messages import HeldOutScores, Report
from fedct.federation.records import locked
from fedct.federation.site_policy import quality
from fedct.federation.site_state import SiteSettings, SiteState
from fedct.federation.study import figures
from fedct.progress import Progress, silent
from fedct.storage.calibration_file import site_calibrations
from fedct.storage.home import find_site, private_folder
from fedct.storage.model_file import load_model
from fedct.workflows.score_site import score_calibrated
from fedct.workflows.site_data import load_site_data

log = logging.getLogger(__name__)


def report_scores(
    site: str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    home: Path | None = None,
    progress: Progress = silent,
) -> dict[str, dict[str, Any]]:
    """Score each calibrated model on held-out patients and send the means. Returns them by method.

    Each has a `status`: `sent`, `kept` until the coordinator can be reached, `withheld` by the site's
    settings, or `refused` by the coordinator.
    """
    state = SiteState(find_site(site, home))
    settings, preferences = state.settings(options=options)
    name = state.folder.name
    if settings.data is None or not state.membership.exists() or not state.folder.models():
        raise InputError(f"{name} holds no model from a study. Run 'fedct client join --site {name}' first.")
    calibrated = {calibration.model_id for _, calibration in site_calibrations(state.folder)}
    models = [model for model in map(load_model, state.folder.models()) if model.id in calibrated]
    if not models:
        raise InputError(
            f"{name} has no calibration of its current models, so there is nothing to report. "
            f"Run 'fedct calibrate --site {name} --ldct LOW.dcm --ndct NORMAL.dcm' first."
        )
    device = choose_device(settings.device)
    scored = []
    for model in models:
        data = load_site_data(
            settings.data,
            settings,
            model.method.degradation,
            split_file=state.folder.split,
            scoring_only=True,
            private=settings.privacy is not None,
            device=device,
            progress=progress,
        )
        scored.append((model, score_calibrated(state.folder, model, data.held_out, device)))
    preferences.write(state.preferences)
    results = {}
    for model, scores in scored:
        shared = HeldOutScores(
            patients=scores.patients,
            window_hu=scores.window_hu,
            input=quality(scores.input),
            restored=quality(scores.uncalibrated),
            calibrated=quality(scores.calibrated),
        )
        with locked(private_folder(state.outbox)):
            Report(model_id=model.id, scores=shared).write(state.outbox / f"{model.method.name}.json")
        values = {key.removeprefix("report_"): value for key, value in figures(shared).items()}
        results[model.method.name] = values | {
            "window_hu": list(shared.window_hu),
            "protocol_matched": scores.protocol_matched,
        }
    outcomes = send_kept_reports(state, settings)
    return {method: {"status": outcomes.get(method, "sent"), **values} for method, values in results.items()}


def send_kept_reports(state: SiteState, settings: SiteSettings) -> dict[str, str]:
    """Empty the outbox as far as the coordinator can be reached, and return each report's status."""
    with locked(private_folder(state.outbox)):
        return {path.stem: _send(state, settings, path) for path in sorted(state.outbox.glob("*.json"))}


def _send(state: SiteState, settings: SiteSettings, path: Path) -> str:
    """The site's policy is applied here, so it holds for a kept report even if it was tightened since."""
    report, status = Report.read(path), "withheld"
    if reason := settings.withholds("calibrated_scores", report.scores.patients):
        log.warning("The calibrated scores of %s stay at this site: %s", path.stem, reason)
    else:
        try:
            state.endpoint(settings).post(report)
            status = "sent"
        except UnreachableError as error:
            log.warning("%s The next 'fedct client report' or 'join' sends these scores.", error)
            return "kept"
        except RefusedError as error:
            log.warning("%s", error)
            status = "refused"
    path.unlink()
    return status
