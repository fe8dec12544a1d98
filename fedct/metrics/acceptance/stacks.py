"""The images of a test: slices with their neighbours, before and after a worse scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedct.core.hounsfield import AIR_HU
from fedct.core.inference import Blend, Restorer
from fedct.core.physics.cone_beam import ConeBeam, degrade, streaks_and_noise
from fedct.core.physics.low_dose import Scanner, fit_scanner, missing_noise, with_noise
from fedct.core.physics.phantoms import FIELD_MM, THICKNESS_MM, generate_phantom
from fedct.core.protocol import Degradation
from fedct.core.volume import Hu, Volume
from fedct.metrics.acceptance.targets import Circle, Target

Restore = Callable[[Hu], Hu]
"""From a slice among its neighbours, (2 * reach + 1, H, W), to that slice restored, (H, W)."""

SIZE_PX = 512
PHANTOM_MM = 300.0
WALL_MM = 12.0
"""Near its wall a phantom does not count as uniform."""
_PHOTONS = 2.2e5  # about 13 HU of noise at the normal dose, as in a routine abdomen
_FIRST_PATIENT = 2**40  # far from the generated patients that models train on

# The middle of the simulator's ranges, so that the seed changes the noise and never the scanner.
_CONE_BEAM = ConeBeam(
    views=torch.tensor([330.0]),
    dropped_share=torch.tensor([0.2]),
    noise_hu=torch.tensor([25.0]),
    kernel_cutoff=torch.tensor([0.375]),
    scatter=torch.tensor([1.0]),
    gain=torch.zeros(1, 1, 4, 4),
    offset_hu=torch.zeros(1),
    field_centre=torch.zeros(1, 2),
    field_radius=torch.tensor([2.0]),
    truncation=torch.zeros(1),
)


@dataclass(frozen=True)
class Stack:
    """A slice among its neighbours. Whatever is inserted into it, its noise stays the same."""

    hu: Hu  # (2 * reach + 1, H, W)
    pixel_mm: float
    slice_mm: float
    worsen: Callable[[Hu], Hu] = np.array  # what a low-dose or cone-beam scan makes of `hu`

    def scan(self, inserted_hu: Hu | float = 0.0) -> Hu:
        return self.worsen(self.hu + inserted_hu)

    def image_of(self, target: Target, size_px: int) -> np.ndarray:
        return target.image_hu(size_px, self.pixel_mm, len(self.hu), self.slice_mm)

    def at_normal_dose(self) -> Stack:
        return replace(self, worsen=np.array)


@dataclass(frozen=True)
class UniformPhantom:
    stacks: Sequence[Stack]  # on one grid
    circle: Circle

    def at_normal_dose(self) -> UniformPhantom:
        return replace(self, stacks=[stack.at_normal_dose() for stack in self.stacks])


def untouched(stack_hu: Hu) -> Hu:
    return stack_hu[len(stack_hu) // 2]


def restoring(restorer: Restorer, blend: Blend | None = None) -> Restore:
    """A model, applied as to a series."""

    def restore(stack_hu: Hu) -> Hu:
        count = len(stack_hu)
        (hu,) = restorer.restore(stack_hu.__getitem__, _adjoining(count), blend, [count // 2])
        return hu

    return restore


class Simulator:
    """Makes stacks, each slice with noise of its own. It runs on the CPU, so a seed means one thing anywhere."""

    def __init__(
        self, dose_fraction: float, degradation: Degradation = "low_dose", reach: int = 1, seed: int = 0
    ) -> None:
        self.dose_fraction, self.degradation, self.slices = dose_fraction, degradation, 2 * reach + 1
        self._rng = torch.Generator().manual_seed(seed)

    def water_phantom(self, count: int) -> UniformPhantom:
        """A cylinder of a body's size, in an image of the usual size."""
        pixel_mm = FIELD_MM / SIZE_PX
        axis_px = torch.arange(SIZE_PX) - SIZE_PX // 2.0
        outside_px = torch.hypot(axis_px[:, None], axis_px) - PHANTOM_MM / 2 / pixel_mm
        clean_hu = (AIR_HU * torch.sigmoid(3 * outside_px)).expand(self.slices, -1, -1)
        scanner, stacks = Scanner(pixel_mm, _PHOTONS), []
        for _ in range(count):
            # What half the dose lacks is as much noise as the whole dose has.
            noise_hu = self._missing_noise(clean_hu, scanner, 0.5)
            stack = Stack(with_noise(clean_hu, noise_hu, scanner.floor_hu).numpy(), pixel_mm, THICKNESS_MM)
            # The same noise, stronger: the doses then differ by their physics and not by chance.
            more_hu = noise_hu * (self.dose_fraction**-0.5 - 1)
            cone_beam = self.degradation == "cone_beam"
            stacks.append(self._as_cone_beam(stack) if cone_beam else _noisier(stack, more_hu, scanner))
        return UniformPhantom(stacks, Circle((SIZE_PX // 2,) * 2, (PHANTOM_MM / 2 - WALL_MM) / pixel_mm))

    def generated_anatomy(self, count: int) -> list[Stack]:
        stacks = []
        for patient in range((count + 1) // 2):
            scan = generate_phantom(_FIRST_PATIENT + patient, self.slices + 1, SIZE_PX).scan
            stacks += self.anatomy(scan, THICKNESS_MM, [range(self.slices), range(1, self.slices + 1)])
        return stacks[:count]

    def anatomy(self, scan: Volume, slice_mm: float, contexts: Sequence[Sequence[int]]) -> list[Stack]:
        """Stacks of these slices of a normal-dose scan, worsened with noise like its own."""
        stacks = [Stack(scan.hu[list(context)], scan.spacing_mm[0], slice_mm) for context in contexts]
        if self.degradation == "cone_beam":
            return [self._as_cone_beam(stack) for stack in stacks]
        scanner = fit_scanner(scan, self._rng.device)
        return [
            _noisier(one, self._missing_noise(torch.from_numpy(one.hu), scanner, self.dose_fraction), scanner)
            for one in stacks
        ]

    def _missing_noise(self, hu: torch.Tensor, scanner: Scanner, dose_fraction: float) -> torch.Tensor:
        return torch.stack(list(missing_noise(hu, _adjoining(len(hu)), scanner, dose_fraction, self._rng)))

    def _as_cone_beam(self, stack: Stack) -> Stack:
        pixel_mm = stack.pixel_mm
        fine_hu = [
            streaks_and_noise(hu, pixel_mm, _CONE_BEAM, self._rng) for hu in torch.from_numpy(stack.hu)
        ]

        def worsen(stack_hu: Hu) -> Hu:
            scans_hu = [
                degrade(hu[None, None], fine[None, None], torch.tensor([pixel_mm]), _CONE_BEAM)[0][0]
                for hu, fine in zip(torch.from_numpy(stack_hu), fine_hu, strict=True)
            ]
            return torch.cat(scans_hu).numpy()

        return replace(stack, worsen=worsen)


def _noisier(stack: Stack, noise_hu: torch.Tensor, scanner: Scanner) -> Stack:
    return replace(
        stack, worsen=lambda hu: with_noise(torch.from_numpy(hu), noise_hu, scanner.floor_hu).numpy()
    )


def _adjoining(count: int) -> tuple[bool, ...]:
    return (False, *[True] * (count - 1))
