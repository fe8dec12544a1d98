"""What a cohort and a budget allow, before anything trains."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedct.errors import InputError
from fedct.privacy.settings import SHORT_FORMS, PrivacySettings
from fedct.progress import Progress, silent
from fedct.settings import parse_settings, read_settings
from fedct.storage.cache import Cache
from fedct.workflows.holdings import own_site
from fedct.workflows.privacy_budget import Budget, PrivacyPlan
from fedct.workflows.site_data import read_site
from fedct.workflows.split import HELD_OUT_SHARE


def privacy_settings(values: Mapping[str, Any] | None, source: str, **options: Any) -> PrivacySettings | None:
    """A `privacy` section, with the options that were given laid over it. None if neither says anything."""
    given = {name: value for name, value in options.items() if value is not None}
    if values is None and not given:
        return None
    if not isinstance(values, Mapping | None):
        raise InputError(
            f"{source}: privacy is {values!r:.80}, but must hold settings, such as 'epsilon: 8'."
        )
    return parse_settings(PrivacySettings, {**(values or {}), **given}, f"{source}: privacy")


def plan_privacy(
    data: Path | str | None = None,
    *,
    patients: int | None = None,
    site: str | None = None,
    config: Path | None = None,
    progress: Progress = silent,
    **options: Any,
) -> PrivacyPlan:
    """For the patients in `data`, or for so many who train. `options` are privacy settings, such as `epsilon`."""
    if (data is None) == (patients is None) or (patients is not None and patients < 1):
        raise InputError("Give either --data, or --patients with the number who would train.")
    values = read_settings(config) if config else {}
    short = {name: values[name] for name in SHORT_FORMS if name in values and options.get(name) is None}
    options |= short
    settings = privacy_settings(values.get("privacy") or {}, str(config or "The settings"), **options)
    assert settings
    folder = own_site(site)
    budget = Budget(folder, settings)
    if data is not None:
        # A site file has this setting at its top, and a training's file under `data`.
        section = values["data"] if isinstance(values.get("data"), Mapping) else values
        share = section.get("held_out_share", HELD_OUT_SHARE)
        index = read_site(Path(data), "low_dose", Cache(Path(data)), progress)
        patients = len(index.split(share, folder.split, remember=False, each_alone=True).training)
    budget.require_hope(patients or 0)
    return budget.plan("", patients or 0, settings.steps)
