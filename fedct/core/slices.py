"""Batches of training patches, cut on the device so that it never waits for the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU
from fedct.core.physics.low_dose import with_noise
from fedct.core.replay import Replay
from fedct.core.volume import context_indices

_CELL_PX = 16
_AIR_WEIGHT = 0.25  # how often a patch lands in air, relative to the body
_LONE_SHARE = 0.2  # of neighbours replaced by the slice itself, as at the end of a series
# Drawn evenly: anatomy changes more between another site's thicker slices.
_NEIGHBOUR_STRIDES = (1, 1, 1, 2, 4)
_NOISE_SHIFT_PX = 24
_MOST_ADDED_VARIANCE = 3  # to a reference, as a multiple of its own


@dataclass(frozen=True)
class SlicePairs:
    degraded_hu: Tensor  # (B, 2 * context_slices + 1, H, W)
    reference_hu: Tensor  # (B, 1, H, W), for the middle slice
    valid: Tensor  # (B, 1, H, W), false for padding
    noise_hu: Tensor  # (B,), about how much noise each degraded slice has, the reference's own included

    def mean_square_error(self, estimate_hu: Tensor) -> Tensor:
        """In HU², per slice, without the padding."""
        squares = (estimate_hu - self.reference_hu).square() * self.valid
        return squares.sum((1, 2, 3)) / self.valid.sum((1, 2, 3)).clamp(min=1)

    def error_unit(self, floor_hu: float | None, fixed_hu: float) -> Tensor | float:
        """What a loss divides the mean square error by: each slice's own noise above a floor, if one is given.

        Otherwise the noisiest slices take the whole gradient, and cleaner scans are blurred.
        """
        return fixed_hu**2 if floor_hu is None else self.noise_hu.square() + floor_hu**2


@dataclass(frozen=True)
class TrainingSeries:
    """Normal-dose slices and what a worse scan adds to them. Float16 holds tissue to under 1 HU."""

    reference_hu: Tensor  # (N, H, W), NaN for padding
    noise_hu: Tensor  # (N, H, W)
    adjoins: tuple[bool, ...]
    dose_fraction: float
    floor_hu: float
    simulated: bool  # simulated noise can be moved and negated; that of a real pair stays with its anatomy
    pixel_mm: float = 1.0


class Sampler(Protocol):
    def draw(self, count: int, rng: torch.Generator) -> SlicePairs: ...


@dataclass(frozen=True)
class Augmentation:
    other_dose_share: float = 0.0
    other_kernel_share: float = 0.0
    own_noise_weight: float = 1.0
    reference_noise_hu: float = 0.0


class PatchSampler:
    """Every series is drawn equally often, flipped and transposed at random."""

    def __init__(
        self,
        series: Sequence[TrainingSeries],
        patch_px: int,
        context_slices: int,
        augmentation: Augmentation,
        device: torch.device,
    ) -> None:
        self._patch_px, self._reach, self._augmentation = patch_px, context_slices, augmentation
        # One flat buffer serves series of any size with a single gather.
        self._reference = torch.cat([one.reference_hu.flatten() for one in series]).to(device)
        self._noise = torch.cat([one.noise_hu.flatten() for one in series]).to(device)
        starts: list[list[list[int]]] = []
        facts, cells, weights, offset = [], [], [], 0
        for one in series:
            count, rows, columns = one.reference_hu.shape
            level_hu = torch.cat(
                [F.avg_pool2d(part.float(), _CELL_PX, ceil_mode=True) for part in one.reference_hu.split(16)]
            )
            weight = patch_weights(level_hu)
            cells.append(weight.nonzero() + torch.tensor([len(starts), 0, 0]))
            weights.append((weight.double() / weight.sum()).flatten())
            for index in range(count):
                contexts = (
                    context_indices(one.adjoins, index, n * context_slices)[::n] for n in _NEIGHBOUR_STRIDES
                )
                starts.append(
                    [[offset + neighbour * rows * columns for neighbour in near] for near in contexts]
                )
                facts.append([rows, columns, one.dose_fraction, one.floor_hu, one.simulated])
            offset += one.reference_hu.numel()
        self._starts, self._facts = torch.tensor(starts, device=device), torch.tensor(facts, device=device)
        self._cells, self._cumulative = torch.cat(cells).to(device), torch.cat(weights).cumsum(0).to(device)
        self._ends = torch.tensor([0, *map(len, cells)], device=device).cumsum(0)
        self._replay = Replay()

    def draw(self, count: int, rng: torch.Generator) -> SlicePairs:
        def drawn() -> list[Tensor]:
            places = torch.rand(count, generator=rng, device=rng.device) * self._cumulative[-1]
            return list(
                vars(self._cut(self._cells[torch.searchsorted(self._cumulative, places)], rng)).values()
            )

        return SlicePairs(*self._replay.run(count, drawn, rng=rng))

    def draw_each(self, rng: torch.Generator) -> SlicePairs:
        """One patch of each series, in their order."""
        first, last = self._ends[:-1], self._ends[1:] - 1
        # Each series' weights add up to 1. Rounding must never give one patient's patch to the next.
        places = torch.arange(len(first), device=rng.device) + torch.rand(
            len(first), generator=rng, device=rng.device
        )
        return self._cut(
            self._cells[torch.searchsorted(self._cumulative, places.double()).clamp(first, last)], rng
        )

    def _cut(self, cell: Tensor, rng: torch.Generator) -> SlicePairs:
        count = len(cell)

        def uniform(*shape: int) -> Tensor:
            return torch.rand(count, *shape, generator=rng, device=rng.device)

        stride = torch.randint(len(_NEIGHBOUR_STRIDES), (count,), generator=rng, device=rng.device)
        facts, starts = self._facts[cell[:, 0]], self._starts[cell[:, 0], stride]
        shape = facts[:, :2].long()
        dose, floor_hu, simulated = facts.T[2:, :, None, None, None]

        lone = uniform(starts.shape[1]) < _LONE_SHARE / 2
        starts = torch.where(lone | (uniform(1) < _LONE_SHARE), starts[:, self._reach, None], starts)
        starts = torch.where(uniform(1) < 0.5, starts.flip(1), starts)

        # One pixel more on each side, for the kernel to use up.
        span = torch.arange(-1, self._patch_px + 1, device=rng.device)
        span = torch.where(uniform(2, 1) < 0.5, span.flip(0), span)
        transposed = uniform(1, 1) < 0.5

        def gather(values: Tensor, centre: Tensor) -> Tensor:
            corner = (centre.long() - self._patch_px // 2).minimum(shape - self._patch_px).clamp(min=0)
            rows, columns = (corner[..., None] + span).clamp(min=0).minimum(shape[..., None] - 1).unbind(1)
            pixels = (rows * shape[:, 1:])[:, :, None] + columns[:, None, :]
            pixels = torch.where(transposed, pixels.mT, pixels)
            return values.take(starts[:, :, None, None] + pixels[:, None]).float()

        # Each patch gets noise that it has not seen, from nearby, where its strength and grain are alike.
        centre = (cell[:, 1:] + uniform(2)) * _CELL_PX
        shift = (2 * uniform(2) - 1) * _NOISE_SHIFT_PX * simulated.view(-1, 1)
        sign = 1 - 2 * simulated * (uniform(1, 1, 1) < 0.5)
        clean_hu, noise_hu = gather(self._reference, centre), sign * gather(self._noise, centre + shift)

        sharpening = (2 * uniform(1, 1, 1) - 1) * (uniform(1, 1, 1) < self._augmentation.other_kernel_share)
        own_noise_hu = _sharpen(noise_hu, sharpening) / (1 / dose - 1).sqrt()  # as strong as the reference's
        added_hu: Tensor | float = 0.0
        if most_hu := self._augmentation.reference_noise_hu:
            # As from a noisier routine protocol, so that the anatomy does not give the dose away.
            elsewhere = centre + (2 * uniform(2) - 1) * 2 * _NOISE_SHIFT_PX
            other_hu = _sharpen(gather(self._noise, elsewhere), sharpening) / (1 / dose - 1).sqrt()
            own_variance = own_noise_hu.square().mean((1, 2, 3), keepdim=True).clamp(min=1)
            share = ((most_hu * uniform(1, 1, 1)) ** 2 / own_variance - 1).clamp(
                0, _MOST_ADDED_VARIANCE
            ) * simulated
            added_hu, own_noise_hu = other_hu * share.sqrt(), own_noise_hu * (1 + share).sqrt()
        # From half the series' dose up to the full one, evenly in ratios.
        varied = uniform(1, 1, 1) < self._augmentation.other_dose_share
        dose = torch.where(varied, (dose / 2) ** uniform(1, 1, 1), dose)

        valid = ~clean_hu.isnan()[..., 1:-1, 1:-1]
        clean_hu = torch.where(valid, _sharpen(clean_hu.nan_to_num(AIR_HU), sharpening) + added_hu, AIR_HU)
        clean_hu = clean_hu.maximum(floor_hu)
        degraded_hu = with_noise(clean_hu, own_noise_hu * (1 / dose - 1).sqrt() * valid, floor_hu)
        variance = own_noise_hu.square() * (1 / dose - 1 + self._augmentation.own_noise_weight)
        level_hu = variance.mean((1, 2, 3)).sqrt()
        return SlicePairs(degraded_hu, clean_hu[:, self._reach, None], valid[:, self._reach, None], level_hu)


def patch_weights(level_hu: Tensor) -> Tensor:
    """How often a patch should land in cells of these levels. NaN marks those that touch padding."""
    return torch.where(level_hu > AIR_HU + 100, 1.0, torch.where(level_hu.isnan(), 1e-3, _AIR_WEIGHT))


def _sharpen(image: Tensor, amount: Tensor) -> Tensor:
    """As another reconstruction kernel would; a negative amount softens. Drops the outermost pixels."""
    rows = image[..., :-2, :] + 2 * image[..., 1:-1, :] + image[..., 2:, :]
    blurred = (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16
    return torch.lerp(image[..., 1:-1, 1:-1], blurred, -amount)
