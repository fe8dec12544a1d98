"""Indexing and reading with pydicom alone."""

import numpy as np
import pydicom


def index(folder):
    for path in (paths := files(folder)):
        dataset = pydicom.dcmread(path, stop_before_pixels=True)
        _ = dataset.SeriesInstanceUID, dataset.ImagePositionPatient
    return len(paths)


def read(folder):
    for path in files(folder):
        to_hu(pydicom.dcmread(path))


def to_hu(dataset):
    slope, intercept = float(dataset.RescaleSlope), float(dataset.RescaleIntercept)
    return dataset.pixel_array.astype(np.float32) * slope + intercept


def files(folder):
    return sorted(folder.rglob("*.dcm"))
