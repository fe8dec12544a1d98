"""Find a uniform phantom in a scan."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median, median_low

import numpy as np
from scipy import ndimage

from fedct.core.hounsfield import BODY_HU, SOFT_TISSUE_HU
from fedct.core.volume import Hu, context_indices, spread_runs
from fedct.errors import InputError
from fedct.metrics.acceptance.stacks import WALL_MM, Stack, UniformPhantom
from fedct.metrics.acceptance.targets import Circle, smoothed

FEWEST_STACKS = 6
SMALLEST_MM = 160.0
_SMOOTHING_MM = 3.0
_SHADING_HU = 10.0  # what beam hardening may leave in a uniform object
_NOISE_LEFT = 0.5  # of the pixels' noise: a bound on its largest peak after smoothing
_SPECK_NOISES = 8  # a bead or a wire, which noise never reaches
_LEVEL_HU = 5.0  # between slices; more is the partial volume of the phantom's end


@dataclass(frozen=True)
class _Section:
    circle: Circle
    level_hu: float
    noise_hu: float


def find_phantom(
    read: Callable[[int], Hu],
    adjoins: tuple[bool, ...],
    pixel_mm: float,
    slice_mm: float,
    reach: int,
    count: int,
) -> UniformPhantom:
    """Up to `count` stacks from the uniform slices of a series. Its other modules and its ends are left out."""
    sections = [_section(read(index), pixel_mm) for index in range(len(adjoins))]
    uniform = {index: one for index, one in enumerate(sections) if isinstance(one, _Section)}
    level_hu = median_low([one.level_hu for one in uniform.values()] or [0])
    uniform = {index: one for index, one in uniform.items() if abs(one.level_hu - level_hu) <= _LEVEL_HU}
    contexts = [context_indices(adjoins, index, reach) for index in uniform]
    contexts = [near for near in contexts if len(uniform.keys() & near) == len(near)]
    if len(contexts) < FEWEST_STACKS:
        reasons = Counter(one for one in sections if isinstance(one, str)).most_common()
        raise InputError(
            f"{len(uniform)} of its {len(adjoins)} slices show a uniform phantom"
            + "".join(f"; {number} {reason}" for reason, number in reasons)
            + f". At least {FEWEST_STACKS + 2 * reach} adjoining ones are needed. Scan a water phantom, "
            f"or the uniform module of another, at least {SMALLEST_MM:g} mm wide."
        )
    contexts = [contexts[index] for index in spread_runs(len(contexts), count, 1)]
    stacks = [Stack(np.stack([read(index) for index in near]), pixel_mm, slice_mm) for near in contexts]
    used = [uniform[near[reach]] for near in contexts]
    circle = _common([one.circle for one in used])
    # Faint rods hide in one slice's noise, but not in the mean of all.
    mean_hu = np.mean([stack.hu[reach] for stack in stacks], 0)
    noise_hu = median(one.noise_hu for one in used) / math.sqrt(len(used))
    if not _is_even(smoothed(mean_hu, pixel_mm, _SMOOTHING_MM)[_inside(circle, mean_hu.shape)], noise_hu):
        raise InputError(
            f"The mean of its slices shows inserts, or shading of more than {_SHADING_HU:g} HU. "
            "Scan a uniform phantom, or name only the slices of the uniform module."
        )
    return UniformPhantom(stacks, circle)


def _section(hu: Hu, pixel_mm: float) -> _Section | str:
    """What a uniform slice shows, or else why it is not one."""
    smooth_hu = smoothed(hu, pixel_mm, _SMOOTHING_MM)
    # The largest circle that fits is the phantom, even where it touches its holder or the table.
    depth_px = ndimage.distance_transform_edt(np.pad(ndimage.binary_fill_holes(smooth_hu > BODY_HU), 1))[
        1:-1, 1:-1
    ]
    if 2 * (depth_px.max() + 2) * pixel_mm < SMALLEST_MM:
        return "show nothing wide enough"
    circle = Circle(divmod(int(depth_px.argmax()), hu.shape[1]), float(depth_px.max()) - WALL_MM / pixel_mm)
    inside = _inside(circle, hu.shape)
    fine_hu = np.abs(hu - smooth_hu)[inside]
    level_hu, noise_hu = float(np.median(smooth_hu[inside])), 1.48 * float(np.median(fine_hu))
    if not (_is_even(smooth_hu[inside], noise_hu) and fine_hu.max() <= _SPECK_NOISES * max(noise_hu, 1)):
        return "are not uniform"
    if not SOFT_TISSUE_HU[0] < level_hu < SOFT_TISSUE_HU[1]:
        return "are far from water's density"
    return _Section(circle, level_hu, noise_hu) if noise_hu >= 0.5 else "hold no noise"


def _is_even(smooth_hu: np.ndarray, noise_hu: float) -> bool:
    return bool(np.abs(smooth_hu - np.median(smooth_hu)).max() <= _SHADING_HU + _NOISE_LEFT * noise_hu)


def _inside(circle: Circle, shape: tuple[int, ...]) -> np.ndarray:
    rows, columns = np.indices(shape, sparse=True)
    return np.hypot(rows - circle.centre[0], columns - circle.centre[1]) <= circle.radius_px


def _common(circles: Sequence[Circle]) -> Circle:
    """One that lies inside all of them, for a phantom that is not quite level."""
    row, column = (median_low(axis) for axis in zip(*(one.centre for one in circles), strict=True))
    return Circle((row, column), min(one.radius_px - math.dist(one.centre, (row, column)) for one in circles))
