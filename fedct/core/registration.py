"""Rigid registration of a CT slice to a cone-beam slice, on their edges, which shading does not move."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.imaging import box_mean, field_of_view

LEAST_OVERLAP = 0.45
"""Below this correlation, the organs in two slices do not lie at the same places."""
_LEAST_DICE = 0.85
_ANGLES_DEGREES = (0, -1.5, 1.5, -3, 3, -4.5, 4.5, -6, 6)
_LEAST_GAIN = 0.02  # for less, the CT stays where it is and loses nothing to interpolation


def _edge_map(hu: Tensor, pixel_mm: float) -> Tensor:
    """What lies between about 3 and 20 mm in size. Faint edges count as much as those of gas, which moves."""
    hu = hu.nan_to_num(AIR_HU).clamp(-600, 600)[None, None]
    fine, coarse = (2 * min(60, round(mm / pixel_mm / 2)) + 1 for mm in (3, 20))
    return ((box_mean(hu, fine) - box_mean(hu, coarse))[0, 0] / 20).tanh()


def overlap(hu: Tensor, ct_hu: Tensor, pixel_mm: float) -> float:
    """How well two (H, W) slices on one grid agree, from -1 to 1."""
    edges, region = _edges(hu, pixel_mm)
    ct_edges = _edge_map(ct_hu, pixel_mm) * region
    return float(F.cosine_similarity(edges.flatten(), ct_edges.flatten(), dim=0))


def register(
    hu: Tensor, spacing_mm: tuple[float, float], ct_hu: Tensor, ct_spacing_mm: tuple[float, float]
) -> tuple[Tensor, float]:
    """The CT on the other slice's grid, NaN where it has no pixel, and their overlap."""
    pixel_mm, size = spacing_mm[0], [2 * n for n in hu.shape]
    edges, region = _edges(hu, pixel_mm)
    edge_spectrum, region_spectrum = (torch.fft.rfft2(part, size).conj() for part in (edges, region))

    def moved(angle: float, shift_px: list[int]) -> Tensor:
        y, x = (
            (torch.arange(n) - (n - 1) / 2 + px) * mm
            for n, px, mm in zip(hu.shape, shift_px, spacing_mm, strict=True)
        )
        cos, sin, (height_mm, width_mm) = (
            math.cos(angle),
            math.sin(angle),
            (n * mm / 2 for n, mm in zip(ct_hu.shape, ct_spacing_mm, strict=True)),
        )
        grid = torch.stack(
            [(x * cos - y[:, None] * sin) / width_mm, (x * sin + y[:, None] * cos) / height_mm], -1
        )
        result_hu = F.grid_sample(ct_hu[None, None], grid[None], padding_mode="border", align_corners=False)[
            0, 0
        ]
        return result_hu.masked_fill(grid.abs().amax(-1) > 1, torch.nan)

    found = []
    for angle in map(math.radians, _ANGLES_DEGREES):
        ct_edges = _edge_map(moved(angle, [0, 0]), pixel_mm)
        products = torch.fft.irfft2(torch.fft.rfft2(ct_edges, size) * edge_spectrum, size)
        energy = torch.fft.irfft2(torch.fft.rfft2(ct_edges.square(), size) * region_spectrum, size)
        scores = products / energy.clamp(min=0.1 * float(energy.max()) + 1e-6).sqrt()
        peak = divmod(int(scores.argmax()), size[1])
        found.append(
            (float(scores.max()), angle, [(p + n // 2) % n - n // 2 for p, n in zip(peak, size, strict=True)])
        )
    best_hu = moved(*max(found, key=lambda one: one[0])[1:])
    unmoved_hu = ct_hu if (hu.shape, spacing_mm) == (ct_hu.shape, ct_spacing_mm) else moved(0, [0, 0])
    best, unmoved = overlap(hu, best_hu, pixel_mm), overlap(hu, unmoved_hu, pixel_mm)
    return (best_hu, best) if best > max(unmoved + _LEAST_GAIN, LEAST_OVERLAP) else (unmoved_hu, unmoved)


def same_outline(hu: Tensor, ct_hu: Tensor) -> bool:
    """Whether the bodies cover each other within the field of view, wherever their organs have moved."""
    body, ct_body = (part[field_of_view(hu)] > BODY_HU for part in (hu, ct_hu))
    return bool(2 * (body & ct_body).sum() > _LEAST_DICE * (body.sum() + ct_body.sum()))


def _edges(hu: Tensor, pixel_mm: float) -> tuple[Tensor, Tensor]:
    """The band-passed slice, and where it counts: clear of the field's rim, which is no anatomy."""
    filled_hu = hu.nan_to_num(AIR_HU)[None, None]
    seen = (field_of_view(filled_hu) & ~hu.isnan()) | (box_mean(filled_hu, 3) > BODY_HU)
    region = (box_mean(seen.float(), 2 * min(60, round(10 / pixel_mm)) + 1) > 0.999).float()[0, 0]
    return _edge_map(hu, pixel_mm) * region, region
