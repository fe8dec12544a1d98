"""Insert targets into stacks, restore them, and keep what the figures are computed from.

Each stack is restored with and without its targets, in the same noise. The difference is the response to the
targets alone, so a few slices measure what would otherwise take hundreds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from scipy import ndimage

from fedct.core.hounsfield import SOFT_TISSUE_HU
from fedct.core.volume import Hu
from fedct.errors import FedctError, InputError
from fedct.metrics.acceptance import observer
from fedct.metrics.acceptance.resolution import EDGE_REACH_MM, Transfer, edge_transfer
from fedct.metrics.acceptance.spectrum import Spectrum, periodogram, radial_spectrum
from fedct.metrics.acceptance.stacks import Restore, Stack, UniformPhantom, untouched
from fedct.metrics.acceptance.targets import (
    LESION,
    ROD_MM,
    RODS,
    SPOT,
    Place,
    Target,
    cut,
    lesion_places,
    odd_px,
    painted,
    radii_mm,
    smoothed,
)

_RING_MM = 48.0  # the rods fit the smallest phantom
_NOISE_REGION_MM = 48.0
_TARGET_REGION_MM = 24.0
_PICTURE_MM = 140.0
_ROD_ROI, _LESION_ROI = 0.6, 0.75  # of the diameter: clear of the edge
PROFILE_MM = np.arange(0, 10.1, 0.5)


class _ByStack:
    """Every field has one entry for each stack."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def only(self, stacks: np.ndarray) -> Self:
        return replace(self, **{one.name: getattr(self, one.name)[stacks] for one in fields(self)})  # type: ignore[arg-type, type-var]


@dataclass(frozen=True)
class PhantomReadings(_ByStack):
    pixel_mm: np.ndarray
    levels_hu: np.ndarray  # (stacks, 1 + rods): the phantom's own material comes first
    rods_hu: np.ndarray  # (stacks, rods, N, N): the response to each
    power_hu2_mm2: np.ndarray  # (stacks, N, N)
    absent: np.ndarray  # (stacks, places, channels)
    present: np.ndarray
    pictures_hu: np.ndarray  # (stacks, N, N): the middle of the phantom with its rods

    def level_hu(self, rod: Target | None) -> float:
        return float(self.levels_hu[:, 1 + RODS.index(rod) if rod else 0].mean())

    def spectrum(self) -> Spectrum:
        return radial_spectrum(self.power_hu2_mm2.mean(0), self.pixel_mm[0])

    def transfer(self, rod: Target) -> Transfer:
        return edge_transfer(self.rods_hu[:, RODS.index(rod)].mean(0), rod.diameter_mm, self.pixel_mm[0])

    def detectability(self) -> float:
        return observer.detectability(self.absent, self.present)


@dataclass(frozen=True)
class AnatomyReadings(_ByStack):
    tissue_hu: np.ndarray  # the mean of all soft tissue
    lesions: np.ndarray  # how many were inserted
    kept: np.ndarray  # the mean share of their contrast that is left
    profiles_hu: np.ndarray  # (stacks, len(PROFILE_MM)): their mean response, by distance from the centre

    def soft_tissue_hu(self) -> float:
        return float(self.tissue_hu.mean())

    def kept_share(self) -> float:
        return float(np.average(self.kept, weights=self.lesions))

    def profile_hu(self) -> np.ndarray:
        return np.average(self.profiles_hu, 0, weights=self.lesions)


def read_phantom(phantom: UniformPhantom, restore: Restore) -> PhantomReadings:
    first, circle = phantom.stacks[0], phantom.circle
    pixel_mm, shape = first.pixel_mm, first.hu.shape
    rod_px, noise_px, spot_px, picture_px = (
        odd_px(mm, pixel_mm)
        for mm in (ROD_MM + 2 * EDGE_REACH_MM, _NOISE_REGION_MM, _TARGET_REGION_MM, _PICTURE_MM)
    )
    rods, spots = circle.ring(len(RODS), _RING_MM / pixel_mm), circle.tiles(spot_px, spot_px)
    all_rods_hu = painted(shape, rods, (first.image_of(rod, rod_px) for rod in RODS))
    all_spots_hu = painted(shape, spots, [first.image_of(SPOT, spot_px)] * len(spots))
    roi = radii_mm(rod_px, pixel_mm) <= _ROD_ROI * ROD_MM / 2
    channels = observer.channels(spot_px, pixel_mm, SPOT.diameter_mm)

    def read(stack: Stack) -> tuple[np.ndarray | float, ...]:
        blank_hu, rods_hu, spots_hu = (
            _restored(stack, hu, restore) for hu in (0.0, all_rods_hu, all_spots_hu)
        )
        return (
            pixel_mm,
            cut(rods_hu, [circle.centre, *rods], rod_px)[:, roi].mean(1),
            cut(rods_hu - blank_hu, rods, rod_px),
            periodogram(cut(blank_hu, circle.tiles(noise_px, noise_px // 2), noise_px), pixel_mm),
            *(
                np.tensordot(cut(hu, spots, spot_px), channels, ((1, 2), (1, 2)))
                for hu in (blank_hu, spots_hu)
            ),
            cut(rods_hu, [circle.centre], picture_px)[0].astype(np.float32),
        )

    return PhantomReadings(*_columns(map(read, phantom.stacks)))


def with_lesion_places(stacks: Iterable[Stack]) -> list[tuple[Stack, list[Place]]]:
    """Those stacks that have room for a lesion."""
    placed = [
        (one, lesion_places(untouched(one.hu), one.pixel_mm, odd_px(_TARGET_REGION_MM, one.pixel_mm)))
        for one in stacks
    ]
    usable = [(stack, places) for stack, places in placed if places]
    if len(usable) < 2:
        raise InputError(
            f"{len(usable)} of {len(placed)} slices have an even organ or muscle to hold a lesion, but two are "
            "needed. Name other scans with --data, such as abdomens."
        )
    return usable


def read_anatomy(placed: Sequence[tuple[Stack, list[Place]]], restore: Restore) -> AnatomyReadings:
    def read(stack: Stack, places: list[Place]) -> tuple[np.ndarray | float, ...]:
        size_px = odd_px(_TARGET_REGION_MM, stack.pixel_mm)
        lesion_hu, radius_mm = stack.image_of(LESION, size_px), radii_mm(size_px, stack.pixel_mm)
        signs = (-1) ** np.arange(len(places))  # bright and dark in turn
        inserted_hu = painted(stack.hu.shape, places, (sign * lesion_hu for sign in signs))
        blank_hu, lesions_hu = (_restored(stack, hu, restore) for hu in (0.0, inserted_hu))
        response_hu = (cut(lesions_hu - blank_hu, places, size_px) * signs[:, None, None]).mean(0)
        roi = radius_mm <= _LESION_ROI * LESION.diameter_mm / 2
        radii, ring = np.unique(radius_mm.round(3).ravel(), return_inverse=True)
        return (
            blank_hu[_soft_tissue(stack)].mean(dtype=float),
            len(places),
            response_hu[roi].mean() / untouched(lesion_hu)[roi].mean(),
            np.interp(PROFILE_MM, radii, np.bincount(ring, response_hu.ravel()) / np.bincount(ring)),
        )

    return AnatomyReadings(*_columns(read(*entry) for entry in placed))


def _soft_tissue(stack: Stack) -> np.ndarray:
    """Found in the normal dose, smoothed so that its noise does not choose, and clear of bone and gas."""
    smooth_hu = smoothed(untouched(stack.hu), stack.pixel_mm)
    tissue = (
        (smooth_hu > SOFT_TISSUE_HU[0]) & (smooth_hu < SOFT_TISSUE_HU[1]) & ~np.isnan(untouched(stack.hu))
    )
    return ndimage.minimum_filter(tissue, odd_px(4, stack.pixel_mm))


def _restored(stack: Stack, inserted_hu: Hu | float, restore: Restore) -> Hu:
    hu, padding = np.asarray(restore(stack.scan(inserted_hu))), np.isnan(untouched(stack.hu))
    if hu.shape != padding.shape:
        raise InputError(
            f"The restoration gave shape {hu.shape}. Expected the middle slice, {padding.shape}."
        )
    if not (np.isfinite(hu) | padding).all():
        raise FedctError("The restoration gave values that are not finite, so it cannot be accepted.")
    return hu


def _columns(rows: Iterable[tuple[np.ndarray | float, ...]]) -> list[np.ndarray]:
    return [np.array(column) for column in zip(*rows, strict=True)]
