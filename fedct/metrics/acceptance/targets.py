"""What is inserted into images, and where."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.special import ndtr

from fedct.core.hounsfield import AIR_HU
from fedct.core.volume import Hu

Place = tuple[int, int]
"""A pixel's row and column."""

_EDGE_MM = 0.45  # the Gaussian blur of a body kernel, whose transfer halves at 0.42 per mm
_EDGE_PX = 0.6  # a sharper edge would alias
_PLANES_PER_SLICE = 8
_ORGAN_HU = (0.0, 250.0)
_ORGAN_RANGE_HU = 60.0
_LESIONS_PER_SLICE = 12


@dataclass(frozen=True)
class Target:
    name: str
    diameter_mm: float
    contrast_hu: float
    sphere: bool = False  # centred on the middle slice; otherwise a rod through all slices

    def image_hu(self, size_px: int, pixel_mm: float, slices: int = 1, slice_mm: float = 0.0) -> np.ndarray:
        """(slices, N, N), with a scanner's blur and the partial volume of its slices."""
        planes = (np.arange(slices * _PLANES_PER_SLICE) + 0.5) / _PLANES_PER_SLICE - slices / 2
        height_mm = planes[:, None, None] * slice_mm * self.sphere
        cut_mm = np.sqrt(np.maximum((self.diameter_mm / 2) ** 2 - height_mm**2, 0))
        inside = ndtr((cut_mm - radii_mm(size_px, pixel_mm)) / max(_EDGE_MM, _EDGE_PX * pixel_mm)) * (
            cut_mm > 0
        )
        return self.contrast_hu * inside.reshape(slices, -1, size_px, size_px).mean(1)


ROD_MM = 25.0
RODS = tuple(
    Target(name, ROD_MM, contrast_hu)
    for name, contrast_hu in (
        ("lung", -800),
        ("fat", -100),
        ("soft tissue", 30),
        ("liver", 60),
        ("iodine", 300),
        ("bone", 900),
    )
)
SPOT = Target("spot", 6, -15, sphere=True)
LESION = Target("lesion", 8, 30, sphere=True)


@dataclass(frozen=True)
class Circle:
    """The uniform part of a phantom."""

    centre: Place
    radius_px: float

    def ring(self, count: int, radius_px: float) -> list[Place]:
        row, column = self.centre
        angles = (2 * math.pi * index / count for index in range(count))
        return [
            (round(row - radius_px * math.cos(a)), round(column + radius_px * math.sin(a))) for a in angles
        ]

    def tiles(self, size_px: int, step_px: int) -> list[Place]:
        """The centres of the squares of a grid that lie wholly inside."""
        steps = int(self.radius_px // step_px)
        offsets = range(-steps * step_px, steps * step_px + 1, step_px)
        return [
            (self.centre[0] + down, self.centre[1] + across)
            for down in offsets
            for across in offsets
            if math.hypot(abs(down) + size_px / 2, abs(across) + size_px / 2) <= self.radius_px
        ]


def odd_px(length_mm: float, pixel_mm: float) -> int:
    """The side of a square that has a middle pixel."""
    return 2 * round(length_mm / pixel_mm / 2) + 1


def radii_mm(size_px: int, pixel_mm: float) -> np.ndarray:
    """(N, N): each pixel's distance from the middle one."""
    axis_mm = (np.arange(size_px) - size_px // 2) * pixel_mm
    return np.hypot(axis_mm[:, None], axis_mm)


def cut(hu: np.ndarray, places: Iterable[Place], size_px: int) -> np.ndarray:
    """(K, N, N) squares of an (H, W) image."""
    return np.stack([hu[_square(place, size_px)] for place in places]).astype(float)


def painted(shape: tuple[int, ...], places: Iterable[Place], images_hu: Iterable[np.ndarray]) -> Hu:
    """Zeros of shape (slices, H, W), with one (slices, N, N) image at each place."""
    hu = np.zeros(shape, np.float32)
    for place, image_hu in zip(places, images_hu, strict=True):
        hu[:, *_square(place, image_hu.shape[-1])] += image_hu
    return hu


def smoothed(hu: Hu, pixel_mm: float, width_mm: float = 1.5) -> Hu:
    return ndimage.gaussian_filter(np.nan_to_num(hu, nan=AIR_HU), width_mm / pixel_mm)


def lesion_places(hu: Hu, pixel_mm: float, size_px: int) -> list[Place]:
    """The most even places in the organs and muscles of an (H, W) slice, whose squares do not overlap."""
    smooth_hu, reach_px = smoothed(hu, pixel_mm), odd_px(1.5 * LESION.diameter_mm, pixel_mm)
    low_hu, high_hu = ndimage.minimum_filter(smooth_hu, reach_px), ndimage.maximum_filter(smooth_hu, reach_px)
    scanned = ndimage.minimum_filter(~np.isnan(hu), size_px, mode="constant")
    range_hu = np.where(
        scanned & (low_hu > _ORGAN_HU[0]) & (high_hu < _ORGAN_HU[1]), high_hu - low_hu, np.inf
    )
    places: list[Place] = []
    while len(places) < _LESIONS_PER_SLICE and range_hu.min() <= _ORGAN_RANGE_HU:
        places.append(divmod(int(range_hu.argmin()), hu.shape[1]))
        range_hu[_square(places[-1], 2 * size_px - 1)] = np.inf
    return places


def _square(place: Place, size_px: int) -> tuple[slice, ...]:
    return tuple(slice(max(0, centre - size_px // 2), centre + size_px // 2 + 1) for centre in place)
