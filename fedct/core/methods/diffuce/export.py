"""Write a model's parts in the formats of peft and diffusers."""

from pathlib import Path
from typing import Any

import peft
import safetensors.torch

from fedct.core.methods.diffuce.backbone import PROMPTS_FILE
from fedct.core.methods.diffuce.method import DiffuCE


def export_parts(method: DiffuCE, folder: Path) -> None:
    """`denoiser` goes on the U-Net, `bridge` and `decoder` on the autoencoder."""
    path = method.path
    for name in ("denoiser", "bridge", "decoder"):
        view: Any = path.get_submodule(name)
        view.peft_config["default"].save_pretrained(folder / name)
        state = peft.get_peft_model_state_dict(view, save_embedding_layers=False)
        tensors = {f"base_model.model.{key}": value.contiguous() for key, value in state.items()}
        safetensors.torch.save_file(tensors, folder / name / "adapter_model.safetensors")
    for index, guide in enumerate(path.guides):
        guide.save_pretrained(folder / f"controlnet-{index}")  # type: ignore[operator]
    if not method.settings.backbone:
        backbone, place = path.backbone, folder / "backbone"
        for name, part in {
            "vae": backbone.vae,
            "unet": backbone.unet,
            "scheduler": backbone.scheduler(),
        }.items():
            part.save_pretrained(place / name)
        safetensors.torch.save_file({"prompts": backbone.prompts.detach()}, place / PROMPTS_FILE)
