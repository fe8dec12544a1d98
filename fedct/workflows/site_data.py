"""A site's folder of scans, made ready for training and for scoring."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch

from fedct.core.hardware import CPU
from fedct.core.limits import require_within
from fedct.core.physics.low_dose import LOWEST_DOSE, floor_of, missing_noise, with_noise
from fedct.core.protocol import Protocol
from fedct.core.slices import Augmentation, PatchSampler, TrainingSeries
from fedct.core.training import TrainingSettings
from fedct.core.volume import Hu, Volume, spread_runs
from fedct.dicom.read_series import find_series
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked
from fedct.workflows.find_pairs import Source, find_sources
from fedct.workflows.simulate import scanner_of
from fedct.workflows.split import split_patients

log = logging.getLogger(__name__)

_TRAINING_RUN = 8  # slices
_SCORING_RUN = 5  # a scored slice with two neighbours on each side
_MOST_SCORED_PER_SERIES = 6


@dataclass(frozen=True)
class DataSettings:
    dose_fraction: float = 0.25  # simulated for series that have no low-dose twin
    held_out_share: float = 0.2  # of the patients
    max_slices: int = 2000  # held in memory for training: 1 MB each at 512 x 512
    scored_slices: int = 48  # in all, but at least one and at most six for each held-out series

    def __post_init__(self) -> None:
        require_within(LOWEST_DOSE, 0.95, dose_fraction=self.dose_fraction)
        require_within(0, 0.9, held_out_share=self.held_out_share)
        require_within(1, 1e6, max_slices=self.max_slices, scored_slices=self.scored_slices)


@dataclass(frozen=True)
class HeldOut:
    """Some slices of a series that never trains, with their neighbours."""

    patient: str
    protocol: Protocol  # of the low-dose slices
    degraded: Volume
    reference_hu: Hu
    scored: tuple[int, ...]  # indices into both


@dataclass(frozen=True)
class SiteData:
    training: list[TrainingSeries]
    training_patients: int
    held_out: list[HeldOut]

    @property
    def training_slices(self) -> int:
        return sum(len(one.adjoins) for one in self.training)

    def sampler(self, training: TrainingSettings, context_slices: int, device: torch.device) -> PatchSampler:
        augmentation = Augmentation(training.other_dose_share, training.other_kernel_share)
        return PatchSampler(self.training, training.patch_px, context_slices, augmentation, device)


def index_site(folder: Path, progress: Progress = silent) -> dict[str, list[Source]]:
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
    return {patient: find_sources(series) for patient, series in patients}


def load_site_data(
    folder: Path,
    settings: DataSettings,
    *,
    split_file: Path | None = None,
    device: torch.device = CPU,
    progress: Progress = silent,
) -> SiteData:
    """Read, pair and split a site's scans, and simulate the low dose of those that have no twin."""
    sources = index_site(folder, progress)
    split = split_patients(sources, settings.held_out_share, split_file)
    to_train, to_score = (
        [one for p in side for one in sources[p]] for side in (split.training, split.held_out)
    )

    available = sum(len(one.indices) for one in to_train)
    share = min(1.0, settings.max_slices / available)
    scored = min(_MOST_SCORED_PER_SERIES, max(1, settings.scored_slices // max(1, len(to_score))))
    training, trained, held_out = [], set(), []
    for source in tracked(to_train + to_score, "Preparing series", len(to_train + to_score), progress):
        count, patient = len(source.indices), source.normal.patient
        try:
            if patient in split.held_out:
                held_out.append(_hold_out(source, scored, settings, device))
            else:
                kept = max(1, round(share * count))
                length = min(kept, _TRAINING_RUN)
                chosen = spread_runs(count, kept // length if share < 1 else count, length)
                training.append(_prepare(source, chosen, settings, device))
                trained.add(patient)
        except InputError as error:
            log.warning("Left out a series. %s", error)
    if not training:
        raise InputError(
            f"None of the series in {folder} that would train could be read. See the reasons above."
        )

    data = SiteData(training, len(trained), held_out)
    pairs = sum(not one.simulated for one in training)
    log.info(
        "Training patients: %d, with %d of their %d slices (real pairs: %d series; simulated at %.3g%% dose: %d). "
        "Held-out patients: %d.",
        *(len(trained), data.training_slices, available, pairs),
        *(100 * settings.dose_fraction, len(training) - pairs, len({one.patient for one in held_out})),
    )
    return data


def _prepare(
    source: Source,
    chosen: list[int],
    settings: DataSettings,
    device: torch.device,
    dtype: torch.dtype = torch.float16,
) -> TrainingSeries:
    normal = source.normal.volume([source.indices[index] for index in chosen])
    reference_hu = torch.from_numpy(normal.hu)
    if source.low is None:
        scanner, rng = scanner_of(source.normal, 0, device)
        noises_hu = missing_noise(reference_hu, normal.adjoins, scanner, settings.dose_fraction, rng)
        noise_hu, floor_hu = torch.stack([noise.cpu() for noise in noises_hu]), scanner.floor_hu
    else:
        low_hu = torch.from_numpy(source.low.volume([source.low_indices[index] for index in chosen]).hu)
        reference_hu = reference_hu.masked_fill(low_hu.isnan(), torch.nan)
        noise_hu, floor_hu = (low_hu - reference_hu).nan_to_num(0), floor_of(low_hu)
    limit_hu = torch.finfo(torch.float16).max
    reference_hu, noise_hu = (hu.clamp(-limit_hu, limit_hu).to(dtype) for hu in (reference_hu, noise_hu))
    dose_fraction = source.dose_fraction or settings.dose_fraction
    return TrainingSeries(reference_hu, noise_hu, normal.adjoins, dose_fraction, floor_hu, source.low is None)


def _hold_out(source: Source, scored: int, settings: DataSettings, device: torch.device) -> HeldOut:
    chosen = spread_runs(len(source.indices), scored, _SCORING_RUN)
    one = _prepare(source, chosen, settings, device, torch.float32)
    degraded_hu = with_noise(one.reference_hu, one.noise_hu, one.floor_hu).numpy()
    return HeldOut(
        source.normal.patient,
        source.low.protocol if source.low else source.normal.protocol.at_dose(settings.dose_fraction),
        Volume(degraded_hu, source.normal.spacing_mm, one.adjoins),
        one.reference_hu.numpy(),
        tuple(spread_runs(len(chosen), scored, 1)),
    )
