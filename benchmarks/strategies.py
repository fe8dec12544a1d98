"""Each strategy's gain in PSNR, without the network: python benchmarks/strategies.py SITES PAIRS [NAME]..."""

import argparse
from statistics import fmean
from typing import get_args

from real_data import load_pairs, load_sites, psnr, restored_psnr

from fedct.config import build_method
from fedct.core.hardware import choose_device
from fedct.core.training import Trainer
from fedct.federation.global_model import GlobalModel
from fedct.federation.strategy import StrategyName, StrategySettings
from fedct.federation.study_settings import StudySettings
from fedct.workflows.score_site import score_model

parser = argparse.ArgumentParser()
parser.add_argument("sites")
parser.add_argument("pairs")
parser.add_argument("names", nargs="*", default=get_args(StrategyName))
parser.add_argument("--rounds", type=int)
arguments = parser.parse_args()
sites, pairs, device = load_sites(arguments.sites), load_pairs(arguments.pairs), choose_device()


def federate(strategy):
    study = StudySettings(("corediff",), rounds=arguments.rounds, strategy=StrategySettings(strategy))
    model = GlobalModel(study.plan("The benchmark"), "corediff")
    settings, workers = model.recipe.training, []
    for seed, data in enumerate(sites.values()):
        method = build_method("corediff", model.recipe.model)
        trainer = Trainer(method, method.stages()[0], settings, device, seed)
        workers.append((method, trainer, data.sampler(settings, method.context_slices, device), data))
    while model.rounds_done < model.plan.rounds:
        steps, updates = range(model.first_step, model.first_step + settings.round_steps), []
        for method, trainer, sampler, data in workers:
            method.load_learned_state(model.method.learned_state())
            list(trainer.run(sampler, steps, model.strategy.proximal_weight))
            weights = {name: value.cpu() for name, value in method.learned_state().items()}
            updates.append((weights, data.training_slices))
        model.advance(updates)
    return model.method


for strategy in arguments.names:
    method, gains_db = federate(strategy), {}
    for name, data in sites.items():
        scores = score_model(method, data.held_out, device)
        gains_db[name] = scores.restored.psnr - scores.input.psnr
    gains_db["mean of sites"] = fmean(gains_db.values())
    for name, (low, normal) in pairs.items():
        input_db = psnr(*(map(series.read, range(len(series))) for series in (low, normal)))
        gains_db[name] = restored_psnr(method, low, normal) - input_db
    print(f"{strategy}:", ", ".join(f"{name} {gain:+.2f}" for name, gain in gains_db.items()), flush=True)
