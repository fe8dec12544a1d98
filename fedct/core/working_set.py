"""Trains on more slices than memory holds, by holding a changing part of them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from fedct.core.slices import Sampler, SlicePairs, TrainingSeries

_RUN = 16  # consecutive slices: long enough for neighbours, and for a disk to read quickly
_DRAWS_PER_SLICE = 8  # before a part is replaced, so that loading stays a small share of the time


class StoredSeries(Protocol):
    @property
    def slices(self) -> int: ...
    @property
    def slice_bytes(self) -> int: ...
    def load(self, start: int = 0, count: int | None = None) -> TrainingSeries: ...


class WorkingSet:
    """Every series is drawn equally often, as if all were in memory. If they fit, they are."""

    def __init__(
        self,
        series: Sequence[StoredSeries],
        memory_bytes: int,
        build: Callable[[list[TrainingSeries]], Sampler],
    ) -> None:
        self._series, self._memory_bytes, self._build = series, memory_bytes, build
        self._sampler: Sampler | None = None
        self._draws_left = 0.0
        if sum(one.slices * one.slice_bytes for one in series) <= memory_bytes:
            self._sampler, self._draws_left = build([one.load() for one in series]), float("inf")

    def draw(self, count: int, rng: torch.Generator) -> SlicePairs:
        if self._sampler is None or self._draws_left <= 0:
            self._sampler = None  # frees the old part first
            part = self._part(rng)
            self._sampler = self._build(part)
            self._draws_left = _DRAWS_PER_SLICE * sum(len(one.adjoins) for one in part)
        self._draws_left -= count
        return self._sampler.draw(count, rng)

    def _part(self, rng: torch.Generator) -> list[TrainingSeries]:
        """A run from each of as many series as fit, and longer runs if all of them do."""
        length = max(_RUN, self._memory_bytes // sum(one.slice_bytes for one in self._series))
        order, places = torch.rand(2, len(self._series), generator=rng, device=rng.device).cpu()
        part: list[TrainingSeries] = []
        free_bytes = self._memory_bytes
        for index in order.argsort().tolist():
            one = self._series[index]
            count = min(length, one.slices, max(1, self._memory_bytes // one.slice_bytes))
            if (free_bytes := free_bytes - count * one.slice_bytes) < 0 and part:
                break
            # A run that would overhang is moved inside, so that the ends of a series are not drawn rarely.
            start = int(places[index] * (one.slices + count)) - count
            part.append(one.load(min(max(start, 0), one.slices - count), count))
        return part
