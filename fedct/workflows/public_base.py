"""A model that has seen no patient, for private training to start from."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from fedct.config import Recipe, build_method
from fedct.progress import Progress, silent
from fedct.storage.cache import Cache, key_of
from fedct.storage.home import home_folder
from fedct.storage.model_file import Model, load_model, save_model
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.site_data import DataSettings, load_site_data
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
        with TemporaryDirectory() as scratch:
            for number, cutoff in enumerate(_KERNEL_CUTOFFS):
                write_phantom_site(Path(scratch) / str(number), 4, 4, 256, _FIRST_SEED + number, cutoff)
            try:
                settings = DataSettings(held_out_share=0)
                data = load_site_data(
                    Path(scratch), settings, method.degradation, device=device, progress=progress
                )
                train_stages(method, data, recipe.training, device, progress=progress)
            finally:
                shutil.rmtree(Cache(Path(scratch)).folder)
        provenance = {"preset": recipe.preset, "training": asdict(recipe.training), "public": True}
        save_model(path, method, provenance, replace=True)
    return load_model(path)
