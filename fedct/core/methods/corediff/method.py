"""CoreDiff: a cold diffusion that runs between the normal-dose slice and the low-dose one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.limits import require_scaling, require_within
from fedct.core.methods.corediff.arithmetic import Centred, Plain
from fedct.core.methods.corediff.levels import with_levels_of
from fedct.core.methods.corediff.network import SIZE_MULTIPLE_PX, SMALLEST_PX, ClearNet
from fedct.core.methods.method import ONLY_IF_SET, Alignment, Method, Objective, Stage
from fedct.core.slices import SlicePairs
from fedct.errors import InputError


@dataclass(frozen=True)
class CoreDiffSettings:
    """The defaults are the authors' model."""

    width: int = 64  # channels at full resolution; they double twice
    depths: tuple[int, int, int, int, int] = (2, 3, 6, 3, 2)  # convolutions per block, down and up again
    modulation_width: int = 32  # 0 switches error modulation off
    context_slices: int = 1
    time_steps: int = 10  # T
    sampling_steps: int = 10  # how many of them sampling visits by default
    hu_range: tuple[float, float] = (-1024.0, 3072.0)
    input_zero_hu: float = -1024.0  # the network sees (HU - input_zero_hu) / input_unit_hu
    input_unit_hu: float = 4096.0
    output_unit_hu: float = 4096.0
    rollout_share: float = 0.0  # of training slices that are sampled in two steps
    relative_loss_floor_hu: float | None = None  # if set, a loss is relative to its slice's noise plus this
    keep_levels: bool = field(default=False, metadata=ONLY_IF_SET)  # soft tissue keeps the input's local mean
    level_cell_px: Literal[4, 8] = field(default=8, metadata=ONLY_IF_SET)  # that mean is over 3 x 3 of these
    input_share: float = field(default=0.0, metadata=ONLY_IF_SET)  # in the result of fewer than T steps

    def __post_init__(self) -> None:
        require_within(1, 256, width=self.width)
        require_within(1, 12, **{f"depths[{index}]": depth for index, depth in enumerate(self.depths)})
        require_within(0, 128, modulation_width=self.modulation_width)
        require_within(0, 4, context_slices=self.context_slices)
        require_within(1, 1000, time_steps=self.time_steps)
        require_within(1, self.time_steps, sampling_steps=self.sampling_steps)
        require_scaling(self.hu_range, self.input_unit_hu, self.output_unit_hu, self.relative_loss_floor_hu)
        require_within(-1e4, 1e4, input_zero_hu=self.input_zero_hu)
        require_within(0, 1, rollout_share=self.rollout_share, input_share=self.input_share)


class CoreDiff(Method):
    name = "corediff"
    settings_type = CoreDiffSettings
    settings: CoreDiffSettings
    replayable = True

    def __init__(self, settings: CoreDiffSettings) -> None:
        super().__init__(settings)
        self.context_slices, self.hu_range = settings.context_slices, settings.hu_range
        self.calls_its_layers = not settings.input_zero_hu
        self.network = ClearNet(
            2 * settings.context_slices + 1, settings.width, settings.depths, settings.modulation_width
        )

    def stages(self) -> tuple[Stage, ...]:
        return (Stage("denoiser", (Objective(dict(self.named_parameters()), self.loss),)),)

    def schedule(self, steps: int | None = None) -> tuple[int, ...]:
        total, count = self.settings.time_steps, self.settings.sampling_steps if steps is None else steps
        if not 1 <= count <= total:
            raise InputError(f"This model samples in 1 to {total} steps, not {count}.")
        return tuple(total - 1 - index * total // count for index in range(count))

    def degrade(self, clean_hu: Tensor, low_dose_hu: Tensor, t: Tensor) -> Tensor:
        """The mean-preserving degradation (eq. 6) of (B, 1, H, W) slices to time steps t (B,)."""
        return torch.lerp(clean_hu, low_dose_hu, self._noise_share(t)[:, None, None, None])

    def loss(self, batch: SlicePairs, rng: torch.Generator) -> Tensor:
        """The two-stage loss (eq. 9) of each slice, each at a time step of its own."""
        settings, slices_hu = self.settings, batch.degraded_hu
        low_dose_hu, last = self._middle(slices_hu), settings.time_steps - 1
        drawn = torch.randint(last + 1, (len(slices_hu),), generator=rng, device=rng.device)
        # The paper's stage II always follows a stage I that was shown part of the answer, which sampling
        # never is. A rollout starts from the low-dose slice and jumps as a sampler of two steps does.
        # A shorter jump would suit more steps in theory, but they then remove less noise.
        landing_t = (*self.schedule(min(2, settings.sampling_steps)), 0)[1]
        rollout = torch.rand(len(drawn), generator=rng, device=rng.device) < settings.rollout_share
        first_t = torch.where(rollout, last, drawn)
        second_t = torch.where(rollout, landing_t, drawn - 1).clamp(min=0)

        first = self._predict(
            slices_hu, self.degrade(batch.reference_hu, low_dose_hu, first_t), first_t, None
        )
        error = batch.mean_square_error(first)
        if last:
            second = self._predict(slices_hu, self.degrade(first, low_dose_hu, second_t), second_t, first)
            error = torch.where(first_t > 0, (error + batch.mean_square_error(second)) / 2, error)
        return error / batch.error_unit(settings.relative_loss_floor_hu, settings.output_unit_hu)

    def sample(self, slices_hu: Tensor, schedule: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        """The improved sampler (eq. 5): the prediction and the image after each step, (B, 1, H, W) each."""
        last = self.settings.time_steps - 1
        if not schedule or schedule[0] != last or any(not a > b >= 0 for a, b in pairwise(schedule)):
            raise InputError(f"A schedule starts at step {last} and falls towards 0; found {schedule}.")
        image_hu, prediction_hu = self._middle(slices_hu), None
        times = torch.tensor(schedule, device=slices_hu.device)
        shares = F.pad(self._noise_share(times), (0, 1))
        for t, (share, next_share) in zip(times, pairwise(shares), strict=True):
            prediction_hu = self._predict(slices_hu, image_hu, t.expand(len(slices_hu)), prediction_hu)
            image_hu = torch.lerp(prediction_hu, image_hu, next_share / share)
            yield prediction_hu, image_hu

    def candidates(
        self, degraded_hu: Tensor, schedule: tuple[int, ...], alignment: Alignment | None = None
    ) -> Tensor:
        """The input, then the image after each step, and the last with `input_share` if that applies."""
        rows, columns = degraded_hu.shape[-2:]
        right, below = (max(SMALLEST_PX - n, -n % SIZE_MULTIPLE_PX) for n in (columns, rows))
        padded_hu = F.pad(degraded_hu, (0, right, 0, below), mode="replicate")
        input_hu = self._middle(padded_hu)
        images_hu = torch.cat([image for _, image in self.sample(padded_hu, schedule)], dim=1)
        if self.settings.keep_levels:
            images_hu = with_levels_of(input_hu, images_hu, self.settings.level_cell_px)
        parts_hu = [input_hu, images_hu]
        if self.settings.input_share and len(schedule) < self.settings.time_steps:
            parts_hu.append(torch.lerp(images_hu[:, -1:], input_hu, self.settings.input_share))
        return torch.cat(parts_hu, dim=1)[..., :rows, :columns]

    def _noise_share(self, t: Tensor) -> Tensor:
        """1 - alpha: from 0.001 at step 0 to 1 at the last step, where the image is the low-dose slice."""
        last = self.settings.time_steps - 1
        return (t / last).clamp(min=0.001) if last else torch.ones_like(t, dtype=torch.float32)

    def _middle(self, slices: Tensor) -> Tensor:
        return slices[:, self.context_slices, None]

    def _predict(self, slices_hu: Tensor, image_hu: Tensor, t: Tensor, previous_hu: Tensor | None) -> Tensor:
        """Estimate the normal-dose slice from the image at step t, between its low-dose neighbours."""
        settings, reach, device = self.settings, self.context_slices, slices_hu.device.type

        def scaled(*parts_hu: Tensor) -> Tensor:
            return (torch.cat(parts_hu, dim=1) - settings.input_zero_hu) / settings.input_unit_hu

        guide = None
        if previous_hu is not None and settings.modulation_width:
            guide = scaled(previous_hu, self._middle(slices_hu))
        arithmetic: Plain | Centred = Plain()
        if settings.input_zero_hu and torch.is_autocast_enabled(device):
            water = -settings.input_zero_hu / settings.input_unit_hu
            arithmetic = Centred(water, torch.get_autocast_dtype(device))
        context = scaled(slices_hu[:, :reach], image_hu, slices_hu[:, reach + 1 :])
        return image_hu + settings.output_unit_hu * self.network(context, t, guide, arithmetic)
