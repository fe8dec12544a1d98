"""The paper's three parts: Domain Bridging Encoder, Conditional Diffusion Denoiser and Refinement Decoder.

Images are (B, 1, S, S) from about -1 to 1, and constraints (B, 3, S, S).
"""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from fedct.core.methods.diffuce.backbone import Backbone, load_backbone, small_backbone, with_adapter
from fedct.core.methods.diffuce.settings import DiffuCESettings

_ATTENTION = r".*\.(to_q|to_k|to_v|to_out\.0)"
_ALL_LAYERS = r"\..*\.(conv1|conv2|to_q|to_k|to_v|to_out\.0)"


class LatentPath(nn.Module):
    def __init__(self, settings: DiffuCESettings) -> None:
        super().__init__()
        self.settings = settings
        backbone = load_backbone(settings.backbone) if settings.backbone else small_backbone(settings.width)
        self.backbone: Backbone = backbone
        self.bridge = with_adapter(backbone.vae, f"encoder{_ALL_LAYERS}", settings.rank)
        self.denoiser = with_adapter(backbone.unet, _ATTENTION, settings.rank)
        self.decoder = with_adapter(backbone.vae, f"decoder{_ALL_LAYERS}", settings.rank)
        self.critic = with_adapter(backbone.vae, f"encoder{_ALL_LAYERS}", settings.rank)
        # Each halving of the resolution needs one more layer to embed the constraints.
        widths = (16, 32, 96, 256, 256)[: backbone.latent_px.bit_length()]
        self.guides = nn.ModuleList(
            diffusers.ControlNetModel.from_unet(
                backbone.unet,
                conditioning_channels=3 // len(settings.control_scales),
                conditioning_embedding_out_channels=tuple(
                    min(n, backbone.unet.config.block_out_channels[0]) for n in widths
                ),
            )
            for _ in settings.control_scales
        )
        self.register_buffer("signal_shares", backbone.scheduler().alphas_cumprod, persistent=False)
        # The same noise for every slice: results repeat, and adjoining slices do not flicker.
        shape = (backbone.vae.config.latent_channels, *[settings.image_px // backbone.latent_px] * 2)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        self.register_buffer("noise", noise, persistent=False)
        self._samplers: dict[int, Any] = {}  # by steps; an export can trace a sampler, but not its set-up

    def forward(self, image: Tensor, constraints: Tensor, steps: int, shifts: Mapping[str, Tensor]) -> Tensor:
        """`shifts` are a site's own changes to the bridge's adapter."""
        return self.decode(self.denoised(image, constraints, steps, shifts), constraints)

    def denoised(
        self, image: Tensor, constraints: Tensor, steps: int, shifts: Mapping[str, Tensor]
    ) -> Tensor:
        latent = self.bridged(image, shifts) if self.settings.bridge else self.encode(image)
        return self._sample(latent, constraints, steps) if self.settings.denoiser else latent

    def encode(self, image: Tensor, vae: Any = None) -> Tensor:
        """The posterior's mean, by the stock encoder unless another is given."""
        vae = vae or self.backbone.vae
        return vae.encode(self.in_colour(image)).latent_dist.mean.float() * vae.config.scaling_factor

    def bridged(self, image: Tensor, shifts: Mapping[str, Tensor]) -> Tensor:
        weights = {name: self.bridge.encoder.get_parameter(name) + shift for name, shift in shifts.items()}
        moments = self.bridge.quant_conv(
            torch.func.functional_call(self.bridge.encoder, weights, self.in_colour(image))
        )
        return moments.chunk(2, dim=1)[0].float() * self.bridge.config.scaling_factor

    def decode(self, latent: Tensor, constraints: Tensor) -> Tensor:
        """Eqs. 14 and 15: after each block, add the stock decoder's features of the wavelet constraint."""
        if not self.settings.decoder:
            return self.plainly_decoded(latent, self.backbone.vae)
        features: list[Tensor] = []
        scale = self.settings.branch_scale * ("wavelet" in self.settings.constraints)
        with ExitStack() as hooks:
            if scale:
                for block in _blocks(self.backbone.vae):
                    hooks.enter_context(block.register_forward_hook(lambda _, __, out: features.append(out)))
                with torch.no_grad():
                    self.plainly_decoded(self.encode(2 * constraints[:, 2:] - 1), self.backbone.vae)
                for block in _blocks(self.decoder):
                    hooks.enter_context(
                        block.register_forward_hook(lambda _, __, out: out + scale * features.pop(0))
                    )
            return self.plainly_decoded(latent, self.decoder)

    def plainly_decoded(self, latent: Tensor, vae: Any) -> Tensor:
        return vae.decode(latent / vae.config.scaling_factor).sample.float().mean(1, keepdim=True)

    def in_colour(self, image: Tensor) -> Tensor:
        return image.expand(-1, self.backbone.vae.config.in_channels, -1, -1)

    def noised(self, latent: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """The forward process (eq. 6)."""
        share = self.get_buffer("signal_shares")[t].view(-1, 1, 1, 1)
        return share.sqrt() * latent + (1 - share).sqrt() * noise

    def predict(
        self, latent: Tensor, t: Tensor, prompts: Tensor, guided: Mapping[int, tuple[Tensor, float]]
    ) -> Tensor:
        """The U-Net's output. `guided` gives ControlNets, by their index, their constraints and scale."""
        downs, middles = [], []
        for index, (constraints, scale) in guided.items():
            down, middle = self.guides[index](latent, t, prompts, constraints, scale, return_dict=False)
            downs.append(down)
            middles.append(middle)
        return self.denoiser(
            latent,
            t,
            prompts,
            down_block_additional_residuals=[sum(level) for level in zip(*downs, strict=True)] or None,
            mid_block_additional_residual=sum(middles) if middles else None,
        ).sample.float()

    def timesteps(self, steps: int) -> tuple[Any, Tensor]:
        """A sampler, and its last `steps` time steps, which begin at about `start_step`."""
        if steps not in self._samplers:
            scheduler = self.backbone.scheduler()
            count = round(steps * scheduler.config.num_train_timesteps / self.settings.start_step)
            scheduler.set_timesteps(count)
            scheduler.set_begin_index(count - steps)
            self._samplers[steps] = scheduler
        unused = self._samplers[steps]
        tables = {id(value): value for value in vars(unused).values() if isinstance(value, Tensor)}
        return copy.deepcopy(unused, tables), unused.timesteps[unused.begin_index :]

    def _sample(self, latent: Tensor, constraints: Tensor, steps: int) -> Tensor:
        """Image to image: noise the latent, and denoise it under classifier-free guidance (eq. 10)."""
        settings, (scheduler, times) = self.settings, self.timesteps(steps)
        latent = self.noised(latent, self.get_buffer("noise"), times[:1].to(latent.device))
        empty, prompt = (one.expand(len(latent), -1, -1) for one in self.backbone.prompts)

        def guided(planes: Tensor) -> dict[int, tuple[Tensor, float]]:
            parts = planes.chunk(max(1, len(self.guides)), dim=1)
            return {n: (parts[n], scale) for n, scale in enumerate(settings.control_scales) if scale}

        for t in times:
            now = t.to(latent.device).expand(len(latent))
            output = self.predict(latent, now, prompt, guided(constraints))
            if settings.guidance_weight:
                on_prompt = settings.guidance_on == "prompt"
                free = self.predict(
                    latent, now, empty if on_prompt else prompt, guided(constraints * on_prompt)
                )
                output = output + settings.guidance_weight * (output - free)
            with torch.autocast(latent.device.type, enabled=False):
                latent = scheduler.step(output, t, latent).prev_sample
        return latent


def _blocks(vae: Any) -> list[nn.Module]:
    return [vae.decoder.mid_block, *vae.decoder.up_blocks]
