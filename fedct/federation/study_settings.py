"""A study's settings, and how a start relates to the study that is already there."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fedct.config import DEFAULT_PRESET, build_method, load_recipe, parse_settings, read_settings
from fedct.core.limits import require_within
from fedct.core.methods.registry import METHOD_NAMES
from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.server_folder import ServerFolder, StudyFolder
from fedct.federation.strategy import StrategySettings
from fedct.federation.study import Event, MethodPlan, Plan, Study

log = logging.getLogger(__name__)

_PLAN_KEYS = {"methods", "preset", "rounds", "recipes", "strategy", "seed"}


@dataclass(frozen=True)
class StudySettings:
    """docs/federation.md explains each."""

    methods: tuple[str, ...] = METHOD_NAMES
    preset: str = DEFAULT_PRESET
    rounds: int | None = None  # of each method, but at least one for each of its stages
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)
    strategy: StrategySettings = field(default_factory=StrategySettings)
    seed: int = 0
    # The rest may change between two starts.
    min_sites: int | None = None
    gather_s: float = 60
    round_deadline_s: float = 3600
    score_every: int = 1
    address: str | None = None
    listen: str | None = None
    tracking_uri: str | None = None

    def __post_init__(self) -> None:
        if not self.methods or len(set(self.methods)) < len(self.methods):
            raise ValueError(f"methods is {list(self.methods)}, but must name one or more methods, once each")
        if strays := self.recipes.keys() - set(self.methods):
            raise ValueError(f"recipes names {min(strays)!r}, but the methods are {', '.join(self.methods)}")
        require_within(1, 100_000, rounds=self.rounds, score_every=self.score_every)
        require_within(0, 2**32, seed=self.seed)
        require_within(1, 1000, min_sites=self.min_sites)
        require_within(0, 30 * 86400, gather_s=self.gather_s)
        require_within(1, 30 * 86400, round_deadline_s=self.round_deadline_s)
        for address in (self.address, self.listen):
            if address is not None:
                Address.parse(address)
        if self.tracking_uri is not None and "://" not in self.tracking_uri:
            raise ValueError("tracking_uri must be a URI, such as https://mlflow.example.org")

    def plan(self, source: str) -> Plan:
        methods = {}
        for name in self.methods:
            recipe = load_recipe(name, self.preset, self.recipes.get(name), f"{source}: recipes.{name}")
            round_steps = recipe.training.round_steps
            rounds = self.rounds or max(1, recipe.training.steps // round_steps)
            try:
                recipe = replace(recipe, training=replace(recipe.training, steps=rounds * round_steps))
            except ValueError as error:
                raise InputError(f"{source}: {error}. Lower rounds or round_steps.") from None
            stages = recipe.training.divided(rounds, build_method(name, recipe.model).stages())
            methods[name] = MethodPlan(recipe=asdict(recipe), stages=tuple(stages.items()))
        return Plan(methods=methods, strategy=asdict(self.strategy), seed=self.seed)


def choose_study(
    folder: ServerFolder, config: Path | None, options: Mapping[str, Any], new: bool
) -> tuple[StudyFolder, Study, StudySettings]:
    """The study to run: the current one, or the next. Writes nothing.

    Options are laid over the file or, without a file, over the settings of the last start.
    """
    current = None if new else folder.current_study()
    stored = Study.read(current.definition) if current else None
    remembered = stored.given if stored else {}
    given = {**(read_settings(config) if config else remembered), **options}
    if isinstance(given.get("methods"), str):
        given["methods"] = [given["methods"]]
    if isinstance(given.get("strategy"), str):
        given["strategy"] = {"name": given["strategy"]}
    source = str(config or "The study's settings")
    settings = parse_settings(StudySettings, given, source)
    if current and stored and not config and not _PLAN_KEYS & options.keys():
        return current, stored.model_copy(update={"given": given}), settings
    study = Study(id=secrets.token_hex(8), plan=settings.plan(source), given=given)
    if not (current and stored):
        return folder.next_study(), study, settings
    before, after = stored.plan.flat(), study.plan.flat()
    changed = next((key for key in before | after if before.get(key) != after.get(key)), None)
    if changed is None:
        return current, study.model_copy(update={"id": stored.id}), settings
    if not (current.checkpoint.exists() or Event.read_journal(current.history)):
        log.info("The settings have changed, and no round had finished: the study starts afresh.")
        return current, study, settings
    raise InputError(
        f"The study in {current.path} has {changed} = {before.get(changed)}, but these settings give "
        f"{after.get(changed)}. Run 'fedct server start' alone to go on with it, or add --new to begin "
        "another study. Its files are kept either way."
    )
