"""The CoreDiff paper's experiments on a small scale: python benchmarks/paper.py SITES PAIRS WORK

The sites' patients are pooled, and a fifth are held out: of nine, seven train and two are scored, on four slices
each. WORK keeps the models between runs, so other --steps need another.
"""

import argparse
from dataclasses import astuple
from functools import cache
from pathlib import Path

import numpy as np
import torch
from kept_models import kept
from real_data import fitted_blend, load_pairs

from fedct.cli.output import table
from fedct.config import build_method, load_recipe
from fedct.core.calibration import fidelity, texture
from fedct.core.hardware import choose_device
from fedct.core.inference import Restorer
from fedct.core.methods.corediff.arithmetic import Plain
from fedct.core.methods.corediff.method import CoreDiff
from fedct.core.methods.corediff.network import ClearNet
from fedct.core.perceptual import Perceptual
from fedct.metrics.fsim import fsim
from fedct.metrics.grey import GreyPair
from fedct.metrics.intervals import estimate
from fedct.metrics.nqm import nqm
from fedct.metrics.scores import DEFAULT_WINDOW_HU, score_slice
from fedct.metrics.vif import vif
from fedct.storage.vgg_weights import DEFAULT_VGG, load_vgg
from fedct.workflows.site_data import DataSettings, load_site_data
from fedct.workflows.stages import train_stages

parser = argparse.ArgumentParser(description=__doc__)
for argument in ("sites", "pairs", "work"):
    parser.add_argument(argument, type=Path)
parser.add_argument("--preset", default="compact")
parser.add_argument("--steps", type=int, help="of training, in place of the preset's")
arguments, device = parser.parse_args(), choose_device()
pairs = load_pairs(arguments.pairs)


class ColdStart(CoreDiff):
    """Without the warm start: from Gaussian noise, with the low-dose slice as a second input channel."""

    def __init__(self, settings):
        super().__init__(settings)
        self.network = ClearNet(2, settings.width, settings.depths, 0)

    def _mixed(self, clean, noise, t):
        share = self._noise_share(t)[:, None, None, None]
        return (1 - share).sqrt() * clean + share.sqrt() * noise

    def _clean(self, low_hu, image_hu, t):
        unit_hu = self.settings.input_unit_hu
        return image_hu + unit_hu * self.network(torch.cat([low_hu, image_hu], 1) / unit_hu, t, None, Plain())

    def _noise(self, like, rng):
        return self.settings.input_unit_hu * torch.randn(like.shape, generator=rng, device=rng.device)

    def loss(self, batch, rng):
        low_hu, settings = batch.degraded_hu, self.settings
        t = torch.randint(settings.time_steps, (len(low_hu),), generator=rng, device=rng.device)
        noise, before = self._noise(low_hu, rng), (t - 1).clamp(min=0)
        first = self._clean(low_hu, self._mixed(batch.reference_hu, noise, t), t)
        second = self._clean(low_hu, self._mixed(first, noise, before), before)
        error = (batch.mean_square_error(first) + batch.mean_square_error(second)) / 2
        return error / batch.error_unit(settings.relative_loss_floor_hu, settings.output_unit_hu)

    def sample(self, slices_hu, schedule):
        image_hu = noise = self._noise(slices_hu, torch.Generator(slices_hu.device).manual_seed(0))
        for step in schedule:
            t = torch.full((len(slices_hu),), step, device=slices_hu.device)
            clean = self._clean(slices_hu, image_hu, t)
            image_hu = (
                image_hu - self._mixed(clean, noise, t) + self._mixed(clean, noise, t - 1) if step else clean
            )
            yield clean, image_hu


def as_published(steps=10, **changes):
    """The paper's sampling and its two training stages, on the preset's network, scaling and optimiser."""
    return {"time_steps": steps, "sampling_steps": steps, "rollout_share": 0} | changes


DIGITS = {"PSNR": 2, "SSIM": 4, "RMSE": 1, "FSIM": 4, "VIF": 3, "NQM": 2}
MODELS = {
    "RED-CNN": None,
    "CoreDiff": as_published(),
    "fedct's preset": {},
    "T = 1": as_published(1),
    "T = 50": as_published(50),
    "T = 250": as_published(250),
    "cold start": as_published(context_slices=0, modulation_width=0),
    "warm start": as_published(context_slices=0, modulation_width=0),
    "warm start, context": as_published(modulation_width=0),
}


@cache
def data_at(dose):
    return load_site_data(arguments.sites, DataSettings(dose, held_out_share=0.2, scored_slices=9))


@cache
def model(name, dose):
    """Trained at one dose, as in the paper."""
    one_dose = {"other_dose_share": 0, "other_kernel_share": 0}
    length = {"steps": arguments.steps} if arguments.steps else {}
    kind = "redcnn" if MODELS[name] is None else "corediff"
    recipe = load_recipe(kind, arguments.preset, {"model": MODELS[name], "training": one_dose | length})
    method = build_method(kind, recipe.model)
    if name == "cold start":
        torch.manual_seed(0)
        method = ColdStart(method.settings)

    def train(method):
        train_stages(method, data_at(dose), recipe.training, device)
        return method

    file_name = "".join(filter(str.isalnum, name))
    return kept(arguments.work / f"{arguments.preset}-{dose}-{file_name}.safetensors", method, train)


@cache
def restorer(name, dose):
    return Restorer(model(name, dose), device)


def simulated(dose):
    """Each held-out patient's slices: how to read the low dose, which adjoin, which are scored, their references."""
    for one in data_at(dose).held_out:
        low, reference_hu = one.load()
        yield low.hu.__getitem__, low.adjoins, one.scored, reference_hu[list(one.scored)]


def real():
    for low, normal in pairs.values():
        yield low.read, low.adjoins, range(len(low)), list(map(normal.read, range(len(normal))))


def scored(cases, restorer=None, blend=None):
    """For each score, its mean for each patient."""
    patients = []
    for read, adjoins, indices, references_hu in cases:
        images_hu = restorer.restore(read, adjoins, blend, indices) if restorer else map(read, indices)
        slices = [
            (
                *astuple(score_slice(*pair))[:3],
                *(score(GreyPair.of(*pair, DEFAULT_WINDOW_HU)) for score in (fsim, vif, nqm)),
            )
            for pair in zip(images_hu, references_hu, strict=True)
        ]
        patients.append(np.mean(slices, 0))
    return dict(zip(DIGITS, np.transpose(patients), strict=True))


def show(title, rows, against):
    patients = len(rows[against]["PSNR"])
    print(f"\n{title}; n = {patients} patients, window [-1000, 1000] HU")
    lines = [["", *DIGITS, f"PSNR - {against}'s"]]
    for name, row in rows.items():
        gain = "" if name == against else f"{estimate(row['PSNR'] - rows[against]['PSNR']):+.2f}"
        lines.append([name, *(f"{row[score].mean():.{digits}f}" for score, digits in DIGITS.items()), gain])
    print(table(lines), flush=True)


@cache
def result(name, dose):
    return scored(simulated(dose), None if name == "input" else restorer(name, dose))


def calibrations(dose):
    """Of the model for 5% dose, on one slice. Unpaired, the reference lies two slices on."""
    data, applied = data_at(dose), restorer("CoreDiff", 0.05)
    perceptual = Perceptual(load_vgg(DEFAULT_VGG), device)
    for name, objective, shift in [
        ("paired, perceptual", perceptual, 0),
        ("unpaired, perceptual", perceptual, 2),
        ("paired, fidelity", fidelity, 0),
        ("unpaired, texture", texture, 2),
    ]:
        blend = fitted_blend(applied, data, objective, shift)
        print(f"{dose:.0%}, {name}: weights", *(f"{weight:.2f}" for weight in blend.weights))
        yield name, scored(simulated(dose), applied, blend)


for dose in (0.25, 0.05):
    show(
        f"Trained and scored at {dose:.0%} dose",
        {n: result(n, dose) for n in ("input", "RED-CNN", "CoreDiff")},
        "RED-CNN",
    )
rows = {name: scored(real(), restorer(name, 0.25)) for name in ("RED-CNN", "CoreDiff")}
show("Trained at 25% dose, scored on the real pairs", {"input": scored(real())} | rows, "RED-CNN")
show("Ablations at 5% dose", {name: result(name, 0.05) for name in list(MODELS)[1:]}, "CoreDiff")
for dose in (0.5, 0.25):
    rows = {name: scored(simulated(dose), restorer(name, 0.05)) for name in ("RED-CNN", "CoreDiff")}
    show(
        f"Trained at 5% dose, scored at {dose:.0%}",
        {"input": result("input", dose)} | rows | dict(calibrations(dose)),
        "CoreDiff",
    )
