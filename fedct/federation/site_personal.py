"""Give a site its own version of a study's final model. Nothing of it leaves."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedct.core.hardware import choose_device
from fedct.errors import InputError
from fedct.federation.site_state import SiteState
from fedct.presence import is_present
from fedct.progress import Progress, silent
from fedct.storage.home import find_site
from fedct.storage.model_file import save_model
from fedct.workflows.holdings import calibrations_of, personalised, recipe_of
from fedct.workflows.personalise import DEFAULT_STEPS, personalise

log = logging.getLogger(__name__)


def personalise_site(
    site: str | None = None,
    *,
    method: str | None = None,
    steps: int = DEFAULT_STEPS,
    home: Path | None = None,
    progress: Progress = silent,
) -> dict[str, dict[str, Any]]:
    """By method: the `gain_db`, and the `model` that calibrating and denoising now use, or None if it did not help."""
    if not 1 <= steps <= 10**6:
        raise InputError(f"steps is {steps}, but must be between 1 and 1,000,000.")
    state = SiteState(find_site(site, home))
    settings, _ = state.settings()
    device, results = choose_device(settings.device), {}
    for model in state.study_models(method):
        name, path = model.method.name, state.folder.personal_model(model.id)
        if earlier := personalised(state.folder, model):
            log.info("%s is already personalised. To do it anew, add --remove first.", name)
            results[name] = earlier.provenance["personalised"] | {"model": path}
            continue
        data = state.data(settings, model.method.degradation, device, progress)
        own = personalise(model.method, data, recipe_of(model).training, device, steps, progress)
        facts = {"numbers": own.numbers, "steps": steps, "gain_db": asdict(own.gain_db)}
        if own.helps:
            # No guarantee of the study's covers what was learnt here.
            inherited = {key: value for key, value in model.provenance.items() if key != "privacy"}
            save_model(path, own.method, inherited | {"initial_model": model.id, "personalised": facts})
            if calibrations_of(model, state.folder):
                log.warning(
                    "The calibrations of %s are for the model that this replaces. Calibrate again.", name
                )
        results[name] = facts | {"model": path if own.helps else None}
    return results


def remove_personal(
    site: str | None = None, *, method: str | None = None, home: Path | None = None
) -> list[str]:
    """Go back to the study's models, with the calibrations that they had. Returns the methods that changed."""
    state, changed = SiteState(find_site(site, home)), []
    for model in state.study_models(method):
        if is_present(path := state.folder.personal_model(model.id)):
            path.unlink()
            changed.append(model.method.name)
    return changed
