"""Simulating and scoring with scikit-image."""

import os
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydicom
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from skimage.transform import iradon, radon
from timing.sides.plain_pydicom import files, to_hu

from fedct.core.hounsfield import AIR_HU, WATER_PER_MM
from fedct.metrics.scores import DEFAULT_WINDOW_HU

_ANGLES = np.linspace(0, 180, 720, endpoint=False)
_PHOTONS, _ELECTRONIC_VARIANCE = 0.25 * 1.5e5, 10


def simulate(scan):
    """Every core takes a slice at once, because ours uses them all too."""
    paths = files(scan)[: os.cpu_count()]
    with ThreadPoolExecutor(len(paths)) as pool:
        return {"seconds": timeit.timeit(lambda: list(pool.map(_low_dose_hu, paths)), number=1) / len(paths)}


def evaluate(images, reference):
    for pair in zip(files(images), files(reference), strict=True):
        score(*(to_hu(pydicom.dcmread(path)).clip(*DEFAULT_WINDOW_HU) for path in pair))


def score(image_hu, reference_hu):
    range_hu = DEFAULT_WINDOW_HU[1] - DEFAULT_WINDOW_HU[0]
    peak_signal_noise_ratio(reference_hu, image_hu, data_range=range_hu)
    structural_similarity(reference_hu, image_hu, data_range=range_hu)


def _low_dose_hu(path):
    """The paper's noise model, on the projections of the whole image."""
    rng, dataset = np.random.default_rng(0), pydicom.dcmread(path)
    water_per_px = WATER_PER_MM * float(dataset.PixelSpacing[0])
    attenuation = water_per_px * (1 - to_hu(dataset) / AIR_HU).clip(0)
    # A scanner's field is the inscribed circle, which is also the faster way.
    radius_px = len(attenuation) // 2
    attenuation[np.hypot(*np.indices(attenuation.shape) - radius_px) > radius_px] = 0
    expected = _PHOTONS * np.exp(-radon(attenuation, _ANGLES))
    counts = rng.poisson(expected) + rng.normal(0, _ELECTRONIC_VARIANCE**0.5, expected.shape)
    sinogram = np.log(_PHOTONS / counts.clip(1)).astype(np.float32)
    return AIR_HU * (1 - iradon(sinogram, _ANGLES) / water_per_px)
