"""A site's folder of scans, made ready for training and for scoring."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from fedct.core.cone_beam_slices import SliceSampler
from fedct.core.hardware import CPU
from fedct.core.limits import require_within
from fedct.core.protocol import LOWEST_DOSE, Degradation
from fedct.core.slices import Augmentation, PatchSampler, Sampler, TrainingSeries
from fedct.core.training import TrainingSettings
from fedct.core.volume import spread_runs
from fedct.core.working_set import WorkingSet
from fedct.dicom.masks import Mask
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import find_series, summary
from fedct.dicom.series import UnusableImage
from fedct.errors import InputError
from fedct.privacy.cohort import StoredCohort
from fedct.privacy.settings import PrivacySettings
from fedct.progress import Progress, silent, tracked
from fedct.storage.cache import Cache, key_of
from fedct.workflows.cached_series import CachedSeries
from fedct.workflows.find_pairs import Source
from fedct.workflows.prepare_series import ConeBeamSeries, HeldOut, LowDoseSeries, Parts, scoring_slices
from fedct.workflows.site_index import SiteIndex, indexed, sort_series
from fedct.workflows.split import HELD_OUT_SHARE

log = logging.getLogger(__name__)

_TRAINING_RUN = 8  # slices
_MOST_SCORED_PER_SERIES = 6
_PRIVATE_SLICES = 24  # of each series: more than a private training draws of most


@dataclass(frozen=True)
class DataSettings:
    dose_fraction: float = 0.25  # simulated for series that have no low-dose twin
    cbct_seed: int = 0  # picks the simulated cone-beam scanner on which held-out patients are scored
    held_out_share: float = HELD_OUT_SHARE  # of the patients
    max_slices: int = 5000  # prepared for training: 1 MB of disk each at 512 x 512
    memory_mb: int = 1000  # of those, held in memory at a time
    scored_slices: int = 48  # in all, but at least one and at most six for each held-out series

    def __post_init__(self) -> None:
        require_within(LOWEST_DOSE, 0.95, dose_fraction=self.dose_fraction)
        require_within(0, 0.9, held_out_share=self.held_out_share)
        require_within(
            1, 1e7, max_slices=self.max_slices, memory_mb=self.memory_mb, scored_slices=self.scored_slices
        )


@dataclass(frozen=True)
class SiteData:
    training: dict[str, list[CachedSeries]]  # by patient
    held_out: list[HeldOut]
    degradation: Degradation
    memory_mb: int
    for_scoring: Callable[[str], list[HeldOut]] = lambda _: []  # prepares any patient as a held-out one

    def holding_out(self, patients: Collection[str]) -> SiteData:
        """Those who train, with these of them held out in place of the usual ones."""
        training = {patient: own for patient, own in self.training.items() if patient not in patients}
        return replace(
            self, training=training, held_out=[one for p in patients for one in self.for_scoring(p)]
        )

    @property
    def training_patients(self) -> int:
        return len(self.training)

    @property
    def held_out_patients(self) -> int:
        return len({one.patient for one in self.held_out})

    @property
    def training_series(self) -> list[CachedSeries]:
        return [one for own in self.training.values() for one in own]

    @property
    def training_slices(self) -> int:
        return sum(one.slices for one in self.training_series)

    def sampler(self, training: TrainingSettings, context_slices: int, device: torch.device) -> Sampler:
        build = partial(self.build, training, context_slices, device)
        return WorkingSet(self.training_series, self.memory_mb * 10**6, build)

    def cohort(
        self, training: TrainingSettings, context_slices: int, device: torch.device, privacy: PrivacySettings
    ) -> StoredCohort:
        build = partial(self.build, training, context_slices, device)
        patch_px = None if self.degradation == "cone_beam" else training.patch_px
        return StoredCohort(list(self.training.values()), privacy, build, patch_px)

    def build(
        self,
        training: TrainingSettings,
        context_slices: int,
        device: torch.device,
        series: list[TrainingSeries],
    ) -> PatchSampler | SliceSampler:
        if self.degradation == "cone_beam":
            return SliceSampler(series, training.patch_px, device)
        augmentation = Augmentation(
            training.other_dose_share,
            training.other_kernel_share,
            training.own_noise_weight,
            training.reference_noise_hu,
        )
        return PatchSampler(series, training.patch_px, context_slices, augmentation, device)


def index_site(
    folder: Path, progress: Progress = silent, degradation: Degradation = "low_dose", home: Path | None = None
) -> dict[str, list[Source]]:
    """Each patient's usable series, paired where they can be."""
    return read_site(folder, degradation, Cache(folder, home), progress).sources


def load_site_data(
    folder: Path,
    settings: DataSettings,
    degradation: Degradation = "low_dose",
    *,
    split_file: Path | None = None,
    scoring_only: bool = False,
    evaluate_only: bool = False,
    private: bool = False,
    device: torch.device = CPU,
    progress: Progress = silent,
) -> SiteData:
    """Read, pair and split a site's scans, and simulate the degradation of those that have no twin.

    If `private`, whether a patient trains, and on which slices, depends on no other patient.
    With `scoring_only`, those who train are not prepared. With `evaluate_only` there are none.
    """
    prepare: ConeBeamSeries | LowDoseSeries = LowDoseSeries(settings.dose_fraction, device)
    if degradation == "cone_beam":
        prepare = ConeBeamSeries(settings.cbct_seed, device)
    cache = Cache(folder)
    index = read_site(folder, degradation, cache, progress)
    split = index.split(settings.held_out_share, split_file, each_alone=private, everyone=evaluate_only)
    to_train, to_score = (
        [one for patient in side for one in index.sources[patient]]
        for side in (split.training, split.held_out)
    )
    to_train = [] if scoring_only else to_train
    available = sum(len(one.indices) for one in to_train)
    # In coarse steps, so that one more patient does not change what is cached of all the others.
    share = min(1.0, 2 ** (math.floor(4 * math.log2(settings.max_slices / max(1, available))) / 4))
    scored = min(_MOST_SCORED_PER_SERIES, max(1, settings.scored_slices // max(1, len(to_score))))

    def cached(source: Source, chosen: list[int], make: Callable[[Source, list[int]], Parts]) -> CachedSeries:
        facts = (
            make.__name__,
            prepare,
            source.dose_fraction,
            source.indices,
            chosen,
            Mask(source.normal).fingerprint,
        )
        name = f"{'-'.join(one.fingerprint for one in source.series)}.{key_of(*facts)}"
        return CachedSeries(cache, name, partial(make, source, chosen))

    def for_training(source: Source) -> CachedSeries:
        count = len(source.indices)
        kept = min(count, _PRIVATE_SLICES) if private else max(1, round(share * count))
        length = min(kept, _TRAINING_RUN)
        return cached(
            source,
            spread_runs(count, kept // length if kept < count else count, length),
            prepare.for_training,
        )

    def for_scoring(source: Source) -> HeldOut:
        normal, (chosen, places) = (
            source.normal,
            scoring_slices(len(source.indices), scored, prepare.scoring_run),
        )
        protocol = source.low.protocol if source.low else prepare.simulated_protocol(normal.protocol)
        stored = cached(source, chosen, prepare.for_scoring)
        return HeldOut(normal.patient, protocol, normal.spacing_mm, places, stored)

    def patient_for_scoring(patient: str) -> list[HeldOut]:
        return [one for source in index.sources[patient] for one in _without_damage(source, for_scoring)]

    data = SiteData({}, [], degradation, settings.memory_mb, patient_for_scoring)
    for source in tracked(to_train + to_score, "Preparing series", len(to_train + to_score), progress):
        if source.normal.patient in split.held_out:
            data.held_out.extend(_without_damage(source, for_scoring))
        elif prepared := _without_damage(source, for_training):
            data.training.setdefault(source.normal.patient, []).extend(prepared)
    if scoring_only or evaluate_only:
        return data
    if not data.training:
        raise InputError(
            f"None of the series in {folder} that would train could be read. See the reasons above."
        )

    pairs = sum(not one.simulated for one in data.training_series)
    log.info(
        "%s. Training patients: %d, with %d of their %d slices (real pairs: %d series; simulated %s: %d). "
        "Held-out patients: %d.",
        *(folder, data.training_patients, data.training_slices, available, pairs),
        *(prepare, len(data.training_series) - pairs, data.held_out_patients),
    )
    return data


def read_site(folder: Path, degradation: Degradation, cache: Cache, progress: Progress) -> SiteIndex:
    found = indexed(folder, cache, lambda index: find_series(folder, progress, index=index, decode="volumes"))
    index = sort_series(found, degradation, cache, progress)
    for line in summary([(series.place, reason) for series, reason in index.set_aside.items()]):
        log.warning("Left out %s", line)
    if not index.sources:
        raise InputError(
            f"{folder} holds only cone-beam scans, or series that fedct has denoised. "
            "Training needs original CT scans, as the reference."
        )
    return index


def _without_damage[T](source: Source, prepare: Callable[[Source], T]) -> list[T]:
    """Damage inside compressed pixels shows only now. It costs its own slice, or at worst its series."""
    try:
        try:
            return [prepare(source)]
        except UnusableImage:
            readable = _readable(source)
            if readable is None:
                return []
            return [prepare(readable)]
    except UnusableImage as error:
        log.warning("Left out %s. %s", source.normal.place, error)
        return []


def _readable(source: Source) -> Source | None:
    damaged: dict[Path, str] = {}
    for series in source.series:
        for index, path in enumerate(series.paths):
            try:
                if path not in damaged:
                    series.read(index)
            except UnusableImage as error:
                damaged[path] = error.reason
    for line in summary(list(damaged.items())):
        log.warning("Left out %s", line)
    normal, *low = (
        replace(one, headers=tuple(header for header in one.headers if header.path not in damaged))
        for one in source.series
    )
    if not len(normal):
        return None
    if low and len(low[0]) and matching_slices(low[0], normal):
        return Source.paired(low[0], normal, source.dose_fraction)
    return Source.alone(normal)
