"""Each strategy's gain in PSNR, without the network: python benchmarks/strategies.py SITES PAIRS [NAME]...

With --liar, the last site sends its change reversed and three times as long, and claims a million slices.
"""

import argparse
from itertools import product
from statistics import fmean
from typing import get_args

from real_data import load_pairs, load_sites, psnr, restored_psnr

from fedct.config import build_method
from fedct.core.hardware import choose_device
from fedct.core.training import Trainer
from fedct.federation.global_model import GlobalModel
from fedct.federation.strategy import StrategyName, StrategySettings
from fedct.federation.study_settings import StudySettings
from fedct.federation.update_checks import bounded, shares, usual_size
from fedct.federation.weights import flatten
from fedct.workflows.score_site import score_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sites")
parser.add_argument("pairs")
parser.add_argument("names", nargs="*", default=get_args(StrategyName))
parser.add_argument("--preset", default="compact")
parser.add_argument("--rounds", type=int)
parser.add_argument("--bits", type=int, nargs="+", choices=(16, 32), default=[16])
parser.add_argument("--seeds", type=int, default=1)
parser.add_argument("--liar", action="store_true")
arguments = parser.parse_args()
sites, pairs, device = load_sites(arguments.sites), load_pairs(arguments.pairs), choose_device()


def federate(strategy, bits, seed):
    """The final model, and the largest norm of any update relative to its round's usual one."""
    study = StudySettings(
        ("corediff",), arguments.preset, arguments.rounds, {}, StrategySettings(strategy), seed
    )
    model = GlobalModel(study.plan("The benchmark"), "corediff")
    settings, workers, usual, largest_ratio = model.recipe.training, [], None, 0
    for index, data in enumerate(sites.values()):
        method = build_method("corediff", model.recipe.model)
        trainer = Trainer(method, method.stages()[0], settings, device, 100 * seed + index)
        workers.append((method, trainer, data.sampler(settings, method.context_slices, device), data))
    while model.rounds_done < model.plan.rounds:
        steps, changes, claims = range(model.first_step, model.first_step + settings.round_steps), [], {}
        for method, trainer, sampler, data in workers:
            method.load_learned_state(model.method.learned_state())
            list(trainer.run(sampler, steps, model.strategy.proximal_weight))
            change = flatten(method.learned_state()) - flatten(model.method.learned_state())
            lies = arguments.liar and len(changes) == len(workers) - 1
            change *= -3 if lies else 1
            changes.append(change.bfloat16() if bits == 16 else change)
            claims[len(claims)] = 10**6 if lies else data.training_slices
        sizes = [change.float().square().mean().sqrt().item() / model.reach for change in changes]
        usual, counted = usual_size(sizes, usual), shares(claims, study.max_share_ratio, study.max_share)
        largest_ratio = max(largest_ratio, max(sizes) / usual)
        model.advance([(bounded(change, sizes[n], usual), counted[n]) for n, change in enumerate(changes)])
    return model.method, largest_ratio


for strategy, seed, bits in product(arguments.names, range(arguments.seeds), arguments.bits):
    (method, largest_ratio), gains_db = federate(strategy, bits, seed), {}
    for name, data in sites.items():
        scores = score_model(method, data.held_out, device)
        gains_db[name] = scores.restored.psnr - scores.input.psnr
    gains_db["mean of sites"] = fmean(gains_db.values())
    for name, (low, normal) in pairs.items():
        input_db = psnr(*(map(series.read, range(len(series))) for series in (low, normal)))
        gains_db[name] = restored_psnr(method, low, normal) - input_db
    gains = ", ".join(f"{name} {gain:+.2f}" for name, gain in gains_db.items())
    print(
        f"{strategy}, {bits} bits, seed {seed}: {gains}; largest norm ratio {largest_ratio:.2f}", flush=True
    )
