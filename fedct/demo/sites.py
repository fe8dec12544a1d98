"""The demo's sites: their scans, and the slices that each calibrates on and shows."""

from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from fedct.core.protocol import Degradation
from fedct.dicom.read_series import find_series
from fedct.dicom.series import Series
from fedct.errors import InputError
from fedct.progress import Progress, tracked
from fedct.storage.home import checked_site_name
from fedct.workflows.find_pairs import Source
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.simulate import simulate
from fedct.workflows.site_data import DataSettings, index_site
from fedct.workflows.split import split_patients

_DOSES = (0.05, 0.10, 0.25)
_PHANTOM_KERNELS = {"east": 0.3, "north": 0.45, "west": 0.7}  # cutoffs: soft, standard and sharp


@dataclass(frozen=True)
class Site:
    name: str
    data: Path
    dose_fraction: float | None  # None for a study of cone-beam scans
    cbct_seed: int
    trained: Source  # one series of a patient who trains
    held_out: Source


def write_phantoms(folder: Path, progress: Progress) -> Path:
    kernels = tracked(_PHANTOM_KERNELS.items(), "Generating patients", len(_PHANTOM_KERNELS), progress)
    for seed, (name, cutoff) in enumerate(kernels):
        write_phantom_site(folder / name, patients=5, slices=10, size_px=256, seed=seed, kernel_cutoff=cutoff)
    return folder


def find_sites(data: Path, progress: Progress, degradation: Degradation = "low_dose") -> list[Site]:
    """One site per subfolder, at 5%, 10% and 25% dose in the order of their names, or each with its own scanner."""
    folders = sorted(path for path in data.glob("[!.]*") if path.is_dir())
    if not folders:
        found = "has no subfolder" if data.is_dir() else "is not a folder"
        raise InputError(f"{data} {found}. Name a folder that holds one folder of CT scans per site.")
    sites: list[Site] = []
    for folder, dose_fraction in zip(folders, cycle(_DOSES if degradation == "low_dose" else [None])):
        with TemporaryDirectory() as home:  # a demo leaves nothing in the user's own state
            name, sources = (
                checked_site_name(folder.name),
                index_site(folder, progress, degradation, Path(home)),
            )
        split = split_patients(sources, DataSettings.held_out_share)  # as the site itself will
        if not split.held_out:
            raise InputError(
                f"{folder} holds one patient. A site needs two: one to train on and one to score."
            )
        trained, held_out = (sources[side[0]][0] for side in (split.training, split.held_out))
        sites.append(Site(name, folder.absolute(), dose_fraction, len(sites), trained, held_out))
    return sites


def degraded_series(source: Source, site: Site, folder: Path, progress: Progress) -> tuple[Series, int, int]:
    """A source's real twin, or one simulated into `folder`; and the middle slice in it and in the source."""
    middle = len(source.indices) // 2
    if source.low:
        return source.low, source.low_indices[middle], source.indices[middle]
    simulate(
        source.normal,
        folder,
        site.dose_fraction,
        cbct=site.dose_fraction is None,
        seed=site.cbct_seed,
        progress=progress,
    )
    return find_series(folder).series[0], middle, middle
