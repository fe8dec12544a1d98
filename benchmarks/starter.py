"""A model on patients outside its training: python benchmarks/starter.py PAIRS [ROUTINE]... [--model MODEL]

The real pairs stand beside non-local means. Their normal doses, and each ROUTINE series, get simulated doses.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from real_data import load_pairs, psnr, restored_psnr
from scipy.optimize import minimize_scalar
from skimage.restoration import denoise_nl_means

from fedct.cli.output import table
from fedct.core.hardware import choose_device
from fedct.core.hounsfield import SOFT_TISSUE_HU
from fedct.core.inference import Restorer
from fedct.dicom.read_series import find_series
from fedct.storage.model_file import load_model
from fedct.workflows.simulate import simulate

DOSES = (0.05, 0.1, 0.25, 0.5, 0.75, 1)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pairs")
parser.add_argument("routine", nargs="*", type=Path)
parser.add_argument("--model", type=Path, default="starter")
parser.add_argument("--no-baseline", action="store_true")
arguments = parser.parse_args()
method, pairs = load_model(arguments.model).method, load_pairs(arguments.pairs)
restorer = Restorer(method, choose_device())


def slices_hu(series):
    return series.volume(range(len(series))).hu


def best_nl_means_psnr(low_hu, normal_hu):
    """Patch 5, distance 6, and the strength tuned on the answer."""

    def loss(log_h):
        return -psnr(
            (denoise_nl_means(np.nan_to_num(hu, nan=-1000), 5, 6, np.exp(log_h)) for hu in low_hu), normal_hu
        )

    return -minimize_scalar(loss, bounds=np.log([15, 120]), options={"xatol": 0.05}).fun


for name, (low, normal) in pairs.items():
    low_hu, normal_hu = slices_hu(low), slices_hu(normal)
    input_db = psnr(low_hu, normal_hu)
    line = f"{name}: input {input_db:.2f} dB, model {restored_psnr(method, low, normal) - input_db:+.2f}"
    if not arguments.no_baseline:
        line += f", non-local means {best_nl_means_psnr(low_hu, normal_hu) - input_db:+.2f}"
    print(line, flush=True)

routine = {name: normal for name, (_, normal) in pairs.items()}
routine |= {str(path): find_series(path).series[0] for path in arguments.routine}
rows = [["", *(f"{dose:.0%}" for dose in DOSES)]]
for name, normal in routine.items():
    normal_hu, cells = slices_hu(normal), []
    soft = (normal_hu > SOFT_TISSUE_HU[0]) & (normal_hu < SOFT_TISSUE_HU[1])
    for dose in DOSES:
        with tempfile.TemporaryDirectory() as folder:
            simulate(normal, folder, dose)
            low = find_series(Path(folder)).series[0]
            low_hu, restored_hu = slices_hu(low), np.stack(list(restorer.restore(low.read, low.adjoins)))
        gain = f"{psnr(restored_hu, normal_hu) - psnr(low_hu, normal_hu):+.2f} dB, " * (dose < 1)
        cells.append(f"{gain}{(restored_hu - low_hu)[soft].mean():+.2f} HU")
    rows.append([name, *cells])
print("Gain in PSNR in [-1000, 1000] HU, and the shift of soft tissue", table(rows), sep="\n")
