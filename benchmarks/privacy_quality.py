"""What private adaptation gains over its base: python benchmarks/privacy_quality.py [--preset compact] [--repeats 3]"""

import argparse
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np

from fedct.config import load_recipe
from fedct.core.hardware import choose_device
from fedct.core.hounsfield import SOFT_TISSUE_HU
from fedct.core.inference import Restorer
from fedct.federation.roster import invite_site
from fedct.federation.server_status import server_status
from fedct.storage.home import home_folder
from fedct.storage.model_file import load_model
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.public_base import public_base
from fedct.workflows.score_site import score_model
from fedct.workflows.site_data import DataSettings, load_site_data
from fedct.workflows.train import train

# The base has seen 12.5% of the dose or more, and kernels that fall off from 0.3 to 0.55 cycles a pixel.
DOSE, KERNEL_CUTOFF = 0.05, 0.8

parser = argparse.ArgumentParser()
parser.add_argument("--preset", default="compact")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--work", type=Path, help="Keeps the patients and the base for another run.")
arguments = parser.parse_args()
work = arguments.work or Path(tempfile.mkdtemp())
os.environ["FEDCT_HOME"], device = str(work / "home"), choose_device()
logging.disable()


def site(name, patients, seed):
    if not (work / name).exists():
        write_phantom_site(work / name, patients, 3, 128, seed, KERNEL_CUTOFF)
    return work / name


def offset_hu(method):
    """Of soft tissue, in the mean."""
    restorer, errors_hu = Restorer(method, device), []
    for low, reference_hu in (one.load() for one in held_out):
        restored_hu = np.stack(list(restorer.restore(low.hu.__getitem__, low.adjoins)))
        errors_hu.append(
            (restored_hu - reference_hu)[
                (reference_hu > SOFT_TISSUE_HU[0]) & (reference_hu < SOFT_TISSUE_HU[1])
            ]
        )
    return np.concatenate(errors_hu).mean()


def show(label, methods):
    gains_db = [
        score_model(method, held_out, device).restored.psnr - before.restored.psnr for method in methods
    ]
    worst_hu = max((offset_hu(method) for method in methods), key=abs)
    print(
        f"{label}: {fmean(gains_db):+.2f} dB ({min(gains_db):+.2f} to {max(gains_db):+.2f}), {worst_hu:+.1f} HU",
        flush=True,
    )


def adapted(folder, privacy):
    shutil.rmtree(home_folder() / "local", ignore_errors=True)  # each run has a ledger of its own
    (path := work / "adapted.safetensors").unlink(missing_ok=True)
    config = {"data": {"dose_fraction": DOSE, "held_out_share": 0}} | (
        {"privacy": privacy} if privacy else {}
    )
    train(folder, path, init=base_path, steps=None if privacy else 1000, config=config)
    return load_model(path).method


def federated(folders, epsilon):
    """A real study of ten rounds from the base, with a process for each site."""
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as probe:
        address, home = f"127.0.0.1:{probe.getsockname()[1]}", Path(scratch)
        probe.close()
        shutil.copytree(home_folder() / "bases", home / "bases")
        (config := home / "site.yaml").write_text(
            f"{{dose_fraction: {DOSE}, held_out_share: 0, epsilon: {epsilon}}}"
        )
        commands = [("server", "start", "--init", base_path, "--rounds", 10, "--min-sites", len(folders))]
        commands[0] += ("--strategy", "fedavg", "--address", address, "--exit-when-done")
        for number, folder in enumerate(folders):
            invite_site(name := f"site-{number}", home / name, address=address, home=home)
            commands.append(
                (
                    "client",
                    "join",
                    "--site",
                    name,
                    "--invite",
                    home / name,
                    "--data",
                    folder,
                    "--config",
                    config,
                )
            )
        environment = os.environ | {"FEDCT_HOME": scratch, "OMP_NUM_THREADS": "1"}
        quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes = [
            subprocess.Popen([sys.executable, "-m", "fedct", *map(str, words)], **quiet) for words in commands
        ]
        assert [process.wait() for process in processes] == [0] * len(processes)
        return load_model(Path(server_status(home=home)["model"])).method


base = public_base(load_recipe("corediff", arguments.preset), device)
base_path = next(path for path in home_folder().glob("bases/*.safetensors") if load_model(path).id == base.id)
settings = DataSettings(DOSE, held_out_share=0.9, scored_slices=90)
held_out = load_site_data(site("others", 33, 3), settings, scoring_only=True).held_out
before = score_model(base.method, held_out, device)
print(f"{len(held_out)} other patients: input {before.input.psnr:.2f} dB, base {before.restored.psnr:.2f} dB")
show("the base", [base.method])
for patients, seed in ((300, 2), (30, 1)):
    folder = site(f"site-{patients}", patients, seed)
    show(f"{patients} patients, no privacy, all weights", [adapted(folder, None)])
    # The same steps, with noise too faint to matter.
    show(
        f"{patients} patients, no privacy, adapter",
        [adapted(folder, {"epsilon": 1e4, "noise_multiplier": 0.1})],
    )
    for epsilon in (8, 1):
        runs = [adapted(folder, {"epsilon": epsilon}) for _ in range(arguments.repeats)]
        show(f"{patients} patients, epsilon {epsilon}", runs)
    folders = [folder, *(site(f"site-{patients}-{n}", patients, 10 * seed + n) for n in (1, 2))]
    show(f"{patients} patients at each of three sites, epsilon 8", [federated(folders, 8)])
