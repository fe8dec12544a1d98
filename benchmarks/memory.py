"""Time and peak memory of the commands, at the usual size and ten times it: python benchmarks/memory.py MODEL"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedct.core.physics.phantoms import generate_phantom
from fedct.core.protocol import Protocol
from fedct.dicom.write_series import write_new


def measure(*words):
    start_s = time.perf_counter()
    # A child's peak includes its parent's at the fork, so a small process stands between.
    script = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, capture_output=True); "
    )
    script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    peak_kb = subprocess.check_output(
        [sys.executable, "-c", script, sys.executable, "-m", "fedct", *map(str, words)]
    )
    return f"{words[0]} {time.perf_counter() - start_s:.2f} s, {int(peak_kb) / 1024:.0f} MB"


print(measure("--help"))
scan = generate_phantom(0, slices=1, size_px=512).scan
for slices in map(int, sys.argv[2:] or (300, 3000)):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDCT_HOME"], folder = scratch, Path(scratch)
        (folder / "ct").mkdir()
        slices_hu = np.broadcast_to(scan.hu, (slices, *scan.hu.shape[1:]))
        volume = replace(scan, hu=slices_hu, adjoins=(False, *[True] * (slices - 1)))
        write_new(volume, folder / "ct", patient_id="a", protocol=Protocol(thickness_mm=3), description="")
        (config := folder / "config.yaml").write_text("data: {memory_mb: 200}")
        training = ("--preset", "tiny", "--steps", 300, "--config", config)
        for words in (
            ("denoise", folder / "ct", "-o", folder / "out", "--model", sys.argv[1]),
            ("denoise", folder / "ct", "-o", folder / "out.nii", "--model", sys.argv[1]),
            ("evaluate", folder / "out", "--reference", folder / "ct"),
            ("simulate", folder / "ct", "-o", folder / "low", "--dose", 0.25),
            ("train", "--data", folder / "ct", "-o", folder / "first", *training),
            ("train", "--data", folder / "ct", "-o", folder / "cached", *training),
        ):
            print(
                f"{slices} slices, {words[4 if words[0] == 'train' else 3].name}: {measure(*words)}",
                flush=True,
            )
