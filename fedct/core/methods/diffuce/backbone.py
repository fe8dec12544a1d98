"""The latent diffusion model under the adapters: a Stable Diffusion checkpoint, or a small one of its classes."""

import copy
import hashlib
import os
from pathlib import Path
from typing import Any

import diffusers
import peft
import safetensors.torch
import torch
from torch import Tensor, nn

from fedct.errors import InputError

PROMPTS = ("", "a clean CT image")
PROMPTS_FILE = "prompts.safetensors"  # stands in for the text encoder that a small backbone lacks
_LATENT_CHANNELS = 8
_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}  # Stable Diffusion's


class Backbone(nn.Module):
    def __init__(self, vae: Any, unet: Any, schedule: dict[str, Any], prompts: Tensor) -> None:
        super().__init__()
        self.vae, self.unet, self.schedule = vae, unet, schedule
        self.prompts = nn.Parameter(prompts)  # (2, tokens, width): the empty prompt, then ours

    @property
    def latent_px(self) -> int:
        """Pixels along each side of one latent cell."""
        return 2 ** (len(self.vae.config.block_out_channels) - 1)

    def scheduler(self) -> Any:
        """A fresh UniPC sampler: it keeps its earlier steps."""
        return diffusers.UniPCMultistepScheduler.from_config(self.schedule, timestep_spacing="trailing")

    def fingerprint(self) -> Tensor:
        """A SHA-256 of the weights, as floats, so that it is stored and sent with the adapters."""
        digest = hashlib.sha256()
        for name, value in sorted({**self.vae.state_dict(), **self.unet.state_dict()}.items()):
            digest.update(name.encode())
            digest.update(value.cpu().contiguous().numpy().data)
        return torch.tensor(list(digest.digest()), dtype=torch.float32)


def small_backbone(width: int) -> Backbone:
    vae = diffusers.AutoencoderKL(
        in_channels=1,
        out_channels=1,
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(width, 2 * width, 2 * width),
        latent_channels=_LATENT_CHANNELS,
        norm_num_groups=2,
        scaling_factor=1.0,
        mid_block_add_attention=False,
    )
    unet = diffusers.UNet2DConditionModel(
        in_channels=_LATENT_CHANNELS,
        out_channels=_LATENT_CHANNELS,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(2 * width, 4 * width),
        layers_per_block=1,
        cross_attention_dim=2 * width,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    return Backbone(vae, unet, _SCHEDULE, torch.randn(len(PROMPTS), 4, 2 * width))


def load_backbone(name: str) -> Backbone:
    """From a folder or the hub's cache. Only FEDCT_BACKBONE, which no model or coordinator sets, may download."""
    chosen = os.environ.get("FEDCT_BACKBONE")
    source, found = chosen or name, {"local_files_only": not chosen}
    weights = found | {"use_safetensors": True, "torch_dtype": torch.float32}
    try:
        vae = diffusers.AutoencoderKL.from_pretrained(source, subfolder="vae", **weights)
        unet = diffusers.UNet2DConditionModel.from_pretrained(source, subfolder="unet", **weights)
        schedule = diffusers.UniPCMultistepScheduler.load_config(source, subfolder="scheduler", **found)
        prompts = _prompts(source, found)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        reason = str(error).splitlines()[0][:200]
        if not chosen and not Path(name).is_dir():
            reason = f"it is no folder, and the hub's cache has no whole copy ({reason})."
        raise InputError(
            f"Cannot load the backbone {name}{f' from {chosen}' if chosen else ''}: {reason} "
            "Set FEDCT_BACKBONE to its folder, or to its hub id to download it. It needs vae, unet, scheduler, "
            "text_encoder and tokenizer, with safetensors weights."
        ) from None
    latents, inputs = vae.config.latent_channels, unet.config.in_channels
    if (
        latents != inputs
        or prompts.shape[-1] != unet.config.cross_attention_dim
        or unet.config.addition_embed_type
    ):
        raise InputError(
            f"The backbone {source} is no text-to-image model in the layout of Stable Diffusion 1 or 2."
        )
    kept = (*_SCHEDULE, "num_train_timesteps", "prediction_type", "trained_betas")
    return Backbone(vae, unet, {key: schedule[key] for key in kept if key in schedule}, prompts)


def with_adapter(model: Any, layers: str, rank: int) -> Any:
    """A view of a model that shares its weights, with a LoRA on the layers that match."""
    view = copy.deepcopy(model, {id(value): value for value in model.parameters()})
    return peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), view)


def _prompts(source: str, found: dict[str, Any]) -> Tensor:
    if (Path(source) / PROMPTS_FILE).is_file():
        return safetensors.torch.load_file(Path(source) / PROMPTS_FILE)["prompts"]
    from transformers import CLIPTextModel, CLIPTokenizer

    tokenizer = CLIPTokenizer.from_pretrained(source, subfolder="tokenizer", **found)
    encoder = CLIPTextModel.from_pretrained(source, subfolder="text_encoder", use_safetensors=True, **found)
    length = encoder.config.max_position_embeddings
    tokens = tokenizer(list(PROMPTS), padding="max_length", max_length=length, return_tensors="pt")
    with torch.no_grad():
        return encoder(tokens.input_ids).last_hidden_state.float()
