"""Federated training beside pooled and lone training: python benchmarks/generalisation.py WORK [--sites SITES]

Each of three folds holds out a third of every site's patients, so each patient is scored once. Without SITES,
three sites of generated patients differ in dose and kernel. WORK keeps the models between runs.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from in_process import federate
from kept_models import kept
from real_data import fitted_blend, load_sites

from fedct.cli.output import table
from fedct.config import build_method, load_recipe
from fedct.core.calibration import fidelity
from fedct.core.hardware import choose_device
from fedct.core.inference import Restorer
from fedct.federation.strategy import DEFAULT_STRATEGY, StrategySettings
from fedct.federation.study_settings import StudySettings
from fedct.workflows.personalise import FEWEST_PATIENTS, personalise
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.score_site import gain_db, patient_scores
from fedct.workflows.stages import train_stages

FOLDS = 3
KERNEL_CUTOFFS = {"east": 0.3, "north": 0.45, "west": 0.7}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("work", type=Path)
parser.add_argument("--sites", type=Path)
parser.add_argument("--patients", type=int, default=30, help="generated, for each site")
parser.add_argument("--rounds", type=int, default=40)
parser.add_argument("--strategy", default=DEFAULT_STRATEGY)
arguments, device = parser.parse_args(), choose_device()

if not (folder := arguments.sites):
    folder = arguments.work / "phantoms"
    for seed, (name, cutoff) in enumerate(KERNEL_CUTOFFS.items()):
        if not (folder / name).exists():
            write_phantom_site(folder / name, arguments.patients, 5, 256, seed, cutoff)
everyone = load_sites(folder, held_out_share=0, **{} if arguments.sites else {"scored_slices": 1})
recipe = load_recipe("corediff", "compact")
training = replace(recipe.training, steps=arguments.rounds * recipe.training.round_steps)
study = StudySettings(("corediff",), rounds=arguments.rounds, strategy=StrategySettings(arguments.strategy))


def model(fold, name, train):
    path = arguments.work / f"fold{fold}-{name}.safetensors"
    return kept(path, build_method("corediff", recipe.model), train)


def on(data):
    def train(method):
        train_stages(method, data, training, device)
        return method

    return train


def calibrated(restorer, data):
    blend = fitted_blend(restorer, data, fidelity)
    return patient_scores(data.held_out, restorer, {one.protocol: blend for one in data.held_out})


scores = defaultdict(dict)  # by site and model, then by patient
for fold in range(FOLDS):
    sites = {name: data.holding_out(sorted(data.training)[fold::FOLDS]) for name, data in everyone.items()}
    pooled = {patient: own for data in sites.values() for patient, own in data.training.items()}
    models = {
        "federated": model(
            fold, arguments.strategy, lambda _, all=sites: federate(study, all.values(), device)[0]
        ),
        "pooled": model(fold, "pooled", on(replace(next(iter(sites.values())), training=pooled))),
        **{name: model(fold, f"alone-{name}", on(data)) for name, data in sites.items()},
    }
    for site, data in sites.items():
        scores[site, "input"] |= patient_scores(data.held_out)
        for name, method in models.items():
            scores[site, name] |= patient_scores(data.held_out, Restorer(method, device))
        in_use = models["federated"]
        scores[site, "calibrated"] |= calibrated(Restorer(in_use, device), data)
        if data.training_patients >= FEWEST_PATIENTS:
            own = personalise(in_use, data, training, device)
            print(
                f"Fold {fold}, {site}: personalising gains {own.gain_db:+.2f} dB; kept: {own.helps}",
                flush=True,
            )
            in_use = own.method if own.helps else in_use
            scores[site, "personalised"] |= patient_scores(data.held_out, Restorer(in_use, device))


def difference(model, other, sites):
    """`own` is each site's own model."""
    both = (
        {p: one for site in sites for p, one in scores[site, site if name == "own" else name].items()}
        for name in (model, other)
    )
    gain = gain_db(*both)
    return f"{gain:+.2f} (n = {gain.n})"


names = list(everyone)
pairs = [("federated", "input"), ("federated", "pooled"), ("federated", "own"), ("calibrated", "own")]
if all((site, "personalised") in scores for site in names):
    pairs += [("personalised", "federated"), ("personalised", "own")]
print("Paired differences of PSNR in dB, window [-1000, 1000] HU, with 95% intervals over patients")
rows = [
    [f"{a} - {b}", *(difference(a, b, [site]) for site in names), difference(a, b, names)] for a, b in pairs
]
for owner in names:
    away = [site for site in names if site != owner]
    cells = [difference("federated", owner, [site]) if site in away else "" for site in names]
    rows.append([f"federated - {owner}'s, away", *cells, difference("federated", owner, away)])
print(table([["", *names, "all"], *rows]))
