"""Batches of whole slices with cone-beam errors. Shading spans a slice, so a patch cannot show it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.imaging import resized
from fedct.core.physics.cone_beam import ConeBeam, degrade
from fedct.core.slices import SlicePairs, TrainingSeries

_CLEAN_SHARE = 0.2  # of slices that stay a CT, so that a model leaves one alone
_WARPED_SHARE = 0.6
_CROPPED_SHARE = 0.2
_PATCHES = 4  # of each slice
_CELLS = 32


@dataclass(frozen=True)
class WholeSlices(SlicePairs):
    shaded_hu: Tensor  # (B, 1, H, W): the degraded slice without its streaks and noise
    patches: Tensor  # (B, K, P, P): flat indices of the pixels at which to learn fine detail

    def in_patches(self, images: Tensor) -> Tensor:
        """(B, C, H, W) to (B * K, C, P, P)."""
        pixels = self.patches.flatten(1)[:, None].expand(-1, images.shape[1], -1)
        return (
            images.flatten(2)
            .gather(2, pixels)
            .unflatten(2, self.patches.shape[1:])
            .transpose(1, 2)
            .flatten(0, 1)
        )


class SliceSampler:
    """Every series is drawn equally often; a batch holds slices of one size."""

    def __init__(self, series: Sequence[TrainingSeries], patch_px: int, device: torch.device) -> None:
        self._series, self._patch_px, self._device = series, patch_px, device
        self._by_shape: dict[torch.Size, list[TrainingSeries]] = defaultdict(list)
        for one in series:
            self._by_shape[one.reference_hu.shape[1:]].append(one)

    def draw(self, count: int, rng: torch.Generator) -> WholeSlices:
        def between(low: float, high: float, *shape: int) -> Tensor:
            return low + (high - low) * torch.rand(
                count, *(shape or (1, 1, 1)), generator=rng, device=rng.device
            )

        picks = between(0, 1, 3).tolist()
        alike = self._by_shape[self._series[int(picks[0][2] * len(self._series))].reference_hu.shape[1:]]
        chosen = [(one := alike[int(a * len(alike))], int(b * len(one.adjoins))) for a, b, _ in picks]
        stored = torch.stack([torch.stack([one.reference_hu[n], one.noise_hu[n]]) for one, n in chosen])
        stored = stored.to(self._device).float()
        pixel_mm, simulated = stored.new_tensor([(one.pixel_mm, one.simulated) for one, _ in chosen]).T
        simulated = simulated.view(-1, 1, 1, 1) > 0

        warped = between(0, 1, 1) < _WARPED_SHARE
        zoom = (warped * between(-0.25, 0.25, 1)).exp()
        stored[:, 0] -= AIR_HU  # so that air comes in from beyond the border
        flips = 1 - 2 * (between(0, 1, 2) < stored.new_tensor([0.5, 0.15]))
        moved = _moved(stored, warped * between(-0.5, 0.5, 1), zoom * flips, warped * between(-0.15, 0.15, 2))
        moved = _cropped(moved, between(0, 1, 5)[0].tolist())
        rows, columns = moved.shape[-2:]
        reference_hu, error_hu = moved[:, :1] + AIR_HU, moved[:, 1:]

        # A few patients do not show how much organs vary, nor what a lesion is.
        blobs = torch.randn(count, 1, 40, 40, generator=rng, device=rng.device) / 2
        blobs = (4 * F.softshrink(resized(blobs, rows, columns), 0.6)).clamp(-1, 1)
        organs = resized(between(-3, 3, 1, 5, 5), rows, columns).clamp(0, 1)  # as after a contrast agent
        enhanced = ((reference_hu - 20) / 60).clamp(0, 1) * (between(-20, 40) + organs * between(0, 120))
        reference_hu = reference_hu + enhanced + blobs * between(0, 60) * (reference_hu > -200)

        fine_hu = error_hu * between(0.7, 1.3)
        scanner = ConeBeam.draw(count, rng)
        degraded_hu, shaded_hu, inside = degrade(reference_hu, fine_hu, pixel_mm * zoom[:, 0], scanner)
        if not all(one.simulated for one, _ in chosen):
            degraded_hu = torch.where(simulated, degraded_hu, reference_hu + error_hu)
            shaded_hu = torch.where(simulated, shaded_hu, reference_hu + _smooth_part(error_hu, reference_hu))
        clean = between(0, 1) < _CLEAN_SHARE
        valid = (inside | clean | ~simulated) & ~reference_hu.isnan()
        reference_hu = torch.where(valid, reference_hu, AIR_HU)
        degraded_hu, shaded_hu = (
            torch.where(valid & ~clean, hu, reference_hu) for hu in (degraded_hu, shaded_hu)
        )
        patches = self._patches(reference_hu, rng)
        return WholeSlices(degraded_hu, reference_hu, valid, scanner.noise_hu, shaded_hu, patches)

    def _patches(self, reference_hu: Tensor, rng: torch.Generator) -> Tensor:
        """Mostly in the body."""
        rows, columns = reference_hu.shape[-2:]
        weights = F.interpolate(reference_hu, (_CELLS, _CELLS)).flatten(1).gt(BODY_HU) + 0.05
        cells = torch.multinomial(weights, _PATCHES, replacement=True, generator=rng)
        span = torch.arange(self._patch_px, device=cells.device)

        def along(cell: Tensor, size: int) -> Tensor:
            first = (
                (cell * size // _CELLS - self._patch_px // 2).clamp(max=size - self._patch_px).clamp(min=0)
            )
            return (first[..., None] + span).clamp(max=size - 1)

        return (
            along(cells // _CELLS, rows)[..., None] * columns + along(cells % _CELLS, columns)[..., None, :]
        )


def _moved(images: Tensor, angle: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Rotate by (B, 1) radians, scale by (B, 2) and shift by (B, 2) half widths."""
    rows, columns = images.shape[-2:]
    y, x = ((torch.arange(n, device=images.device) + 0.5) * 2 / n - 1 for n in (rows, columns))
    cos, sin = angle.cos(), angle.sin()
    across = scale[:, :1] * torch.cat([cos, sin * columns / rows], 1)
    down = scale[:, 1:] * torch.cat([-sin * rows / columns, cos], 1)
    grid = (x[:, None] * across[:, None] + shift[:, None])[:, None] + (y[:, None] * down[:, None])[:, :, None]
    return F.grid_sample(images, grid, align_corners=False)


def _cropped(images: Tensor, chances: list[float]) -> Tensor:
    """Now and then a rectangle, so that a body that meets the border does not pass for a truncated one."""
    if chances[0] >= _CROPPED_SHARE:
        return images
    for dimension, (kept, place) in ((2, chances[1:3]), (3, chances[3:])):
        size = images.shape[dimension]
        length = math.ceil(size * (0.3 + 0.7 * kept))
        images = images.narrow(dimension, int(place * (size - length)), length)
    return images


def _smooth_part(error_hu: Tensor, reference_hu: Tensor) -> Tensor:
    """The shading in a real pair's difference, for the body and for the air apart."""
    sides = torch.cat([reference_hu > BODY_HU, reference_hu <= BODY_HU], 1).float()
    sums, weights = (
        resized(resized(part, _CELLS // 2), *error_hu.shape[-2:]) for part in (sides * error_hu, sides)
    )
    return (sides * sums / weights.clamp(min=1e-3)).sum(1, keepdim=True)
