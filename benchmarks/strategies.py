"""Each strategy's gain in PSNR, without the network: python benchmarks/strategies.py SITES PAIRS [NAME]...

With --liar, the last site sends its change reversed and three times as long, and claims a million slices.
"""

import argparse
from itertools import product
from statistics import fmean
from typing import get_args

from in_process import federate
from real_data import load_pairs, load_sites, psnr, restored_psnr

from fedct.core.hardware import choose_device
from fedct.federation.strategy import StrategyName, StrategySettings
from fedct.federation.study_settings import StudySettings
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


for strategy, seed, bits in product(arguments.names, range(arguments.seeds), arguments.bits):
    study = StudySettings(
        ("corediff",),
        arguments.preset,
        arguments.rounds,
        {},
        StrategySettings(strategy),
        seed,
        update_bits=bits,
    )
    (method, largest_ratio), gains_db = federate(study, sites.values(), device, arguments.liar), {}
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
