"""What the cone-beam benchmarks share. Scores are inside the body and the field of view."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from fedct.core.hardware import choose_device
from fedct.core.inference import Blend, Restorer
from fedct.core.volume import spread_runs
from fedct.demo.sites import find_sites
from fedct.metrics.scores import score_slice
from fedct.progress import silent
from fedct.workflows.evaluate import in_body
from fedct.workflows.simulate import as_cone_beam

WINDOW_HU = (-1024, 3071)


@dataclass
class Scan:
    cbct_hu: np.ndarray
    ct_hu: np.ndarray
    pixel_mm: float

    def __getitem__(self, indices):
        return Scan(self.cbct_hu[indices], self.ct_hu[indices], self.pixel_mm)

    def scores(self, images_hu):
        """MAE in WINDOW_HU, and PSNR in [-1000, 1000]."""
        pairs = [
            (hu, in_body(ct, cbct)) for hu, ct, cbct in zip(images_hu, self.ct_hu, self.cbct_hu, strict=True)
        ]
        mae_hu = fmean(score_slice(*pair, WINDOW_HU).mae for pair in pairs)
        return np.array([mae_hu, fmean(score_slice(*pair).psnr for pair in pairs)])


def held_out_scans(sites, scanners, slices):
    """Each site's held-out patient on `scanners` simulated scanners. No two scans share one."""
    scans, device = [], choose_device()
    for site in find_sites(Path(sites), silent, "cone_beam"):
        series = site.held_out.normal
        indices = spread_runs(len(series), slices, 1)
        for _ in range(scanners):
            cbct_hu = np.stack(list(as_cone_beam(series, indices, 100 + len(scans), device)))
            scans.append(Scan(cbct_hu, series.volume(indices).hu, series.spacing_mm[0]))
    return scans


def restored(method, slices_hu, blend=None):
    restorer = Restorer(method, choose_device())
    return np.stack(list(restorer.restore(slices_hu.__getitem__, (False,) * len(slices_hu), blend)))


def aligned(method, scan, index):
    """The blend that `fedct calibrate` fits on one registered slice."""
    restorer, schedule = Restorer(method, choose_device()), method.schedule()

    def restore(hu, alignment):
        return restorer.candidates(hu[None, None], schedule, alignment)[0].cpu()

    pair = (torch.from_numpy(hu[index]) for hu in (scan.cbct_hu, scan.ct_hu))
    fit = method.align(*pair, True, scan.pixel_mm, restore)
    return Blend(schedule, alignment=fit.alignment)
