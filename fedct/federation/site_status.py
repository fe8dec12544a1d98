"""What a site holds, and what has left it."""

from collections import Counter
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from fedct.errors import FedctError
from fedct.federation.records import is_locked
from fedct.federation.site_policy import SitePolicy
from fedct.federation.site_privacy import require_ledgers, unprotected_updates
from fedct.federation.site_state import SiteState
from fedct.privacy.settings import UNIT
from fedct.storage.calibration_file import site_calibrations
from fedct.storage.home import find_site
from fedct.storage.model_file import load_model
from fedct.storage.privacy_ledger import Ledgers
from fedct.workflows.holdings import ids_in_use


def site_status(site: str | None = None, *, home: Path | None = None) -> dict[str, Any]:
    """What `fedct client status --json` prints. docs/federation.md lists the keys."""
    state = SiteState(find_site(site, home))
    settings, _ = state.settings()
    models = {path.stem: {"path": str(path), "id": load_model(path).id} for path in state.folder.models()}
    sent, in_use = state.sent.read(), ids_in_use(state.folder)
    personal = {name: state.folder.personal_model(model["id"]) for name, model in models.items()}
    return {
        "site": state.folder.name,
        "running": is_locked(state.folder.path),
        "address": state.endpoint(settings).address if state.membership.exists() else None,
        "data": settings.data and str(settings.data),
        "dose_fraction": settings.dose_fraction,
        **{field.name: getattr(settings, field.name) for field in fields(SitePolicy)},
        "model": next((model["path"] for model in models.values()), None),
        "models": models,
        "personalised": {name: str(path) for name, path in personal.items() if path.exists()},
        "calibrations": [
            {
                "path": str(path),
                "method": calibration.method,
                "protocol": str(calibration.protocol),
                "objective": calibration.objective,
                "kept": calibration.kept,
                "current": calibration.model_id in in_use,
            }
            for path, calibration in site_calibrations(state.folder)
        ],
        **_privacy(state, settings),
        "cohorts": _cohorts(Ledgers(state.folder)),
        "unprotected_updates": unprotected_updates(state),
        "sent": {
            "messages": dict(Counter(departure.kind for departure in sent)),
            "with_scores": sum("scores" in departure.fields for departure in sent),
            "bytes": sum(departure.size_bytes for departure in sent),
            "log": str(state.sent.path),
        },
        "kept_reports": sorted(path.stem for path in state.outbox.glob("*.json")),
    }


def _cohorts(ledgers: Ledgers) -> dict[str, dict[str, Any]]:
    """Every ledger, also one that only `fedct train` has charged. An unreadable one has no epsilon."""
    cohorts: dict[str, dict[str, Any]] = {}
    for name in ledgers.cohorts():
        cohorts[name] = {"epsilon": None, "delta": None, "ledger": str(ledgers.path(name))}
        with suppress(FedctError):
            entries = ledgers.read(name)
            cohorts[name] |= {"epsilon": entries.epsilon, "delta": entries.delta}
    return cohorts


def _privacy(state: SiteState, policy: SitePolicy) -> dict[str, Any]:
    """A missing or damaged ledger is an error here too: it must not read as nothing spent."""
    if not (privacy := policy.privacy):
        return dict.fromkeys(("epsilon", "delta", "unit", "epsilon_budget", "ledger"))
    require_ledgers(state, policy)
    entries = (ledgers := Ledgers(state.folder)).read(privacy.cohort)
    return {
        "privacy": asdict(privacy),
        "epsilon": entries.epsilon,
        "delta": entries.delta if entries.charges else privacy.delta,
        "unit": UNIT,
        "epsilon_budget": privacy.epsilon,
        "ledger": str(ledgers.path(privacy.cohort)),
    }
