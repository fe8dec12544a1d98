"""Scores wait here until the coordinator can be reached."""

import logging
from pathlib import Path

from fedct.federation.connection_faults import DistrustError, RefusedError, UnreachableError
from fedct.federation.messages import Comparison, Report
from fedct.federation.records import Fields, locked
from fedct.federation.site_state import SiteSettings, SiteState
from fedct.storage.home import private_folder

log = logging.getLogger(__name__)

_COMPARISON = "-comparison"


class _Kept(Fields):
    left_out: int = 0  # held-out patients whom the study's other scores cover, and these do not


class KeptReport(Report, _Kept): ...


class KeptComparison(Comparison, _Kept): ...


def keep_to_send(state: SiteState, method: str, scores: KeptReport | KeptComparison) -> str:
    """Returns the name under which `send_kept_reports` gives its status."""
    name = method + _COMPARISON * isinstance(scores, Comparison)
    with locked(private_folder(state.outbox)):
        scores.write(state.outbox / f"{name}.json")
    return name


def send_kept_reports(state: SiteState, settings: SiteSettings) -> dict[str, str]:
    """Empty the outbox as far as the coordinator can be reached, and return each report's status."""
    with locked(private_folder(state.outbox)):
        return {path.stem: _send(state, settings, path) for path in sorted(state.outbox.glob("*.json"))}


def _send(state: SiteState, settings: SiteSettings, path: Path) -> str:
    """The site's policy is applied here, so it holds for a kept report even if it was tightened since."""
    status, method = "withheld", path.stem.removesuffix(_COMPARISON)
    kept = KeptReport.read(path) if method == path.stem else KeptComparison.read(path)
    values = kept.model_dump(exclude={"left_out"})
    scores: Report | Comparison
    if isinstance(kept, Report):
        kind, scores = "calibrated", Report(**values)
        reason = settings.withholds("calibrated_scores", kept.scores.patients, kept.left_out)
    else:
        kind, scores = "compared", Comparison(**values)
        reason = settings.withholds("comparison_scores", kept.patients, kept.left_out)
    if reason:
        log.warning("The %s scores of %s stay at this site: %s", kind, method, reason)
    else:
        try:
            state.endpoint(settings).post(scores)
            status = "sent"
        except (UnreachableError, DistrustError) as error:
            log.warning("%s The next 'fedct client report', 'compare' or 'join' sends these scores.", error)
            return "kept"
        except RefusedError as error:
            log.warning("%s", error)
            status = "refused"
    path.unlink()
    return status
