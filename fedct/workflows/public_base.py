"""Generated patients, and a model that has seen no others, for private training to start from."""

import logging
from dataclasses import asdict, replace

import filelock
import torch

from fedct.config import Recipe, build_method, load_recipe
from fedct.core.protocol import Degradation
from fedct.progress import Progress, silent
from fedct.storage.cache import key_of
from fedct.storage.home import home_folder, private_folder
from fedct.storage.model_file import Model, load_model, save_model
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.site_data import DataSettings, SiteData, load_site_data
from fedct.workflows.stages import train_stages

log = logging.getLogger(__name__)

_KERNEL_CUTOFFS = (0.3, 0.4, 0.55)
_FIRST_SEED = 9000  # apart from the phantoms that users and demos generate


def public_base(recipe: Recipe, device: torch.device, progress: Progress = silent) -> Model:
    """Trained by the recipe on generated patients, once on each machine."""
    path = home_folder() / "bases" / f"{recipe.method}-{key_of(asdict(recipe))}.safetensors"
    if not path.exists():
        log.info("Private training needs a base, so %s first trains on generated patients.", recipe.method)
        method = build_method(recipe.method, recipe.model)
        data = public_data(method.degradation, device, progress)
        train_stages(method, data, recipe.training, device, progress=progress)
        provenance = {"preset": recipe.preset, "training": asdict(recipe.training), "public": True}
        save_model(path, method, provenance, replace=True)
    return load_model(path)


def at_preset_length(recipe: Recipe) -> Recipe:
    """A study's recipe, for a base: the study's own length may be a few rounds, which would make a poor one."""
    steps = load_recipe(recipe.method, recipe.preset).training.steps
    return replace(recipe, training=replace(recipe.training, steps=steps))


def public_data(degradation: Degradation, device: torch.device, progress: Progress = silent) -> SiteData:
    """Twelve generated patients, at a quarter of the dose."""
    folder = private_folder(home_folder() / "bases" / "patients")
    with filelock.FileLock(folder.with_suffix(".lock"), mode=0o600):
        for number, cutoff in enumerate(_KERNEL_CUTOFFS):
            if not (folder / str(number)).exists():
                write_phantom_site(folder / str(number), 4, 4, 256, _FIRST_SEED + number, cutoff)
        log.info("Preparing generated patients, which guide private training.")
        return load_site_data(
            folder, DataSettings(held_out_share=0), degradation, device=device, progress=progress
        )
