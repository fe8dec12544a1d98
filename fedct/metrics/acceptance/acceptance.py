"""Judge a restoration: any function of a slice and its neighbours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedct.core.protocol import LOWEST_DOSE, Degradation
from fedct.core.volume import Hu
from fedct.errors import InputError
from fedct.metrics.acceptance.checks import Check, Tolerances, Verdict, jackknife, worst
from fedct.metrics.acceptance.readings import (
    AnatomyReadings,
    PhantomReadings,
    read_anatomy,
    read_phantom,
    with_lesion_places,
)
from fedct.metrics.acceptance.stacks import Restore, Simulator, Stack, UniformPhantom, untouched
from fedct.metrics.acceptance.targets import LESION, RODS, SPOT, Target
from fedct.metrics.acceptance.uniform import FEWEST_STACKS
from fedct.progress import Progress, silent

REPEATS = 20
EDGES = tuple(rod for contrast_hu in (30, -100, 300, 900) for rod in RODS if rod.contrast_hu == contrast_hu)
_MOST_REPEATS = 100
_FAINT_HU = 50


@dataclass(frozen=True)
class Compared[R: (PhantomReadings, AnatomyReadings)]:
    normal: R | None
    input: R
    restored: R

    def check(
        self,
        key: str,
        title: str,
        unit: str,
        figure: Callable[[R], float],
        limits: tuple[float | None, float | None],
        *,
        ratio: bool = True,
        against_normal: bool = False,
    ) -> Check:
        """The restored figure against that of the same stacks, so that their noise cancels."""
        base = self.normal if against_normal and self.normal else self.input

        def judged(stacks: np.ndarray) -> float:
            after, before = figure(self.restored.only(stacks)), figure(base.only(stacks))
            return after / before if ratio else after - before

        figures = figure(self.normal) if self.normal else None, figure(self.input), figure(self.restored)
        return Check(key, title, unit, *figures, jackknife(judged, len(base)), ratio, *limits)


@dataclass(frozen=True)
class Acceptance:
    checks: dict[str, Check]  # by key
    phantom: Compared[PhantomReadings]
    anatomy: Compared[AnatomyReadings]

    @property
    def verdict(self) -> Verdict:
        return worst(check.verdict for check in self.checks.values())


def accept(
    restore: Restore,
    dose_fraction: float = 0.25,
    *,
    degradation: Degradation = "low_dose",
    reach: int = 1,
    tolerances: Tolerances | None = None,
    repeats: int = REPEATS,
    seed: int = 0,
) -> Acceptance:
    """Test on a simulated phantom and generated patients. `restore` gets `reach` neighbours on each side."""
    require_sound(dose_fraction, repeats, seed)
    simulator = Simulator(dose_fraction, degradation, reach, seed)
    phantom, anatomy = simulator.water_phantom(repeats), simulator.generated_anatomy(repeats)
    return judge(restore, phantom, phantom.at_normal_dose(), anatomy, degradation, tolerances)


def require_sound(dose_fraction: float, repeats: int, seed: int) -> None:
    if not LOWEST_DOSE <= dose_fraction <= 1:
        raise InputError(
            f"The dose is {dose_fraction:g}, but must be a fraction from {LOWEST_DOSE} to 1: a quarter is 0.25."
        )
    if not FEWEST_STACKS <= repeats <= _MOST_REPEATS:
        raise InputError(f"--repeats is {repeats}, but must be from {FEWEST_STACKS} to {_MOST_REPEATS}.")
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed is {seed}, but must be from 0 to {2**32 - 1}.")


def judge(
    restore: Restore,
    phantom: UniformPhantom,
    normal_phantom: UniformPhantom | None,
    anatomy: Sequence[Stack],
    degradation: Degradation = "low_dose",
    tolerances: Tolerances | None = None,
    progress: Progress = silent,
) -> Acceptance:
    """Test on these images."""
    placed = with_lesion_places(anatomy)
    done, total = 0, 3 * len(phantom.stacks) + 2 * len(placed)

    def counted(stack_hu: Hu) -> Hu:
        nonlocal done
        hu, done = restore(stack_hu), done + 1
        progress("Testing", done, total)
        return hu

    on_phantom = Compared(
        read_phantom(normal_phantom, untouched) if normal_phantom else None,
        read_phantom(phantom, untouched),
        read_phantom(phantom, counted),
    )
    in_anatomy = Compared(
        read_anatomy([(stack.at_normal_dose(), places) for stack, places in placed], untouched),
        read_anatomy(placed, untouched),
        read_anatomy(placed, counted),
    )
    # A low dose leaves HU and edges as they were. Scatter changes both, so there the CT is the truth.
    checks = _checks(
        on_phantom, in_anatomy, tolerances or Tolerances.usual(degradation), degradation == "cone_beam"
    )
    return Acceptance({check.key: check for check in checks}, on_phantom, in_anatomy)


def _checks(
    phantom: Compared[PhantomReadings],
    anatomy: Compared[AnatomyReadings],
    limit: Tolerances,
    cone_beam: bool,
) -> list[Check]:
    def bias(rod: Target | None) -> Check:
        name, contrast_hu = (rod.name, rod.contrast_hu) if rod else ("background", 0)
        most_hu = max(limit.bias_hu, limit.bias_share * abs(contrast_hu))
        return phantom.check(
            f"hu_{name.replace(' ', '_')}",
            f"CT number, {name}",
            "HU",
            lambda one: one.level_hu(rod),
            (-most_hu, most_hu),
            ratio=False,
            against_normal=cone_beam,
        )

    def sharpness(rod: Target) -> Check:
        contrast_hu = abs(rod.contrast_hu)
        return phantom.check(
            f"f50_{contrast_hu:g}",
            f"Resolution f50 at {contrast_hu:g} HU",
            "1/mm",
            lambda one: one.transfer(rod).f50_per_mm,
            (limit.faint_sharpness if contrast_hu < _FAINT_HU else limit.sharpness, None),
            against_normal=cone_beam,
        )

    return [
        *map(bias, (None, *RODS)),
        anatomy.check(
            "hu_anatomy",
            "CT number, patients' soft tissue",
            "HU",
            AnatomyReadings.soft_tissue_hu,
            (-limit.bias_hu, limit.bias_hu),
            ratio=False,
            against_normal=cone_beam,
        ),
        phantom.check("noise", "Noise", "HU", lambda one: one.spectrum().noise_hu, (None, limit.noise)),
        phantom.check(
            "texture",
            "Noise texture, mean frequency",
            "1/mm",
            lambda one: one.spectrum().mean_frequency_per_mm,
            (1 - limit.texture_change, 1 + limit.texture_change),
        ),
        *map(sharpness, EDGES),
        phantom.check(
            "detectability",
            f"Detectability of {SPOT.diameter_mm:g} mm at {abs(SPOT.contrast_hu):g} HU",
            "d'",
            PhantomReadings.detectability,
            (limit.detectability, None),
        ),
        anatomy.check(
            "lesion",
            f"Contrast of {LESION.diameter_mm:g} mm lesions in patients",
            "HU",
            lambda one: one.kept_share() * LESION.contrast_hu,
            (limit.lesion_contrast, None),
            against_normal=True,
        ),
    ]
