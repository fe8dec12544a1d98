"""What a method starts from in a study: nothing, the model that the plan names, or a base for private sites."""

from dataclasses import replace
from pathlib import Path

from fedct.config import load_recipe
from fedct.core.hardware import choose_device
from fedct.federation.global_model import GlobalModel
from fedct.federation.server_folder import StudyFolder
from fedct.federation.study import Plan
from fedct.storage.model_file import save_model
from fedct.workflows.public_base import public_base


def first_model(folder: StudyFolder, plan: Plan, name: str, begun: bool) -> Path | None:
    """Until a round has built on it, a stored base does not count: the study's settings may have changed since."""
    if plan.methods[name].initial_model:
        return folder.initial_model(name)
    if not begun:
        folder.base_model(name).unlink(missing_ok=True)
    return folder.base_model(name) if folder.base_model(name).exists() else None


def on_public_base(folder: StudyFolder, plan: Plan, model: GlobalModel) -> GlobalModel:
    """An adapter can only adjust what a model already does, so one that has learnt nothing yet is replaced."""
    if model.rounds_done or model.plan.initial_model:
        return model
    name, recipe = model.recipe.method, model.recipe
    # The study's own length may be a few rounds, which would make a poor base.
    training = replace(recipe.training, steps=load_recipe(name, recipe.preset).training.steps)
    base = public_base(replace(recipe, training=training), choose_device())
    save_model(folder.base_model(name), base.method, base.provenance, replace=True)
    return GlobalModel(plan, name, folder.base_model(name))
