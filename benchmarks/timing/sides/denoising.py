"""The authors' way of denoising, and what ours costs in quality."""

import time
from pathlib import Path

import numpy as np
import torch
from real_data import load_pairs, psnr
from timing.sides.plain_torch import plain_torch

from fedct.core.hardware import choose_device
from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.inference import Blend, Restorer
from fedct.dicom.read_series import find_series
from fedct.storage.model_file import load_model
from fedct.workflows.qa import qa


@torch.no_grad()
def plain(model, scan, steps, allocator):
    """One lone slice, after a warm-up on a corner of it. Reading and writing are not counted."""
    method = load_model(model).method.eval()
    slice_hu = torch.from_numpy(_first_hu(scan)).nan_to_num(AIR_HU).clamp(*method.hu_range)
    slices_hu = slice_hu.repeat(1, 2 * method.context_slices + 1, 1, 1)
    with plain_torch(allocator):
        method.candidates(slices_hu[..., :64, :64], method.schedule(1))
        began_s = time.perf_counter()
        result_hu = method.candidates(slices_hu, method.schedule(steps))[0, -1]
        seconds = time.perf_counter() - began_s
    np.save("out.npy", torch.where(slice_hu < method.hu_range[1], result_hu, torch.nan))
    return {"seconds": seconds}


def difference_hu(scan, ours, theirs):
    """The RMS over the body of the first slice. Ours has been through a DICOM file, rounding included."""
    errors_hu = (_first_hu(ours) - np.load(theirs))[_first_hu(scan) > BODY_HU]
    return float(np.sqrt(np.nanmean(errors_hu**2)))


def quality(model, pairs, repeats, steps):
    method = load_model(model).method
    restorer, blend = Restorer(method, choose_device()), Blend(method.schedule(steps))
    scores_db = {
        patient: psnr(restorer.restore(low.read, low.adjoins, blend), full.volume().hu)
        for patient, (low, full) in load_pairs(pairs).items()
    }
    checks = qa("report", model=model, steps=steps, repeats=repeats).result.checks
    verdicts = {key: check.verdict for key, check in checks.items()}
    return {"steps": len(blend.schedule), "psnr": scores_db, "qa": verdicts}


def _first_hu(folder):
    return find_series(Path(folder)).series[0].read(0)
