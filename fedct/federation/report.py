"""Tell the study how a site's calibrated models score."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedct.core.hardware import choose_device
from fedct.errors import InputError
from fedct.federation.messages import HeldOutScores
from fedct.federation.outbox import KeptReport, keep_to_send, send_kept_reports
from fedct.federation.site_policy import quality
from fedct.federation.site_state import SiteState
from fedct.federation.study import figures
from fedct.progress import Progress, silent
from fedct.storage.home import find_site
from fedct.workflows.holdings import calibrations_of, personalised
from fedct.workflows.score_site import score_calibrated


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
    models = [
        model
        for model in state.study_models()
        if calibrations_of(personalised(state.folder, model) or model, state.folder)
    ]
    if not models:
        raise InputError(
            f"{name} has no calibration of its current models, so there is nothing to report. "
            f"Run 'fedct calibrate --site {name} --ldct LOW.dcm --ndct NORMAL.dcm' first."
        )
    device = choose_device(settings.device)
    scored = []
    for model in models:
        data = state.data(settings, model.method.degradation, device, progress, scoring_only=True)
        scores = score_calibrated(state.folder, model, data.held_out, device)
        scored.append((model, scores, data.held_out_patients - scores.patients))
    preferences.write(state.preferences)
    results = {}
    for model, scores, left_out in scored:
        shared = HeldOutScores(
            patients=scores.patients,
            window_hu=scores.window_hu,
            input=quality(scores.input),
            restored=quality(scores.uncalibrated),
            calibrated=quality(scores.calibrated),
        )
        keep_to_send(
            state, model.method.name, KeptReport(model_id=model.id, scores=shared, left_out=left_out)
        )
        values = {key.removeprefix("report_"): value for key, value in figures(shared).items()}
        results[model.method.name] = values | {
            "window_hu": list(shared.window_hu),
            "protocol_matched": scores.protocol_matched,
        }
    outcomes = send_kept_reports(state, settings)
    return {method: {"status": outcomes.get(method, "sent"), **values} for method, values in results.items()}
