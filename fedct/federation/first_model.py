"""What a method starts from in a study: nothing, the model that the plan names, or a base for private sites."""

from pathlib import Path

from fedct.core.hardware import choose_device
from fedct.federation.global_model import GlobalModel
from fedct.federation.server_folder import StudyFolder
from fedct.federation.study import Plan
from fedct.presence import is_present
from fedct.storage.model_file import save_model
from fedct.workflows.public_base import at_preset_length, public_base


def first_model(folder: StudyFolder, plan: Plan, name: str, begun: bool) -> Path | None:
    """Until a round has built on it, a stored base does not count: the study's settings may have changed since."""
    if plan.methods[name].initial_model:
        return folder.initial_model(name)
    if not begun:
        folder.base_model(name).unlink(missing_ok=True)
    return folder.base_model(name) if is_present(folder.base_model(name)) else None


def on_public_base(folder: StudyFolder, plan: Plan, model: GlobalModel) -> GlobalModel:
    """An adapter can only adjust what a model already does, so one that has learnt nothing yet is replaced."""
    if model.rounds_done or model.plan.initial_model:
        return model
    name, base = model.recipe.method, public_base(at_preset_length(model.recipe), choose_device())
    save_model(folder.base_model(name), base.method, base.provenance, replace=True)
    return GlobalModel(plan, name, folder.base_model(name))
