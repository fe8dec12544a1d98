"""What describes a DiffuCE model. docs/diffuce.md explains each setting."""

from dataclasses import dataclass
from typing import Literal, get_args

from fedct.core.limits import require_hu_range, require_within

Constraint = Literal["lucent", "bone", "wavelet"]


@dataclass(frozen=True)
class DiffuCESettings:
    backbone: str | None = None  # a Stable Diffusion checkpoint; without one, a small backbone is trained
    width: int = 16  # of that small backbone
    image_px: int = 64  # the resolution at which the diffusion path sees a slice
    image_unit_hu: float = 1024.0  # it sees (HU + 1024) / image_unit_hu - 1
    hu_range: tuple[float, float] = (-1400.0, 3072.0)
    rank: int = 8  # of each LoRA
    start_step: int = 200  # the time step to which sampling noises the latent
    sampling_steps: int = 1
    constraints: tuple[Constraint, ...] = get_args(Constraint)
    control_scales: tuple[float, ...] = (1.0,)  # none, one ControlNet for all constraints, or one for each
    guidance_weight: float = 0.0  # w in eq. 10
    guidance_on: Literal["constraints", "prompt"] = "constraints"
    branch_scale: float = 0.1  # of the decoder's conditional branch
    region_weight: float = 0.1  # the three terms of the decoder's loss, relative to its L1 error
    perceptual_weight: float = 0.1
    adversarial_weight: float = 0.01
    shading_width: int = 32
    detail_width: int = 24
    # Switches for ablations.
    diffusion: bool = True  # the whole latent path, and so the next three
    bridge: bool = True  # DBE
    denoiser: bool = True  # CDD
    decoder: bool = True  # CRD's adapter and conditional branch
    correction: bool = True  # without it, the decoded image is the result

    def __post_init__(self) -> None:
        require_within(
            4, 256, width=self.width, shading_width=self.shading_width, detail_width=self.detail_width
        )
        require_within(16, 1024, image_px=self.image_px)
        if self.width % 4 or self.image_px % 8:
            raise ValueError("width must be a multiple of 4, and image_px of 8")
        require_within(100, 1e4, image_unit_hu=self.image_unit_hu)
        require_hu_range(self.hu_range)
        require_within(1, 128, rank=self.rank)
        require_within(20, 500, start_step=self.start_step)
        require_within(1, MOST_STEPS, sampling_steps=self.sampling_steps)
        require_within(0, 30, guidance_weight=self.guidance_weight)
        require_within(0, 10, branch_scale=self.branch_scale, region_weight=self.region_weight)
        require_within(
            0, 10, perceptual_weight=self.perceptual_weight, adversarial_weight=self.adversarial_weight
        )
        require_within(
            0, 10, **{f"control_scales[{n}]": scale for n, scale in enumerate(self.control_scales)}
        )
        if len(self.control_scales) not in (0, 1, 3):
            raise ValueError("control_scales needs no number, one, or three: for lucent, bone and wavelet")
        if not (self.diffusion or self.correction):
            raise ValueError("diffusion and correction are both off, which leaves no model")


MOST_STEPS = 20
