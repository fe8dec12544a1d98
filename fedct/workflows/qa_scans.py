"""A site's own scans as the images of an acceptance test."""

from dataclasses import dataclass
from itertools import pairwise, zip_longest
from math import isclose
from pathlib import Path
from statistics import median

from fedct.core.protocol import Degradation
from fedct.core.volume import context_indices, spread_runs
from fedct.dicom.series import Series, UnusableImage
from fedct.errors import InputError
from fedct.metrics.acceptance.stacks import Simulator, Stack, UniformPhantom
from fedct.metrics.acceptance.uniform import find_phantom
from fedct.progress import Progress
from fedct.storage.cache import Cache
from fedct.storage.home import SiteFolder
from fedct.workflows.derived_series import Images, series_in
from fedct.workflows.site_data import read_site
from fedct.workflows.split import HELD_OUT_SHARE

_USUAL_SLICE_MM = 3.0


@dataclass(frozen=True)
class Patients:
    series: list[Series]  # at normal dose; each patient's first comes before anyone's second
    held_out: bool


def find_patients(folder: Path, site: SiteFolder, degradation: Degradation, progress: Progress) -> Patients:
    """Those whom training holds out, or everyone if it holds out nobody. The site's split stays as it is."""
    index = read_site(folder, degradation, Cache(folder), progress)
    held_out = index.split(HELD_OUT_SHARE, site.split, remember=False).held_out
    by_patient = [
        [source.normal for source in index.sources[patient] if _has_square_pixels(source.normal)]
        for patient in held_out or index.sources
    ]
    series = list(dict.fromkeys(one for turn in zip_longest(*by_patient) for one in turn if one))
    if not series:
        raise InputError(f"No held-out scan in {folder} has square pixels. Name other scans with --data.")
    return Patients(series, bool(held_out))


def anatomy_stacks(series: list[Series], simulator: Simulator, count: int) -> list[Stack]:
    """About `count` stacks, spread evenly over the series and along each."""
    reach, stacks = simulator.slices // 2, []
    for number, one in enumerate(series):
        contexts = [context_indices(one.adjoins, index, reach) for index in range(len(one))]
        whole = [near for near in contexts if len(set(near)) == len(near)]
        # A lone slice gets no lesion in neighbours that it lacks, and no noise of theirs to average.
        contexts = whole or [[index] for index in range(len(one))]
        wanted = len(range(number, count, len(series)))
        contexts = [contexts[index] for index in spread_runs(len(contexts), wanted, 1)]
        needed = sorted({index for near in contexts for index in near})
        within = [[needed.index(index) for index in near] for near in contexts]
        stacks += simulator.anatomy(one.volume(needed), _slice_mm(one), within)
    return stacks


def phantom_series(images: Images, progress: Progress) -> Series:
    series, *others = series_in(images, progress).series
    if others:
        raise InputError(f"{images} holds {1 + len(others)} series. Name the one that shows the phantom.")
    if series.denoised:
        raise InputError(f"fedct has already denoised {series.place}. Name the original scan of the phantom.")
    if not _has_square_pixels(series):
        rows_mm, columns_mm = series.spacing_mm
        raise InputError(
            f"The pixels of {series.place} are {rows_mm:g} x {columns_mm:g} mm, but must be square. "
            "Name the phantom's axial series."
        )
    return series


def scanned_phantom(series: Series, reach: int, count: int) -> UniformPhantom:
    try:
        return find_phantom(
            series.read, series.adjoins, series.spacing_mm[0], _slice_mm(series), reach, count
        )
    except UnusableImage:
        raise
    except InputError as error:
        raise InputError(f"Cannot use {series.place} as a phantom. {error}") from None


def _slice_mm(series: Series) -> float:
    """The distance between neighbours."""
    pairs = zip(pairwise(series.positions_mm), series.adjoins[1:], strict=True)
    steps_mm = [after - before for (before, after), adjoins in pairs if adjoins]
    return median(steps_mm) if steps_mm else series.protocol.thickness_mm or _USUAL_SLICE_MM


def _has_square_pixels(series: Series) -> bool:
    return isclose(*series.spacing_mm, rel_tol=0.01)
