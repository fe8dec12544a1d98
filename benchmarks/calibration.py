"""Calibrate a model that saw 5% dose alone on one slice at 50%: python benchmarks/calibration.py [OBJECTIVE]...

Generated patients of 512 x 512. Those who train, the two who calibrate and the three who are scored all differ.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch

from fedct.core.pairing import slice_noise_hu
from fedct.dicom.read_series import find_series
from fedct.workflows.denoise import denoise
from fedct.workflows.evaluate import evaluate
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.simulate import simulate
from fedct.workflows.train import train

ONE_DOSE = Path(__file__).parents[1] / "configs" / "one-dose.yaml"


def slices_hu(folder):
    series = sorted(find_series(folder).series, key=lambda one: one.patient)
    return [torch.from_numpy(one.read(index)) for one in series for index in range(len(one))]


def describe(images, normal):
    noise_hu = fmean(map(slice_noise_hu, slices_hu(images), slices_hu(normal), strict=True))
    return f"{evaluate(images, normal).scores.psnr:.2f} dB, noise {noise_hu:.1f} HU"


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    os.environ["FEDCT_HOME"] = scratch
    for seed, (name, patients) in enumerate({"training": 5, "calibrating": 2, "scored": 3}.items()):
        write_phantom_site(Path(name), patients, slices=5, size_px=512, seed=seed)
    train("training", "model", steps=1000, config=ONE_DOSE)
    first, second = find_series(Path("calibrating")).series
    simulate(first, "half", 0.5)
    simulate("scored", "input", 0.5)
    denoise("input", "uncalibrated", model="model")
    for name in ("scored", "input", "uncalibrated"):
        print(f"{'normal dose' if name == 'scored' else name}: {describe(Path(name), Path('scored'))}")

    low = find_series(Path("half")).series[0].paths[2]
    for objective in sys.argv[1:] or ("fidelity", "texture"):
        normal = (second if objective == "texture" else first).paths[2]
        words = ["--ldct", low, "--ndct", normal, "--objective", objective, "-o", f"{objective}.json"]
        start_s = time.perf_counter()
        command = [sys.executable, "-m", "fedct", "calibrate", "--model", "model", *words]
        subprocess.run(command, check=True, capture_output=True)
        took_s = time.perf_counter() - start_s
        denoise("input", objective, model="model", calibration=f"{objective}.json")
        print(f"{objective}: {describe(Path(objective), Path('scored'))}; the command took {took_s:.1f} s")
