"""DiffuCE: a latent diffusion model with adapters, which advises a correction of the cone-beam slice."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fedct.core.cone_beam_slices import WholeSlices
from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.hu_correction import corrected
from fedct.core.imaging import field_of_view
from fedct.core.methods.diffuce import losses
from fedct.core.methods.diffuce.alignment import AFTER, BEFORE, align, bridge_shifts, shading_share
from fedct.core.methods.diffuce.constraints import constraints
from fedct.core.methods.diffuce.correction import OVERVIEW_PX, Detail, Shading, density_share, spread, trusted
from fedct.core.methods.diffuce.latent_path import LatentPath
from fedct.core.methods.diffuce.resizing import resized
from fedct.core.methods.diffuce.settings import MOST_STEPS, DiffuCESettings
from fedct.core.methods.method import Aligned, Alignment, Method, Objective, Restore, Stage
from fedct.errors import InputError

_LOSS_UNIT_HU = 50.0
_AIR_WEIGHT = 0.3
# Of steps in which the correction learns without the latent path, and so never leans on it.
_UNADVISED_SHARE = 0.5


class DiffuCE(Method):
    name = "diffuce"
    settings_type = DiffuCESettings
    settings: DiffuCESettings
    degradation = "cone_beam"

    def __init__(self, settings: DiffuCESettings) -> None:
        super().__init__(settings)
        self.context_slices, self.hu_range = 0, settings.hu_range
        self.path = LatentPath(settings)
        self.shading, self.detail = Shading(settings.shading_width), Detail(settings.detail_width)
        if settings.backbone:
            self.register_buffer("backbone_sha256", self.path.backbone.fingerprint())

    def stages(self) -> tuple[Stage, ...]:
        settings, path = self.settings, self.path
        sampling = settings.diffusion and settings.denoiser

        def objective(loss: Callable[..., Tensor], *prefixes: str, only: str = "") -> Objective:
            named = self.named_parameters()  # each shared weight once, under the backbone's name
            return Objective({k: v for k, v in named if k.startswith(prefixes) and only in k}, loss)

        def adapter(loss: Callable[..., Tensor], name: str) -> Objective:
            # With A frozen and shared, the mean of the sites' B is exactly the mean of their merged weights.
            return objective(loss, f"path.{name}.", only="lora_B")

        def begin_guidance() -> None:
            for guide in path.guides:  # each takes the layers that it shares with the U-Net
                guide.load_state_dict(path.backbone.unet.state_dict(), strict=False)

        critic = (adapter(self._critic_loss, "critic"),) if settings.adversarial_weight else ()
        prior = objective(self._denoiser_loss, "path.backbone.unet.", "path.backbone.prompts")
        wanted = [
            (
                settings.diffusion and not settings.backbone,
                Stage("autoencoder", (objective(self._autoencoder_loss, "path.backbone.vae."),)),
            ),
            (sampling and not settings.backbone, Stage("prior", (prior,))),
            (sampling, Stage("denoiser", (adapter(self._denoiser_loss, "denoiser"),), adapters=True)),
            (
                sampling and len(path.guides) > 0,
                Stage("guidance", (objective(self._guidance_loss, "path.guides."),), begin=begin_guidance),
            ),
            (
                settings.diffusion and settings.bridge,
                Stage("bridge", (adapter(self._bridge_loss, "bridge"),), adapters=True),
            ),
            (
                settings.diffusion and settings.decoder,
                Stage("decoder", (adapter(self._decoder_loss, "decoder"), *critic), adapters=True),
            ),
            (
                settings.correction,
                Stage("correction", (objective(self._correction_loss, "shading.", "detail."),)),
            ),
        ]
        return tuple(stage for needed, stage in wanted if needed)

    def schedule(self, steps: int | None = None) -> tuple[int, ...]:
        steps = self.settings.sampling_steps if steps is None else steps
        if not 1 <= steps <= MOST_STEPS:
            raise InputError(f"This model samples in 1 to {MOST_STEPS} steps, not {steps}.")
        return tuple(self.path.timesteps(steps)[1].tolist())

    def candidates(
        self, degraded_hu: Tensor, schedule: tuple[int, ...], alignment: Alignment | None = None
    ) -> Tensor:
        """The input; that without streaks and noise; and that without the shading too."""
        alignment = alignment or {}
        rows, columns = degraded_hu.shape[-2:]
        inside = field_of_view(degraded_hu)
        hu = corrected(degraded_hu, inside, alignment.get(BEFORE))
        planes = constraints(hu, self.settings.constraints)
        advice_hu = self._advice_hu(hu, planes, len(schedule), bridge_shifts(self.path, alignment))
        if self.settings.correction:
            clear_hu = hu + self.detail(hu, planes, resized(advice_hu, rows, columns))
            fields_hu = resized(self.shading(hu, planes[:, :2], advice_hu), rows, columns)
            shading_hu = trusted(spread(fields_hu, density_share(clear_hu)), hu > BODY_HU)
            final_hu = clear_hu + shading_share(alignment) * shading_hu
        else:
            decoded_hu = resized(hu, self.settings.image_px) + advice_hu
            clear_hu = final_hu = resized(decoded_hu, rows, columns)
        final_hu = corrected(final_hu, inside, alignment.get(AFTER))
        estimates_hu = torch.cat([degraded_hu, clear_hu, final_hu], dim=1).maximum(
            degraded_hu.clamp(max=AIR_HU - 24)
        )
        return torch.where(inside, estimates_hu, degraded_hu)

    def align(
        self, degraded_hu: Tensor, reference_hu: Tensor, paired: bool, pixel_mm: float, restore: Restore
    ) -> Aligned:
        return align(self.path, self.overview, degraded_hu, reference_hu, paired, pixel_mm, restore)

    def learned_state(self) -> dict[str, Tensor]:
        state = {name: value.detach() for name, value in self.named_parameters()}
        if not self.settings.backbone:
            return state
        own = {
            name: value
            for name, value in state.items()
            if not name.startswith(("path.backbone.vae", "path.backbone.unet"))
        }
        return own | {"backbone_sha256": self.get_buffer("backbone_sha256")}

    def load_learned_state(self, state: Mapping[str, Tensor]) -> None:
        if self.settings.backbone and "backbone_sha256" in state:
            needed, found = (
                bytes(one["backbone_sha256"][:6].byte().tolist()).hex()
                for one in (state, self.learned_state())
            )
            if needed != found:
                raise InputError(
                    f"This model was trained on the backbone {self.settings.backbone} with checksum {needed}, but "
                    f"the one here has {found}. Set FEDCT_BACKBONE to a copy of the same checkpoint."
                )
        super().load_learned_state(state)

    def overview(self, hu: Tensor) -> Tensor:
        """Slices as the latent path sees them. The map is fixed, so that it can be undone."""
        return (resized(hu, self.settings.image_px) + 1024) / self.settings.image_unit_hu - 1

    def _small(self, planes: Tensor) -> Tensor:
        return resized(planes, self.settings.image_px)

    def _constraints(self, batch: WholeSlices) -> Tensor:
        return self._small(constraints(batch.degraded_hu, self.settings.constraints))

    def _advice_hu(self, hu: Tensor, planes: Tensor, steps: int, shifts: Mapping[str, Tensor]) -> Tensor:
        """The decoded image less the input, at the latent path's resolution."""
        image = self.overview(hu)
        decoded = self.path(image, self._small(planes), steps, shifts) if self.settings.diffusion else image
        return (decoded - image) * self.settings.image_unit_hu

    def _autoencoder_loss(self, batch: WholeSlices, rng: torch.Generator) -> Tensor:
        return losses.autoencoder_loss(self.path, self.overview(batch.reference_hu), rng)

    def _denoiser_loss(self, batch: WholeSlices, rng: torch.Generator) -> Tensor:
        return losses.diffusion_loss(self.path, self.overview(batch.reference_hu), None, rng)

    def _guidance_loss(self, batch: WholeSlices, rng: torch.Generator) -> Tensor:
        return losses.diffusion_loss(
            self.path, self.overview(batch.reference_hu), self._constraints(batch), rng
        )

    def _bridge_loss(self, batch: WholeSlices, rng: torch.Generator) -> Tensor:
        with torch.no_grad():
            target = self.path.encode(self.overview(batch.reference_hu))
        return losses.bridge_loss(
            self.path, self.path.bridged(self.overview(batch.degraded_hu), {}), target, rng
        )

    def _decoded(self, batch: WholeSlices, planes: Tensor) -> Tensor:
        with torch.no_grad():
            latent = self.path.denoised(
                self.overview(batch.degraded_hu), planes, self.settings.sampling_steps, {}
            )
        return self.path.decode(latent, planes)

    def _decoder_loss(self, batch: WholeSlices, rng: torch.Generator) -> Tensor:
        planes = self._constraints(batch)
        return losses.dual_scope_loss(
            self.path, self._decoded(batch, planes), self.overview(batch.reference_hu), planes
        )

    def _critic_loss(self, batch: WholeSlices, rng: torch.Generator) -> Tensor:
        with torch.no_grad():
            decoded = self._decoded(batch, self._constraints(batch))
        return losses.critic_loss(self.path, decoded, self.overview(batch.reference_hu))

    def _correction_loss(self, batch: WholeSlices, rng: torch.Generator) -> Tensor:
        """Each correction learns its own error, so neither gains by flattening the anatomy."""
        hu, size = batch.degraded_hu, self.settings.image_px
        with torch.no_grad():
            planes, advice_hu = (
                constraints(hu, self.settings.constraints),
                hu.new_zeros(len(hu), 1, size, size),
            )
            if torch.rand((), generator=rng, device=rng.device) >= _UNADVISED_SHARE:
                advice_hu = self._advice_hu(hu, planes, self.settings.sampling_steps, {})
            weights = batch.valid * torch.where(batch.reference_hu > BODY_HU, 1.0, _AIR_WEIGHT)
            fine = [hu, planes, resized(advice_hu, *hu.shape[-2:]), batch.shaded_hu, weights]
            patch_hu, patch_planes, patch_advice_hu, shaded_hu, patch_weights = map(batch.in_patches, fine)
            coarse = [batch.reference_hu - batch.shaded_hu, density_share(batch.shaded_hu), weights]
            wanted_hu, share, weights = (resized(part, OVERVIEW_PX) for part in coarse)

        fields_hu = resized(self.shading(hu, planes[:, :2], advice_hu), OVERVIEW_PX)
        detail_hu = self.detail(patch_hu, patch_planes, patch_advice_hu)
        errors = [
            (spread(fields_hu, share) - wanted_hu, weights),
            (patch_hu + detail_hu - shaded_hu, patch_weights),
        ]
        means_hu = [
            (error.abs() * w).reshape(len(hu), -1).sum(1) / w.reshape(len(hu), -1).sum(1).clamp(min=1)
            for error, w in errors
        ]
        return (means_hu[0] + means_hu[1]) / _LOSS_UNIT_HU
