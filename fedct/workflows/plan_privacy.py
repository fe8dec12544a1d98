"""What a cohort and a budget allow, before anything trains."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedct.errors import InputError
from fedct.privacy.settings import PrivacySettings, in_section
from fedct.progress import Progress, silent
from fedct.settings import parse_settings, read_settings
from fedct.storage.cache import Cache
from fedct.workflows.holdings import own_site
from fedct.workflows.privacy_budget import Budget, PrivacyPlan
from fedct.workflows.site_data import DataSettings, read_site


def privacy_settings(values: Mapping[str, Any] | None, source: str, **options: Any) -> PrivacySettings | None:
    """A `privacy` section, with the options that were given laid over it. None if neither says anything."""
    given = {name: value for name, value in options.items() if value is not None}
    if values is None and not given:
        return None
    if "epsilon" not in (given := {**(values or {}), **given}):
        parse_settings(PrivacySettings, given | {"epsilon": 1}, f"{source}: privacy")  # it may be misspelt
        raise InputError("Privacy needs a budget. Give --epsilon, or set epsilon in the --config file.")
    return parse_settings(PrivacySettings, given, f"{source}: privacy")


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
    source = str(config or "The settings")
    values = in_section(read_settings(config), source) if config else {}
    settings = privacy_settings(values.get("privacy", {}), source, **options)
    assert settings
    folder = own_site(site)
    budget = Budget(folder, settings)
    if data is not None:
        # A site file has this setting at its top, and a training's file under `data`.
        section = values["data"] if isinstance(values.get("data"), Mapping) else values
        own = {name: value for name, value in section.items() if name == "held_out_share"}
        share = parse_settings(DataSettings, own, source).held_out_share
        index = read_site(Path(data), "low_dose", Cache(Path(data)), progress)
        training = index.split(share, folder.split, remember=False, each_alone=True).training
        budget.admit(training)
        patients = len(training)
    budget.require_hope(patients or 0)
    return budget.plan("", patients or 0, settings.steps)
