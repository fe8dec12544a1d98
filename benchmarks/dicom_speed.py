"""Indexing, reading and scoring against the plain way: python benchmarks/dicom_speed.py FOLDER_OF_CT"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fedct.dicom.read_series import find_series
from fedct.dicom.write_series import Derivation, write_derived
from fedct.metrics.scores import score_slice

folder = Path(sys.argv[1])
found = find_series(folder).series
paths = [path for series in found for path in series.paths]
slices = [np.nan_to_num(series.read(0), nan=-1000).clip(-1000, 1000) for series in found]


def plain_index():
    for path in paths:
        dataset = pydicom.dcmread(path, stop_before_pixels=True)
        _ = dataset.SeriesInstanceUID, dataset.ImagePositionPatient


def plain_read():
    for path in paths:
        dataset = pydicom.dcmread(path)
        dataset.pixel_array.astype(np.float32) * float(dataset.RescaleSlope) + float(dataset.RescaleIntercept)


def plain_score():
    for hu in slices:
        peak_signal_noise_ratio(hu, hu + 1, data_range=2000)
        structural_similarity(hu, hu + 1, data_range=2000)


def read():
    for series in find_series(folder).series:
        for index in range(len(series)):
            series.read(index)


def write():
    for series in found:
        with tempfile.TemporaryDirectory() as output:
            write_derived(series, map(series.read, range(len(series))), Path(output), Derivation("a", "b"))


def best_ms(job, count):
    times_s = []
    for _ in range(7):
        start_s = time.perf_counter()
        job()
        times_s.append(time.perf_counter() - start_s)
    return 1e3 * min(times_s) / count


for name, job, plain, count in (
    ("index", lambda: find_series(folder), plain_index, len(paths)),
    ("index and read", read, plain_read, len(paths)),
    ("score", lambda: [score_slice(hu, hu + 1) for hu in slices], plain_score, len(slices)),
):
    ours_ms, plain_ms = best_ms(job, count), best_ms(plain, count)
    print(f"{name}: {ours_ms:.3f} ms per slice, plain {plain_ms:.3f} ms, {plain_ms / ours_ms:.1f}x")
print(f"read and write: {best_ms(write, len(paths)):.3f} ms per slice")
