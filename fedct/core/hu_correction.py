"""A site's own correction of the HU: a slope and a smooth field, both bounded.

Unbounded, a fit to a real scan erases the patient, because a constant image has a low error too.
"""

from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor

from fedct.core.hounsfield import AIR_HU
from fedct.core.imaging import box_mean
from fedct.errors import InputError

_POWERS = [(a, b) for a in range(5) for b in range(5 - a)]  # up to the fourth order
_RIMS_PX = (7, 21)  # a truncated field has a rim, which is too narrow for those powers
_RIM_POWERS = [(a, b) for a, b in _POWERS if a + b <= 2]
_TERMS = len(_POWERS) + len(_RIMS_PX) * len(_RIM_POWERS)
_SLOPES = (0.85, 1.15)
_LARGEST_FIELD_HU = 1000.0
# Where a pair agrees less, a fitted slope tells how the anatomy moved, not the contrast.
_LEAST_AGREEMENT = 0.9
_RIDGE = 1e-5
_TISSUE_HU = (-250.0, 250.0)
_PEAK_BIN_HU = 5


@dataclass(frozen=True)
class HuCorrection:
    air_hu: float = 0.0
    slope: float = 1.0
    lowest_hu: float = 0.0  # the field stays within the values that it had where it was fitted
    highest_hu: float = 0.0
    coefficients_hu: tuple[float, ...] = (0.0,) * _TERMS

    def field_hu(self, hu: Tensor, inside: Tensor) -> Tensor:
        terms = [weight * term for weight, term in zip(self.coefficients_hu, _terms(inside), strict=True)]
        smooth_hu = torch.as_tensor(sum(terms[: len(_POWERS)])).clamp(self.lowest_hu, self.highest_hu)
        # Another patient's rim lies elsewhere. So it only darkens, and never below fat.
        excess_hu = (box_mean(hu, 3) + smooth_hu - _TISSUE_HU[0] / 2).clamp(min=0)
        return smooth_hu + torch.as_tensor(sum(terms[len(_POWERS) :])).clamp(max=0).maximum(-excess_hu)

    def stored(self, strength: float = 1.0) -> tuple[float, ...]:
        air_hu, slope, *bounds_hu, coefficients_hu = astuple(self)
        scaled = [strength * value for value in (air_hu, slope - 1, *bounds_hu, *coefficients_hu)]
        return (scaled[0], 1 + scaled[1], *scaled[2:])


def corrected(hu: Tensor, inside: Tensor, stored: tuple[float, ...] | None) -> Tensor:
    """(B, 1, H, W) slices after a stored correction, if there is one."""
    if stored is None:
        return hu
    if len(stored) != 4 + _TERMS:
        raise InputError("The calibration's HU correction is damaged. Calibrate again.")
    air_hu, slope, lowest_hu, highest_hu, *coefficients_hu = stored
    field_hu = HuCorrection(air_hu, slope, lowest_hu, highest_hu, tuple(coefficients_hu)).field_hu(hu, inside)
    # Air keeps its place. Where tissue is dark, less sets it apart from air.
    share = ((box_mean(hu, 3) - AIR_HU) / ((-AIR_HU - field_hu) / 2).clamp(50, 500)).clamp(0, 1)
    result_hu = hu + share * (field_hu + (slope - 1) * hu) + (1 - share) * air_hu
    return torch.where(inside, result_hu.maximum(hu.clamp(max=AIR_HU)), hu)


def fit_to_pair(hu: Tensor, ct_hu: Tensor, inside: Tensor, region: Tensor, pixel_mm: float) -> HuCorrection:
    """A robust fit to the local means of soft tissue, within a region. All are (1, 1, H, W)."""
    tissue = inside & (hu > AIR_HU + 50) & (ct_hu > _TISSUE_HU[0]) & (ct_hu < _TISSUE_HU[1])
    chosen = region & tissue & (box_mean(tissue.float(), 5) > 0.5)
    if chosen.sum() < 20 * _TERMS:
        return HuCorrection()

    def tissue_mean(image_hu: Tensor, width_px: int) -> Tensor:
        return box_mean(image_hu * tissue, width_px) / box_mean(tissue.float(), width_px).clamp(min=1e-3)

    mean_hu, ct_mean_hu = tissue_mean(hu, 5), tissue_mean(ct_hu, 5)
    # Within 20 mm, shading changes little and the contrast between tissues shows.
    width_px = 2 * min(40, max(4, round(10 / pixel_mm))) + 1
    contrasts_hu = torch.stack(
        [(mean_hu - tissue_mean(hu, width_px))[chosen], (ct_mean_hu - tissue_mean(ct_hu, width_px))[chosen]]
    )
    slope = 1.0
    if torch.corrcoef(contrasts_hu)[0, 1] >= _LEAST_AGREEMENT:
        slope = float((contrasts_hu[1].std() / contrasts_hu[0].std()).clamp(*_SLOPES))

    design = torch.stack([term[chosen] for term in _terms(inside)], dim=1).double()
    wanted_hu = (ct_mean_hu - slope * mean_hu)[chosen].double()
    smooth, rim = design[:, : len(_POWERS)], design[:, len(_POWERS) :]
    smooth_hu = _least_absolute(smooth, wanted_hu)
    rim_hu = _least_absolute(rim, (wanted_hu - smooth @ smooth_hu).clamp(max=50))
    field_hu, coefficients_hu = (
        (smooth @ smooth_hu).clamp(-_LARGEST_FIELD_HU, _LARGEST_FIELD_HU),
        torch.cat([smooth_hu, rim_hu]),
    )
    air = region & inside & (ct_hu < AIR_HU + 50) & (hu < AIR_HU + 200)
    air_hu = float((ct_hu - hu)[air].median()) if air.any() else 0.0
    return HuCorrection(
        air_hu, slope, float(field_hu.min()), float(field_hu.max()), tuple(coefficients_hu.tolist())
    )


@dataclass(frozen=True)
class Peaks:
    """The most frequent HU of three materials; None for one that the slice does not show clearly."""

    air_hu: float | None
    fat_hu: float | None
    tissue_hu: float | None

    @classmethod
    def of(cls, hu: Tensor) -> Peaks:
        # These take a second to import, which only unpaired alignment need pay.
        from scipy.ndimage import gaussian_filter1d
        from scipy.signal import find_peaks

        edges_hu = np.arange(-1200, 500, _PEAK_BIN_HU)
        counts = gaussian_filter1d(np.histogram(box_mean(hu, 5).numpy(), edges_hu)[0].astype(float), 2)
        centres_hu = edges_hu[:-1] + _PEAK_BIN_HU / 2

        def within(low_hu: float, high_hu: float) -> list[tuple[float, float]]:
            part = counts * ((centres_hu > low_hu) & (centres_hu < high_hu))
            found = find_peaks(counts, prominence=max(1e-6, 0.1 * part.max()))[0]
            return [(float(part[n]), float(centres_hu[n])) for n in found if part[n]]

        air, body = within(-1150, -850), sorted(within(-450, 350), reverse=True)
        # Fat lies 90 to 220 HU below muscle. One peak alone could be either.
        pairs = [(a[1], b[1]) for a in body for b in body if 90 <= b[1] - a[1] <= 220]
        return cls(max(air)[1] if air else None, *(pairs[0] if pairs else (None, None)))


def fit_to_peaks(own: Peaks, ct: Peaks) -> HuCorrection | None:
    """Map air and soft tissue to the CT's, which leaves fat as a check. None if a peak is missing."""
    if own.air_hu is None or own.tissue_hu is None or ct.air_hu is None or ct.tissue_hu is None:
        return None
    slope = float(np.clip((ct.tissue_hu - ct.air_hu) / (own.tissue_hu - own.air_hu), *_SLOPES))
    offset_hu = ct.tissue_hu - slope * own.tissue_hu
    return HuCorrection(
        ct.air_hu - own.air_hu, slope, offset_hu, offset_hu, (offset_hu, *[0.0] * (_TERMS - 1))
    )


def _least_absolute(design: Tensor, wanted_hu: Tensor) -> Tensor:
    """By reweighted least squares."""
    weights, ridge = torch.ones_like(wanted_hu), _RIDGE * torch.eye(design.shape[1], dtype=design.dtype)
    for _ in range(20):
        weighted = design.T * (weights / weights.sum())
        coefficients_hu = torch.linalg.solve(weighted @ design + ridge, weighted @ wanted_hu)
        weights = 1 / (design @ coefficients_hu - wanted_hu).abs().clamp(min=5)
    return coefficients_hu


def _terms(inside: Tensor) -> list[Tensor]:
    """The field's terms, in coordinates that span each slice's field of view from -1 to 1."""

    def axis(counts: Tensor) -> Tensor:
        seen, places = (
            counts > 0.05 * counts.amax(-1, keepdim=True),
            torch.arange(counts.shape[-1], device=counts.device),
        )
        first = torch.where(seen, places, places.shape[0]).amin(-1, keepdim=True)
        last = torch.where(seen, places, 0).amax(-1, keepdim=True)
        return (2 * places - first - last) / (last - first).clamp(min=1)

    y, x = axis(inside.sum(3))[..., None], axis(inside.sum(2))[..., None, :]
    monomials = {(a, b): y**a * x**b for a, b in _POWERS}
    rims = [(2 - 2 * box_mean(inside.float(), width_px)).clamp(max=1) for width_px in _RIMS_PX]
    return [*monomials.values(), *(rim * monomials[powers] for rim in rims for powers in _RIM_POWERS)]
