"""Denoising against the authors' way, and what 16 bits cost: python benchmarks/denoise_speed.py SERIES MODEL...

The authors' way is the same weights in float32, eager, one slice at a time. Both sides read the DICOM files.
"""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from fedct.core.hardware import choose_device, precision_name
from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.inference import Restorer
from fedct.core.methods.corediff.arithmetic import Plain
from fedct.core.volume import context_indices
from fedct.dicom.read_series import find_series
from fedct.storage.model_file import load_model

parser = argparse.ArgumentParser()
parser.add_argument("series", type=Path)
parser.add_argument("models", type=Path, nargs="+")
parser.add_argument("--slices", type=int, default=4)
arguments = parser.parse_args()
series, device = (
    find_series(arguments.series).series[0],
    torch.device("cuda" if torch.cuda.is_available() else "cpu"),
)
indices = range(min(arguments.slices, len(series)))


@torch.no_grad()
def authors_way(method):
    method.to(device)
    for index in indices:
        context = series.volume(context_indices(series.adjoins, index, method.context_slices))
        slices_hu = torch.from_numpy(context.hu).nan_to_num(AIR_HU).clamp(*method.hu_range)
        with patch.object(Plain, "start", lambda _, image: image):  # torch's default memory layout
            yield method.candidates(slices_hu[None].to(device), method.schedule())[0, -1].cpu().numpy()


def timed(slices_hu):
    start_s = time.perf_counter()
    return np.stack(list(slices_hu)), (time.perf_counter() - start_s) / len(indices)


# These go first, because choosing a device tunes the memory allocator for the rest of the process.
plain = [timed(authors_way(load_model(path).method)) for path in arguments.models]
for path, (plain_hu, plain_s) in zip(arguments.models, plain, strict=True):
    restorer = Restorer(load_model(path).method, choose_device())
    ours_hu, ours_s = timed(restorer.restore(series.read, series.adjoins, indices=indices))
    input_hu = series.volume(indices).hu
    body = (input_hu > BODY_HU) & (input_hu < restorer.method.hu_range[1])
    error_hu, change_hu = (ours_hu - plain_hu)[body], (plain_hu - input_hu)[body]
    print(
        f"{path.name}, {len(restorer.method.schedule())} steps, {precision_name(restorer.precision)}: "
        f"{ours_s:.2f} s per slice, the authors' way {plain_s:.2f} s, {plain_s / ours_s:.2f}x. In the body it "
        f"differs by {np.sqrt(np.mean(error_hu**2)):.2f} HU RMS and {error_hu.mean():+.2f} HU mean; "
        f"denoising changes {np.sqrt(np.mean(change_hu**2)):.1f} HU RMS."
    )
