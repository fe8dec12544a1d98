"""A study's settings, and how a start relates to the study that is already there."""

import json
import logging
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from fedct.config import DEFAULT_PRESET, build_method, load_recipe
from fedct.core.limits import require_within
from fedct.core.methods.corediff.method import CoreDiff
from fedct.core.methods.registry import STUDY_METHODS
from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.server_folder import ServerFolder, StudyFolder
from fedct.federation.strategy import StrategySettings
from fedct.federation.study import Event, MethodPlan, Plan, Study
from fedct.presence import is_present
from fedct.settings import parse_settings, read_settings
from fedct.storage.model_file import STARTER, STARTER_FILE, Model, load_model, located

log = logging.getLogger(__name__)

_PLAN_KEYS = {"methods", "preset", "rounds", "recipes", "strategy", "seed", "init"}


@dataclass(frozen=True)
class StudySettings:
    """docs/federation.md explains each."""

    methods: tuple[str, ...] = STUDY_METHODS
    preset: str = DEFAULT_PRESET
    rounds: int | None = None  # of each method, but at least one for each of its stages
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)
    strategy: StrategySettings = field(default_factory=StrategySettings)
    seed: int = 0
    init: tuple[Path, ...] = ()  # models to start from
    # The rest may change between two starts.
    max_epsilon: float | None = None  # demands privacy of every site, and at most this much for the study
    min_sites: int | None = None
    gather_s: float = 60
    round_deadline_s: float = 3600
    score_every: int = 1
    update_bits: Literal[16, 32] = 16
    max_norm_ratio: float = 4
    max_share_ratio: float = 5
    max_share: float = 0.4
    address: str | None = None
    listen: str | None = None
    tracking_uri: str | None = None

    def __post_init__(self) -> None:
        if not self.methods or len(set(self.methods)) < len(self.methods):
            raise ValueError(f"methods is {list(self.methods)}, but must name one or more methods, once each")
        if strays := self.recipes.keys() - set(self.methods):
            raise ValueError(f"recipes names {min(strays)!r}, but the methods are {', '.join(self.methods)}")
        require_within(1, 100_000, rounds=self.rounds, score_every=self.score_every)
        require_within(1e-3, 1e4, max_epsilon=self.max_epsilon)
        require_within(0, 2**32, seed=self.seed)
        require_within(1, 1000, min_sites=self.min_sites)
        require_within(0, 30 * 86400, gather_s=self.gather_s)
        require_within(1, 30 * 86400, round_deadline_s=self.round_deadline_s)
        require_within(1, 1e9, max_norm_ratio=self.max_norm_ratio, max_share_ratio=self.max_share_ratio)
        require_within(0.34, 1, max_share=self.max_share)
        for address in (self.address, self.listen):
            if address is not None:
                Address.parse(address)
        if self.tracking_uri is not None and "://" not in self.tracking_uri:
            raise ValueError("tracking_uri must be a URI, such as https://mlflow.example.org")

    def plan(self, source: str, initial: Mapping[str, Model] = {}) -> Plan:
        """`initial` holds the models of `init`, by method."""
        if strays := initial.keys() - set(self.methods):
            raise InputError(f"{source}: init names a {min(strays)} model. Add that method, or leave it out.")
        methods = {}
        for name in self.methods:
            changes, start = self.recipes.get(name, {}), initial.get(name)
            if start and changes.get("model"):
                raise InputError(
                    f"{source}: init fixes the model's settings. Leave recipes.{name}.model out."
                )
            if start:
                changes = changes | {"model": asdict(start.method.settings)}
            recipe = load_recipe(name, self.preset, changes, f"{source}: recipes.{name}")
            round_steps = recipe.training.round_steps
            rounds = self.rounds or max(1, recipe.training.steps // round_steps)
            try:
                recipe = replace(recipe, training=replace(recipe.training, steps=rounds * round_steps))
            except ValueError as error:
                raise InputError(f"{source}: {error}. Lower rounds or round_steps.") from None
            stages = recipe.training.divided(rounds, build_method(name, recipe.model).stages())
            methods[name] = MethodPlan(
                recipe=asdict(recipe), stages=tuple(stages.items()), initial_model=start.id if start else None
            )
        return Plan(methods=methods, strategy=asdict(self.strategy), seed=self.seed)


def choose_study(
    folder: ServerFolder, config: Path | None, options: Mapping[str, Any], new: bool
) -> tuple[StudyFolder, Study, StudySettings]:
    """The study to run: the current one, or the next. Writes nothing.

    Options are laid over the file or, without a file, over the settings of the last start.
    """
    current = folder.current_study()
    stored = Study.read(current.definition) if current else None
    given = stored.given if stored and not (new or config) else {}
    given = given | (_spelt_out(read_settings(config), config.parent) if config else {})
    given |= _spelt_out(options, Path())
    if stored and not new:  # a study keeps its strategy, whatever the default has become
        given = {"strategy": stored.plan.strategy} | given
    source = str(config or "The study's settings")
    settings = parse_settings(StudySettings, given, source)
    if current and stored and not (new or config or _PLAN_KEYS & options.keys()):
        return current, stored.model_copy(update={"given": given}), settings
    if initial := _initial_models(settings.init):
        preset = next(iter(initial.values())).provenance.get("preset", DEFAULT_PRESET)
        given = {"methods": list(initial), "preset": preset} | given
        settings = parse_settings(StudySettings, given, source)
    study = Study(id=secrets.token_hex(8), plan=settings.plan(source, initial), given=given)
    if not (current and stored):
        return folder.next_study(), study, settings
    # The same request goes on with the stored plan, even if a later release has other presets or another starter.
    plan = stored.plan if _request(given, study.plan) == _request(stored.given, stored.plan) else study.plan
    before, after = stored.plan.flat(), plan.flat()
    changed = next((key for key in before | after if before.get(key) != after.get(key)), None)
    if new:
        finished = all(is_present(current.model(name)) for name in stored.plan.methods)
        if changed or finished or len(folder.studies()) == 1:
            # The address is the roster's, and stays.
            if not config and (ended := stored.given.keys() - given.keys() - _PLAN_KEYS - {"address"}):
                log.warning(
                    "A new study begins from the defaults, so it lacks the last one's %s. To keep any, "
                    "start it again with that option or with --config.",
                    ", ".join(sorted(ended)),
                )
            return folder.next_study(), study, settings
        log.info("This command began an unfinished study, which goes on. To begin afresh, change its seed.")
    if changed is None:
        return current, study.model_copy(update={"id": stored.id, "plan": plan}), settings
    if not (is_present(current.checkpoint) or Event.read_journal(current.history)):
        log.info("The settings have changed, and no round had finished: the study starts afresh.")
        return current, study, settings
    raise InputError(
        f"The study in {current.path} has {changed} = {before.get(changed)}, but these settings give "
        f"{after.get(changed)}. Run 'fedct server start' alone to go on with it, or add --new to begin "
        "another study. Its files are kept either way."
    )


def _request(given: Mapping[str, Any], plan: Plan) -> str:
    """What the user asked for, without what the presets filled in."""
    asked = {key: given.get(key) for key in sorted(_PLAN_KEYS - {"strategy", "init"})}
    initial = {name: method.initial_model for name, method in plan.methods.items()}
    if any(Path(path).match(STARTER_FILE) for path in given.get("init", ())):
        initial[CoreDiff.name] = STARTER
    return json.dumps([asked, plan.strategy, initial], sort_keys=True, default=str)


def _spelt_out(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Settings without their short forms, and with paths that no longer depend on `base`."""
    given = dict(values)
    if isinstance(given.get("strategy"), str):
        given["strategy"] = {"name": given["strategy"]}
    for name in ("methods", "init"):
        if isinstance(given.get(name), str | Path):
            given[name] = [given[name]]
    if isinstance(given.get("init"), list | tuple):
        given["init"] = [_anchored(Path(str(path)).expanduser(), base) for path in given["init"]]
    return given


def _anchored(model: Path, base: Path) -> str:
    return str((base / (model if (base / model).is_file() else located(model))).absolute())


def _initial_models(paths: tuple[Path, ...]) -> dict[str, Model]:
    models = {model.method.name: model for model in map(load_model, paths)}
    if len(models) < len(paths):
        raise InputError("init names two models of one method. Keep one for each method.")
    return models
