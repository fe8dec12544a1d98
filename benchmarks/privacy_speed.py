"""A private step beside plain Opacus, and its memory: python benchmarks/privacy_speed.py [PRESET]"""

import logging
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from fedct.config import build_method, load_recipe
from fedct.core.hardware import choose_device
from fedct.privacy.settings import PrivacySettings
from fedct.privacy.trainer import PrivateTrainer
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.site_data import DataSettings, load_site_data

PATIENTS = 16  # in the timed step, with two patches each

logging.disable(), warnings.simplefilter("ignore")
recipe, device = load_recipe("corediff", (sys.argv[1:] or ["compact"])[0]), choose_device()
settings, rng = PrivacySettings(8), torch.Generator(device)


def private_trainer(folder):
    data, method = (
        load_site_data(folder, DataSettings(held_out_share=0), private=True),
        build_method("corediff", recipe.model),
    )
    trainer = PrivateTrainer(method, method.stages()[0], settings, device)
    trainer.directions = 1e-3 * torch.randn(settings.directions, trainer.adapter.size, device=device)
    return trainer, data.cohort(recipe.training, 1, device, replace(settings, physical_batch=2 * PATIENTS))


def best_s(step):
    times_s = []
    for _ in range(6):
        start_s = time.perf_counter()
        step()
        times_s.append(time.perf_counter() - start_s)
    return min(times_s)


def plain_opacus(batch):
    """Opacus has no unit but the slice, so its gradients are summed by patient before its optimiser clips them."""
    method = build_method("corediff", recipe.model).to(device)
    GradSampleModule(method, loss_reduction="sum")
    adam = torch.optim.Adam(method.parameters())
    optimiser = DPOptimizer(adam, noise_multiplier=1, max_grad_norm=1, expected_batch_size=PATIENTS)

    def step():
        optimiser.zero_grad()
        method.loss(batch, rng).sum().backward()
        for value in method.parameters():
            value.grad_sample = value.grad_sample.unflatten(0, (PATIENTS, 2)).mean(1)
        optimiser.step()

    return step


if sys.argv[2:]:  # the child that is measured for memory: every patient is in every step
    trainer, cohort = private_trainer(Path(sys.argv[2]))
    for _ in range(2):
        trainer.accumulate(cohort.batches(range(len(cohort)), rng), rng), trainer.step(1, 1e-3)
    peak_kb = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]  # without the parent's
    print(f"{len(cohort)} patients: {int(peak_kb) / 1024:.0f} MB")
    sys.exit()

with tempfile.TemporaryDirectory() as scratch:
    os.environ["FEDCT_HOME"], folder = scratch, Path(scratch)
    for patients in (32, 320):
        write_phantom_site(folder / str(patients), patients, 3, 128)
        load_site_data(folder / str(patients), DataSettings(held_out_share=0), private=True)
        subprocess.run([sys.executable, __file__, recipe.preset, folder / str(patients)], check=True)
    trainer, cohort = private_trainer(folder / "32")
    ((batch, counts),) = cohort.batches(range(PATIENTS), rng)
    plain_s = best_s(plain_opacus(batch))
    print(f"Opacus's hooks on all weights, float32: {plain_s:.3f} s")
    for label, precision, batches in (
        (
            "with drawing its patches from disk",
            trainer._precision,
            lambda: cohort.batches(range(PATIENTS), rng),
        ),
        ("on the same batch", trainer._precision, lambda: [(batch, counts)]),
        ("on the same batch, float32", torch.float32, lambda: [(batch, counts)]),
    ):
        trainer._precision = precision
        seconds = best_s(lambda batches=batches: (trainer.accumulate(batches(), rng), trainer.step(1, 1e-3)))
        print(f"fedct, {label}: {seconds:.3f} s, {plain_s / seconds:.1f}x")
