"""A site's folder of scans, made ready for training and for scoring."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch

from fedct.core.cone_beam_slices import SliceSampler
from fedct.core.hardware import CPU
from fedct.core.limits import require_within
from fedct.core.methods.method import Degradation
from fedct.core.physics.low_dose import LOWEST_DOSE
from fedct.core.slices import Augmentation, PatchSampler, Sampler, TrainingSeries
from fedct.core.training import TrainingSettings
from fedct.core.volume import spread_runs
from fedct.dicom.read_series import find_series
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked
from fedct.workflows.find_pairs import Source, find_sources
from fedct.workflows.prepare_series import ConeBeamSeries, HeldOut, LowDoseSeries
from fedct.workflows.split import split_patients

log = logging.getLogger(__name__)

_TRAINING_RUN = 8  # slices
_MOST_SCORED_PER_SERIES = 6


@dataclass(frozen=True)
class DataSettings:
    dose_fraction: float = 0.25  # simulated for series that have no low-dose twin
    cbct_seed: int = 0  # picks the simulated cone-beam scanner on which held-out patients are scored
    held_out_share: float = 0.2  # of the patients
    max_slices: int = 2000  # held in memory for training: 1 MB each at 512 x 512
    scored_slices: int = 48  # in all, but at least one and at most six for each held-out series

    def __post_init__(self) -> None:
        require_within(LOWEST_DOSE, 0.95, dose_fraction=self.dose_fraction)
        require_within(0, 0.9, held_out_share=self.held_out_share)
        require_within(1, 1e6, max_slices=self.max_slices, scored_slices=self.scored_slices)


@dataclass(frozen=True)
class SiteData:
    training: list[TrainingSeries]
    training_patients: int
    held_out: list[HeldOut]
    degradation: Degradation

    @property
    def training_slices(self) -> int:
        return sum(len(one.adjoins) for one in self.training)

    def sampler(self, training: TrainingSettings, context_slices: int, device: torch.device) -> Sampler:
        if self.degradation == "cone_beam":
            return SliceSampler(self.training, training.patch_px, device)
        augmentation = Augmentation(training.other_dose_share, training.other_kernel_share)
        return PatchSampler(self.training, training.patch_px, context_slices, augmentation, device)


def index_site(
    folder: Path, progress: Progress = silent, degradation: Degradation = "low_dose"
) -> dict[str, list[Source]]:
    """Each patient's usable series, paired where they can be."""
    by_patient = defaultdict(list)
    for series in find_series(folder, progress).series:
        if series.denoised:
            log.warning("Left out %s: fedct has denoised it.", series.paths[0].parent)
        else:
            by_patient[series.patient].append(series)
    if not by_patient:
        raise InputError(f"{folder} holds only series that fedct has denoised. Name the original scans.")
    patients = tracked(by_patient.items(), "Looking for pairs", len(by_patient), progress)
    sources = {patient: found for patient, series in patients if (found := find_sources(series, degradation))}
    if not sources:
        raise InputError(
            f"{folder} holds only cone-beam scans. Training needs CT scans too, as the reference."
        )
    return sources


def load_site_data(
    folder: Path,
    settings: DataSettings,
    degradation: Degradation = "low_dose",
    *,
    split_file: Path | None = None,
    scoring_only: bool = False,
    device: torch.device = CPU,
    progress: Progress = silent,
) -> SiteData:
    """Read, pair and split a site's scans, and simulate the degradation of those that have no twin."""
    prepare: ConeBeamSeries | LowDoseSeries = LowDoseSeries(settings.dose_fraction, device)
    if degradation == "cone_beam":
        prepare = ConeBeamSeries(settings.cbct_seed, device)
    sources = index_site(folder, progress, degradation)
    split = split_patients(sources, settings.held_out_share, split_file)
    to_train, to_score = (
        [one for p in side for one in sources[p]] for side in (split.training, split.held_out)
    )

    to_train = [] if scoring_only else to_train
    available = sum(len(one.indices) for one in to_train)
    share = min(1.0, settings.max_slices / max(1, available))
    scored = min(_MOST_SCORED_PER_SERIES, max(1, settings.scored_slices // max(1, len(to_score))))
    training, trained, held_out = [], set(), []
    for source in tracked(to_train + to_score, "Preparing series", len(to_train + to_score), progress):
        count, patient = len(source.indices), source.normal.patient
        try:
            if patient in split.held_out:
                held_out.append(prepare.for_scoring(source, scored))
            else:
                kept = max(1, round(share * count))
                length = min(kept, _TRAINING_RUN)
                chosen = spread_runs(count, kept // length if share < 1 else count, length)
                training.append(prepare.for_training(source, chosen))
                trained.add(patient)
        except InputError as error:
            log.warning("Left out a series. %s", error)
    data = SiteData(training, len(trained), held_out, degradation)
    if scoring_only:
        return data
    if not training:
        raise InputError(
            f"None of the series in {folder} that would train could be read. See the reasons above."
        )

    pairs = sum(not one.simulated for one in training)
    log.info(
        "Training patients: %d, with %d of their %d slices (real pairs: %d series; simulated %s: %d). "
        "Held-out patients: %d.",
        *(len(trained), data.training_slices, available, pairs),
        *(prepare, len(training) - pairs, len({one.patient for one in held_out})),
    )
    return data
