"""What the quality benchmarks share: the demo's sites, real pairs that never train, and calibrating."""

from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from fedct.core.calibration import fit_blend
from fedct.core.inference import Restorer
from fedct.demo.sites import find_sites
from fedct.dicom.read_series import find_series
from fedct.metrics.scores import score_slice
from fedct.progress import silent
from fedct.workflows.fit_slice import candidates_of
from fedct.workflows.site_data import DataSettings, load_site_data


def load_sites(folder, **settings):
    """Each site's data, at the dose and with the split that `fedct demo --data` gives it."""
    return {
        site.name: load_site_data(site.data, DataSettings(site.dose_fraction, **settings))
        for site in find_sites(Path(folder), silent)
    }


def load_pairs(folder):
    """For each FOLDER/PATIENT with `quarter` and `full` in it, those two series."""
    return {
        patient.name: [find_series(patient / dose).series[0] for dose in ("quarter", "full")]
        for patient in sorted(Path(folder).iterdir())
        if patient.is_dir()
    }


def fitted_blend(restorer, data, objective, shift=0):
    """On the middle scored slice of a patient who trained, against the reference `shift` slices on."""
    one = data.for_scoring(min(data.training))[0]
    (low, reference_hu), index = one.load(), one.scored[len(one.scored) // 2]
    schedule = restorer.method.schedule()
    candidates_hu = candidates_of(restorer, schedule, low.hu.__getitem__, low.adjoins, index)
    return fit_blend(candidates_hu, torch.from_numpy(reference_hu[index + shift]), schedule, objective).blend


def psnr(images_hu, references_hu):
    return fmean(score_slice(*pair).psnr for pair in zip(images_hu, references_hu, strict=True))


def restored_psnr(method, low, normal):
    return psnr(Restorer(method).restore(low.read, low.adjoins), map(normal.read, range(len(normal))))


def best_blur_psnr(images_hu, references_hu):
    """The blur's width is tuned on the answer, and padding does not bleed into it."""

    def blurred(hu, sigma_px):
        known = ~np.isnan(hu)
        weight = gaussian_filter(known.astype(np.float32), sigma_px)
        return gaussian_filter(np.nan_to_num(hu), sigma_px) / np.where(known, weight, np.nan)

    sigmas_px = np.arange(0.3, 2, 0.05)
    return max(psnr((blurred(hu, sigma) for hu in images_hu), references_hu) for sigma in sigmas_px)
