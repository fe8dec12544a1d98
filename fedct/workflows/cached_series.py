"""Prepared slices on disk: made once, read in parts, and made again if they go missing."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields

import numpy as np
import torch

from fedct.core.slices import TrainingSeries
from fedct.storage.cache import Cache

_PIXELS = ("reference_hu", "noise_hu")


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, int]
    dtype: str
    adjoins: tuple[bool, ...]
    facts: dict[str, float]  # the other fields of a TrainingSeries


class CachedSeries:
    def __init__(self, cache: Cache, name: str, prepare: Callable[[], Iterable[TrainingSeries]]) -> None:
        """`prepare` gives the series in consecutive parts, so that none has to fit into memory whole."""
        self._cache, self.name, self._prepare = cache, name, prepare
        self._path = cache.folder / f"{name}.pixels"
        stored = cache.read(f"{name}.layout")
        self._layout = _Layout(**json.loads(stored)) if stored else self._store()
        self._ensure()
        for path in (self._path, self._path.with_suffix(".layout")):
            path.touch()  # marks it as in use

    @property
    def slices(self) -> int:
        return len(self._layout.adjoins)

    @property
    def slice_bytes(self) -> int:
        return len(_PIXELS) * math.prod(self._layout.shape) * np.dtype(self._layout.dtype).itemsize

    @property
    def simulated(self) -> bool:
        return bool(self._layout.facts["simulated"])

    def load(self, start: int = 0, count: int | None = None) -> TrainingSeries:
        self._ensure()
        count = self.slices - start if count is None else count
        values = count * len(_PIXELS) * math.prod(self._layout.shape)
        pixels = np.fromfile(self._path, self._layout.dtype, values, offset=start * self.slice_bytes)
        return self._series(pixels, start, count)

    def mapped(self) -> TrainingSeries:
        self._ensure()
        return self._series(np.memmap(self._path, self._layout.dtype, "c"), 0, self.slices)

    def _series(self, pixels: np.ndarray, start: int, count: int) -> TrainingSeries:
        layout = self._layout
        reference_hu, noise_hu = torch.from_numpy(pixels).view(count, len(_PIXELS), *layout.shape).unbind(1)
        adjoins = (False, *layout.adjoins[start + 1 : start + count])
        return TrainingSeries(reference_hu, noise_hu, adjoins, **layout.facts)  # type: ignore[arg-type]

    def _ensure(self) -> None:
        if not self._path.is_file() or self._path.stat().st_size != self.slices * self.slice_bytes:
            self._layout = self._store()

    def _store(self) -> _Layout:
        layouts: list[_Layout] = []

        def parts() -> Iterator[bytes]:
            for part in self._prepare():
                pixels = torch.stack([part.reference_hu, part.noise_hu], 1).numpy()
                facts = {
                    f.name: getattr(part, f.name) for f in fields(part) if f.name not in (*_PIXELS, "adjoins")
                }
                layouts.append(_Layout(pixels.shape[2:], pixels.dtype.str, part.adjoins, facts))
                yield pixels.tobytes()

        self._cache.write_parts(self._path.name, parts())
        first = layouts[0]
        floor_hu = min(one.facts["floor_hu"] for one in layouts)
        adjoins = tuple(joined for one in layouts for joined in one.adjoins)
        layout = _Layout(first.shape, first.dtype, adjoins, first.facts | {"floor_hu": floor_hu})
        self._cache.write(f"{self.name}.layout", json.dumps(vars(layout)).encode())
        return layout
