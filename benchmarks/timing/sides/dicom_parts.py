"""The parts of reading, writing and scoring that no command shows alone. Each gives its best time per slice."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
from timing.sides import plain_pydicom, plain_skimage

from fedct.core.hounsfield import AIR_HU
from fedct.dicom.read_series import find_series
from fedct.dicom.write_series import Derivation, write_derived
from fedct.metrics.scores import DEFAULT_WINDOW_HU, score_slice


def index(folder, plain):
    return _best_per_file(plain_pydicom.index if plain else find_series, folder)


def read(folder, plain):
    return _best_per_file(plain_pydicom.read if plain else _read, folder)


def write(folder):
    return _best_per_file(_write, folder)


def score(folder, plain):
    scorer, found = plain_skimage.score if plain else score_slice, find_series(folder).series
    slices_hu = [np.nan_to_num(one.read(0), nan=AIR_HU).clip(*DEFAULT_WINDOW_HU) for one in found]
    return _best(lambda: [scorer(hu, hu + 1) for hu in slices_hu], len(slices_hu))


def _best_per_file(job, folder):
    return _best(lambda: job(folder), len(plain_pydicom.files(folder)))


def _best(job, slices):
    return {"seconds": min(timeit.repeat(job, number=1, repeat=7)) / slices}


def _read(folder):
    for series in find_series(folder).series:
        for position in range(len(series)):
            series.read(position)


def _write(folder):
    for series in find_series(folder).series:
        with tempfile.TemporaryDirectory() as output:
            write_derived(series, map(series.read, range(len(series))), Path(output), Derivation("a", "b"))
