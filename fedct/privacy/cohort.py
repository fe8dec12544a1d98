"""Draws slices patient by patient, straight from disk, so that memory does not grow with the cohort."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch

from fedct.core.cone_beam_slices import SliceSampler
from fedct.core.slices import PatchSampler, SlicePairs, TrainingSeries, patch_weights
from fedct.privacy.settings import PrivacySettings

_PIECE_SLICES = 9  # a slice and its furthest neighbours
_MARGIN_PX = 16  # around a patch, so that its noise can come from nearby
_CELL_PX = 16


class MappedSeries(Protocol):
    def mapped(self) -> TrainingSeries:
        """The whole series, of which only the parts that are used get read."""


class StoredCohort:
    """What it draws of one patient depends on no other."""

    def __init__(
        self,
        patients: Sequence[Sequence[MappedSeries]],
        settings: PrivacySettings,
        build: Callable[[list[TrainingSeries]], PatchSampler | SliceSampler],
        patch_px: int | None,
    ) -> None:
        """Without `patch_px` it draws whole slices, whose sizes differ, so each patient is a batch."""
        self._patients, self._build, self._patch_px = patients, build, patch_px
        self._slices = settings.patient_slices
        self._batch_patients = settings.physical_batch // self._slices if patch_px else 1

    def __len__(self) -> int:
        return len(self._patients)

    def batches(
        self, patients: Sequence[int], rng: torch.Generator
    ) -> Iterator[tuple[SlicePairs, list[int]]]:
        host = torch.Generator().manual_seed(int(torch.randint(2**62, (), generator=rng, device=rng.device)))
        for start in range(0, len(patients), self._batch_patients):
            some = [self._patients[index] for index in patients[start : start + self._batch_patients]]
            pieces = [self._piece(own, host) for own in some for _ in range(self._slices)]
            sampler = self._build(pieces)
            batch = (
                sampler.draw_each(rng)
                if isinstance(sampler, PatchSampler)
                else sampler.draw(len(pieces), rng)
            )
            yield batch, [self._slices] * len(some)

    def _piece(self, series: Sequence[MappedSeries], rng: torch.Generator) -> TrainingSeries:
        """A few slices of one of a patient's series, around one place."""
        which, where = torch.rand(2, generator=rng).tolist()
        one = series[int(which * len(series))].mapped()
        count, rows, columns = one.reference_hu.shape
        index = int(where * count)
        window = [slice(index, index + 1)]
        if self._patch_px:
            weights = patch_weights(one.reference_hu[index, ::_CELL_PX, ::_CELL_PX])
            cell = divmod(int(torch.multinomial(weights.flatten(), 1, generator=rng)), weights.shape[1])
            side = self._patch_px + 2 * _MARGIN_PX
            window = [_around(index, _PIECE_SLICES, count)]
            window += [
                _around(_CELL_PX * n, side, size) for n, size in zip(cell, (rows, columns), strict=True)
            ]
        return replace(
            one,
            reference_hu=one.reference_hu[tuple(window)].clone(),
            noise_hu=one.noise_hu[tuple(window)].clone(),
            adjoins=(False, *one.adjoins[window[0]][1:]),
        )


def _around(centre: int, length: int, size: int) -> slice:
    first = max(0, min(centre - length // 2, size - length))
    return slice(first, first + length)
