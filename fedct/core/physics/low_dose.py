"""Low-dose simulation: the Poisson plus Gaussian model of the CoreDiff paper (eq. 11), in projections.

Departing from the paper, only noise is reconstructed and then added to the scan. The anatomy keeps its
sharpness and its HU, and the noise that the scan already has counts towards the total.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU, WATER_PER_MM
from fedct.core.physics.noise import (
    FIRST_NOISE_RING,
    PATCH_PX,
    RINGS,
    flat_places,
    noise_level_hu,
    noise_spectrum,
    patches_at,
)
from fedct.core.physics.projector import BackProjector, project, square_density
from fedct.core.volume import Volume

_ELECTRONIC_VARIANCE = 10.0
# Bow-tie filters and tube current modulation send more photons along the more attenuating rays.
_COMPENSATED_SHARE = 0.3
# Scanners smooth rays that are starved of photons, which caps their noise.
_FEWEST_PHOTONS = 25.0
# Noise varies slowly with the anatomy, so coarse projections decide its strength.
_COARSE_PX, _COARSE_VIEWS = 96, 90
_FIRST_CLEAN_RING = 4
_BATCH = 4
_USUAL_FLOOR_HU, _LOWEST_FLOOR_HU = -1024.0, -1400.0

_back_projector = functools.lru_cache(maxsize=2)(BackProjector)


def smooth_kernel(cutoff_per_px: float) -> tuple[float, ...]:
    """A reconstruction kernel that falls to 1/e at this frequency."""
    return tuple(math.exp(-((ring / PATCH_PX / cutoff_per_px) ** 2)) for ring in range(RINGS))


@dataclass(frozen=True)
class Scanner:
    """What makes a series' noise at its own dose. The defaults stand in for a series that shows none."""

    pixel_mm: float
    photons: float = 1.5e5  # per ray, before the patient
    kernel: tuple[float, ...] = smooth_kernel(0.4)  # gain over the ramp filter, by spectrum ring
    slice_correlation: float = 0.0  # between the noise of adjoining slices
    floor_hu: float = _USUAL_FLOOR_HU  # lower values are stored as this one
    measured: bool = False  # whether these values come from a series' own noise


def fit_scanner(sample: Volume, device: torch.device) -> Scanner:
    """Match the simulator to the noise in a few slices, by simulating it at the same places."""
    hu = torch.from_numpy(sample.hu).to(device)
    scanner = Scanner(math.sqrt(math.prod(sample.spacing_mm)), floor_hu=floor_of(hu))
    places = flat_places(hu)
    if len(places) == 0 or noise_level_hu(own := noise_spectrum(patches_at(hu, places))) < 1:
        return replace(scanner, floor_hu=min(scanner.floor_hu, _USUAL_FLOOR_HU))

    rng = torch.Generator(device).manual_seed(0)
    for _ in range(2):  # the second pass undoes the blur that small patches give a spectrum
        # Half the dose lacks as much variance as the full dose has.
        simulated = torch.cat([_draw_noise(part, scanner, 0.5, rng) for part in hu.split(_BATCH)])
        correction = (own / noise_spectrum(patches_at(simulated, places))).sqrt().cpu()
        gain = _without_anatomy(np.array(scanner.kernel) * correction.numpy())
        photons = float(np.clip(scanner.photons / gain[0] ** 2, 1e4, 1e9))
        scanner = replace(
            scanner, photons=photons, kernel=tuple((gain * math.sqrt(photons / scanner.photons)).tolist())
        )
    return replace(scanner, slice_correlation=_slice_correlation(hu, sample.adjoins, places), measured=True)


def floor_of(hu: Tensor) -> float:
    """Where a series is clipped. One that is not gets a floor that keeps its noise clear of padding values."""
    lowest_hu = float(hu.nan_to_num(0).min())
    return _LOWEST_FLOOR_HU if lowest_hu < _USUAL_FLOOR_HU else min(lowest_hu, AIR_HU)


def missing_noise(
    slices_hu: Iterable[Tensor],
    adjoins: Iterable[bool],
    scanner: Scanner,
    dose_fraction: float,
    rng: torch.Generator,
) -> Iterator[Tensor]:
    """For each (H, W) slice, the noise in HU that it would gain at this fraction of its dose."""
    slices, follows, correlation = iter(slices_hu), iter(adjoins), scanner.slice_correlation
    previous = torch.zeros(())
    while batch := list(islice(slices, _BATCH)):
        for noise in _draw_noise(torch.stack(batch).to(rng.device), scanner, dose_fraction, rng):
            if next(follows):
                noise = correlation * previous + math.sqrt(1 - correlation**2) * noise
            yield (previous := noise)


def with_noise(hu: Tensor, noise_hu: Tensor, floor_hu: Tensor | float) -> Tensor:
    """Add noise and clip it as the scanner would, without raising what already lay lower."""
    return torch.maximum(hu + noise_hu, hu.clamp(max=floor_hu))


def _draw_noise(hu: Tensor, scanner: Scanner, dose_fraction: float, rng: torch.Generator) -> Tensor:
    if dose_fraction == 1:
        return torch.zeros_like(hu)
    square, crop = square_density(hu)
    size = square.shape[-1]
    back_project = _back_projector(size, hu.device)

    coarse = F.adaptive_avg_pool2d(square, _COARSE_PX)
    paths = project(coarse, _COARSE_VIEWS) * (WATER_PER_MM * scanner.pixel_mm * size / _COARSE_PX)
    photons = scanner.photons * torch.exp(-(1 - _COMPENSATED_SHARE) * paths)
    photons = photons.clamp(min=_FEWEST_PHOTONS / dose_fraction)

    # The variance of a ray is 1/N + e/N². These two have exactly what is missing between N and dose * N.
    expected = photons * (dose_fraction / (1 - dose_fraction))
    electronic = _ELECTRONIC_VARIANCE * (1 + dose_fraction) / (1 - dose_fraction)
    expected = F.interpolate(expected[None], (back_project.views, back_project.bins), mode="bilinear")[0]
    counts = torch.poisson(expected, rng) + torch.empty_like(expected).normal_(
        0, electronic**0.5, generator=rng
    )
    # The logarithm's bias is taken out, so that the mean HU stays.
    error = (expected / counts.clamp(min=1)).log() - (expected + electronic) / (2 * expected.square())

    rings = back_project.frequency_per_px.cpu().numpy() * PATCH_PX
    kernel = hu.new_tensor(np.interp(rings, range(RINGS), scanner.kernel))
    noise = back_project(error, kernel) * (1000 / (WATER_PER_MM * scanner.pixel_mm))
    return noise[crop]


def _without_anatomy(gain: np.ndarray) -> np.ndarray:
    """Tissue texture inflates the lowest rings. Kernels are Gaussian there, so extend the next ones inwards."""
    squares, trusted = np.arange(RINGS) ** 2, slice(_FIRST_CLEAN_RING, 2 * _FIRST_CLEAN_RING)
    curve = np.exp(np.polyval(np.polyfit(squares[trusted], np.log(gain[trusted] + 1e-9), 1), squares))
    measured = np.r_[[gain[FIRST_NOISE_RING]] * FIRST_NOISE_RING, gain[FIRST_NOISE_RING:]]
    return np.where(np.arange(RINGS) < _FIRST_CLEAN_RING, np.minimum(measured, curve), measured)


def _slice_correlation(hu: Tensor, adjoins: tuple[bool, ...], places: Tensor) -> float:
    places = places[torch.tensor(adjoins, device=hu.device)[places[:, 0]]]
    if len(places) == 0:
        return 0.0
    here, before = patches_at(hu, places), patches_at(hu.roll(1, 0), places).nan_to_num(0)
    band = slice(_FIRST_CLEAN_RING, PATCH_PX // 2)  # anatomy repeats between slices too, at lower frequencies
    shared, first, second = (
        noise_spectrum(*pair)[band] for pair in ((here, before), (here, here), (before, before))
    )
    return float((shared / (first * second).sqrt()).nan_to_num(0).median().clamp(0, 0.9))
