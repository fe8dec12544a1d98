"""Make low-dose and cone-beam series from routine ones."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path

import torch

from fedct.core.hardware import choose_device
from fedct.core.physics.cone_beam import ConeBeam, pseudo_cbct
from fedct.core.physics.low_dose import Scanner, fit_scanner, missing_noise, with_noise
from fedct.core.protocol import LOWEST_DOSE
from fedct.core.volume import Hu, spread_runs
from fedct.dicom.derivation import Derivation
from fedct.dicom.series import Series
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked
from fedct.workflows.derived_series import Images, check_output, series_in, write_outputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Simulated:
    source: Path  # the first slice
    output: Path
    slices: int


def simulate(
    images: Images,
    output: Path | str,
    dose_fraction: float | None = None,
    *,
    cbct: bool = False,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = silent,
) -> list[Simulated]:
    """Write every CT series in `images` as it would look at this fraction of its dose, or as a cone-beam scan.

    For a cone-beam scan the seed picks the scanner, so all series of one seed share their kind of errors.
    """
    if cbct == (dose_fraction is not None):
        raise InputError("Give either --dose, such as --dose 0.25, or --cbct.")
    if dose_fraction is not None and not LOWEST_DOSE <= dose_fraction <= 1:
        raise InputError(
            f"The dose is {dose_fraction:g}, but must be a fraction from {LOWEST_DOSE} to 1: a quarter is 0.25."
        )
    check_output(Path(output))
    series, chosen_device = series_in(images, progress).series, choose_device(device)

    def derive(one: Series) -> tuple[Iterable[Hu], Derivation]:
        if one.grid.plane != "axial":
            log.warning(
                "%s is %s, but is simulated as if it had been scanned in that plane.",
                one.place,
                one.grid.plane,
            )
        if dose_fraction is None:
            text = f"Cone-beam errors added by fedct, seed {seed}"
            slices_hu = as_cone_beam(one, range(len(one)), seed, chosen_device)
            return tracked(slices_hu, "Simulating", len(one), progress), Derivation(
                "simulated CBCT", text, cone_beam=True
            )
        scanner, rng = scanner_of(one, seed, chosen_device)
        slices_hu = _at_low_dose(one, scanner, dose_fraction, rng)
        label = f"simulated {100 * dose_fraction:.3g}% dose"
        derivation = Derivation(label, f"Noise added by fedct for {label}, seed {seed}", dose_fraction)
        return tracked(slices_hu, "Simulating", len(one), progress), derivation

    places = write_outputs(series, Path(output), derive).places
    return [Simulated(one.paths[0], place, len(one)) for one, place in places.items()]


def scanner_of(series: Series, seed: int, device: torch.device) -> tuple[Scanner, torch.Generator]:
    """A series' noise model, and a generator that gives it noise of its own under any one seed."""
    sample = series.volume(spread_runs(len(series), runs=4, length=2))
    scanner = fit_scanner(sample, device)
    if not scanner.measured:
        log.warning(
            "%s shows no noise in soft tissue to match, so it is taken to have had %d photons per ray.",
            series.place,
            scanner.photons,
        )
    return scanner, torch.Generator(device).manual_seed(zlib.crc32(sample.hu.tobytes() + str(seed).encode()))


def as_cone_beam(series: Series, indices: Iterable[int], seed: int, device: torch.device) -> Iterator[Hu]:
    """Some slices of a series on the cone-beam scanner that this seed picks."""
    scanner = ConeBeam.draw(1, torch.Generator().manual_seed(zlib.crc32(str(seed).encode()))).to(device)
    for index in indices:
        hu = series.read(index)
        rng = torch.Generator(device).manual_seed(zlib.crc32(hu.tobytes() + str(seed).encode()))
        yield pseudo_cbct(torch.from_numpy(hu).to(device), series.spacing_mm[0], scanner, rng).cpu().numpy()


def _at_low_dose(
    series: Series, scanner: Scanner, dose_fraction: float, rng: torch.Generator
) -> Iterator[Hu]:
    slices_hu, again = tee(torch.from_numpy(series.read(index)) for index in range(len(series)))
    noises_hu = missing_noise(again, series.adjoins, scanner, dose_fraction, rng)
    for hu, noise_hu in zip(slices_hu, noises_hu, strict=True):
        yield with_noise(hu, noise_hu.cpu(), scanner.floor_hu).numpy()
