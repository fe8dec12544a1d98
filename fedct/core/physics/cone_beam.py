"""Pseudo-CBCT: the errors of a cone-beam scan, added to a CT. docs/simulation.md gives their ranges.

As for a low dose, only the errors are reconstructed, so the anatomy keeps its sharpness.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU, BODY_HU, WATER_PER_MM
from fedct.core.imaging import resized
from fedct.core.physics.low_dose import Scanner, missing_noise, smooth_kernel, with_noise
from fedct.core.physics.projector import BackProjector, above_air_hu, project, square_density

_COARSE_PX = 48
_ANGLE_BINS = 1 << 15

_back_projector = functools.lru_cache(maxsize=2)(BackProjector)


@dataclass(frozen=True)
class ConeBeam:
    """Cone-beam scanners, one per row. Lengths are in half widths of the image."""

    views: Tensor  # over half a turn, for 512 pixels
    dropped_share: Tensor  # of the views
    noise_hu: Tensor
    kernel_cutoff: Tensor  # in cycles per pixel: resampling to a CT's grid coarsens the noise
    scatter: Tensor  # over the primary beam, behind the thickest part of the patient
    gain: Tensor  # (B, 1, 4, 4): the relative error of attenuation across the image
    offset_hu: Tensor
    field_centre: Tensor  # (B, 2)
    field_radius: Tensor
    truncation: Tensor  # the share of the attenuation outside the field that the scanner fails to guess

    @classmethod
    def draw(cls, count: int, rng: torch.Generator) -> ConeBeam:
        def between(low: float, high: float, *shape: int) -> Tensor:
            return low + (high - low) * torch.rand(count, *shape, generator=rng, device=rng.device)

        return cls(
            views=between(150, 512),
            dropped_share=between(0, 0.4),
            noise_hu=between(10, 40),
            kernel_cutoff=between(0.15, 0.6),
            scatter=between(0, 2),
            gain=between(-0.1, 0.1, 1, 1, 1) + between(0, 0.15, 1, 1, 1) * between(-1, 1, 1, 4, 4),
            offset_hu=between(-75, 75),
            field_centre=between(-0.15, 0.15, 2),
            field_radius=torch.where(between(0, 1) < 0.4, between(0.5, 0.95), 2.0),
            truncation=between(0, 0.5),
        )

    def to(self, device: torch.device) -> ConeBeam:
        return ConeBeam(**{name: value.to(device) for name, value in vars(self).items()})


def pseudo_cbct(hu: Tensor, pixel_mm: float, scanner: ConeBeam, rng: torch.Generator) -> Tensor:
    """One (H, W) slice as the first of these scanners would show it. Padding stays NaN."""
    fine_hu = streaks_and_noise(hu, pixel_mm, scanner, rng)
    return degrade(hu[None, None], fine_hu[None, None], hu.new_tensor([pixel_mm]), scanner)[0][0, 0]


def degrade(
    hu: Tensor, fine_hu: Tensor, pixel_mm: Tensor, scanner: ConeBeam
) -> tuple[Tensor, Tensor, Tensor]:
    """(B, 1, H, W) slices with all errors, the same with the smooth ones alone, and the field of view."""
    rows, columns = hu.shape[-2:]
    square, crop = square_density(hu)
    coarse = torch.cat(
        [_scatter_hu(square, pixel_mm, scanner), resized(scanner.gain, _COARSE_PX, enlarging="bicubic")], 1
    )
    scatter_hu, gain = resized(coarse, square.shape[-1])[crop].split(1, dim=1)
    smooth_hu = torch.addcmul(scatter_hu, gain, square[crop], value=1000) + scanner.offset_hu.view(
        -1, 1, 1, 1
    )

    y, x = (
        (torch.arange(n, device=hu.device) - (n - 1) / 2) * 2 / max(rows, columns) for n in (rows, columns)
    )
    centre_y, centre_x = scanner.field_centre.T[:, :, None, None, None]
    inside = (y[:, None] - centre_y).square() + (x - centre_x).square() < scanner.field_radius.view(
        -1, 1, 1, 1
    ) ** 2
    # Scanners store air outside their field, and nothing below air inside it.
    beyond_hu = 0 * hu + AIR_HU
    degraded_hu, shaded_hu = (
        torch.where(inside, with_noise(hu, error_hu, AIR_HU), beyond_hu)
        for error_hu in (smooth_hu + fine_hu, smooth_hu)
    )
    return degraded_hu, shaded_hu, inside


def streaks_and_noise(hu: Tensor, pixel_mm: float, scanner: ConeBeam, rng: torch.Generator) -> Tensor:
    """The fine errors of one (H, W) slice, in HU, on the first of these scanners."""
    views = max(8, round(float(scanner.views[0]) * max(hu.shape) / 512))
    # A scanner drops the same views in every slice.
    order = torch.randperm(views, generator=torch.Generator().manual_seed(views))
    angles = order[round(views * float(scanner.dropped_share[0])) :].sort().values * (math.pi / views)
    (noise_hu,) = missing_noise(
        [hu], [False], Scanner(pixel_mm, kernel=smooth_kernel(float(scanner.kernel_cutoff[0]))), 0.5, rng
    )
    body = hu > BODY_HU
    level_hu = (noise_hu[body] if body.any() else noise_hu).square().mean().sqrt().clamp(min=1e-6)
    return streaks(hu, angles.to(hu.device)) + noise_hu * (scanner.noise_hu[0] / level_hu)


def streaks(hu: Tensor, angles: Tensor) -> Tensor:
    """What back-projecting only these views, each weighted by its gap, adds to an (H, W) slice.

    By the Fourier slice theorem a view samples one line of the spectrum. So the error is a filter: how far
    the views' density, over the angle that one frequency cell spans, lies from an even one.
    """
    size, device = 2 * max(hu.shape), hu.device
    gaps = angles.double().diff(append=angles[:1].double() + math.pi) / math.pi * _ANGLE_BINS
    bins = (angles.double() / math.pi * _ANGLE_BINS).round().long() % _ANGLE_BINS
    excess = gaps.new_full((_ANGLE_BINS,), -1.0).index_add(0, bins, (gaps + gaps.roll(1)) / 2)
    once = excess.cumsum(0)
    twice = (once - once.mean()).cumsum(0)  # its second difference is a triangular mean of the excess

    angle, reach, window = _polar(size, device)
    ahead, here, behind = (twice[(angle + n * reach - 1) % _ANGLE_BINS] for n in (1, 0, -1))
    transfer = ((ahead - 2 * here + behind) / reach.square()).float() * window
    spectrum = torch.fft.rfft2(above_air_hu(hu), (size, size))
    return torch.fft.irfft2(spectrum * transfer, (size, size))[: hu.shape[0], : hu.shape[1]]


@functools.lru_cache(maxsize=2)
def _polar(size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each cell of a spectrum: its angle and the angle it spans, in bins, and a reconstruction window."""
    u, v = torch.fft.fftfreq(size, device=device)[:, None], torch.fft.rfftfreq(size, device=device)
    radius, per_radian = torch.hypot(u, v), _ANGLE_BINS / math.pi
    reach = (per_radian / (radius * size).clamp(min=1)).round().long().clamp(min=1)
    return (
        (torch.atan2(v, u) * per_radian).round().long(),
        reach,
        torch.exp(-((radius / 0.4) ** 2)) * (radius > 0),
    )


def _scatter_hu(density: Tensor, pixel_mm: Tensor, scanner: ConeBeam) -> Tensor:
    """Cupping from scatter and the bright rim of a truncated field, from square slices, at a coarse resolution."""
    back_project = _back_projector(_COARSE_PX, density.device)
    per_px = (WATER_PER_MM * pixel_mm * max(density.shape[-2:]) / _COARSE_PX).view(-1, 1, 1)
    paths = project(resized(density, _COARSE_PX)[:, 0], back_project.views) * per_px
    paths = F.interpolate(paths, back_project.bins, mode="linear")
    # Scatter is even across the detector, so it weighs most behind the thickest tissue.
    error = -torch.log1p(scanner.scatter.view(-1, 1, 1) * (paths - paths.amax(2, keepdim=True)).exp())

    angle = torch.arange(back_project.views, device=density.device)[:, None] * (math.pi / back_project.views)
    detector = (
        (torch.arange(back_project.bins, device=density.device) + 0.5) / back_project.bins * 2 - 1
    ) * math.sqrt(2)
    centre_y, centre_x = scanner.field_centre.T[:, :, None, None]
    beyond = (detector - centre_y * angle.cos() - centre_x * angle.sin()).abs() - scanner.field_radius.view(
        -1, 1, 1
    )
    error = error - scanner.truncation.view(-1, 1, 1) * paths * (beyond / 0.15).clamp(0, 1)
    kernel = torch.exp(-((back_project.frequency_per_px / 0.3) ** 2))
    return (back_project(error, kernel) * (1000 / per_px))[:, None]
