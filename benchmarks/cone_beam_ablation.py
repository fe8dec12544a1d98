"""DiffuCE's parts, one by one: python benchmarks/cone_beam_ablation.py MODEL SITES

As in the paper, parts are switched off in a trained model, without training again.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from cone_beam_data import held_out_scans, restored
from scipy.linalg import sqrtm
from torch.utils.flop_counter import FlopCounterMode

from fedct.config import build_method, load_recipe
from fedct.storage.model_file import load_model

model = load_model(Path(sys.argv[1])).method
scans = held_out_scans(sys.argv[2], scanners=4, slices=2)
paper = load_recipe("diffuce", "paper").model
PAPER_SAMPLING = {key: paper[key] for key in ("sampling_steps", "guidance_weight", "guidance_on")}


def changed(**settings):
    method = build_method("diffuce", vars(replace(model.settings, **settings)))
    method.load_learned_state(model.learned_state())
    return method


def mae_hu(method):
    return np.mean([scan.scores(restored(method, scan.cbct_hu))[0] for scan in scans])


@torch.no_grad()
def gflop(method):
    with FlopCounterMode(display=False) as counter:
        method.requires_grad_(False).candidates(torch.zeros(1, 1, 512, 512), method.schedule())
    return counter.get_total_flops() / 1e9


print(f"input: MAE {np.mean([scan.scores(scan.cbct_hu)[0] for scan in scans]):.1f} HU")
for name, settings in {
    "all parts": {},
    "without DBE": {"bridge": False},
    "without CDD": {"denoiser": False},
    "without CRD": {"decoder": False},
    "the paper's sampling": PAPER_SAMPLING,
}.items():
    whole, latent = changed(**settings), changed(**settings, correction=False)
    print(f"{name}: MAE {mae_hu(whole):.1f} HU; the decoded image alone {mae_hu(latent):.1f} HU", flush=True)
print(f"correction alone: MAE {mae_hu(changed(diffusion=False)):.1f} HU")

own = {"backbone": None, "image_px": model.settings.image_px}
for name, settings in {"default": vars(model.settings), "paper preset": paper | own}.items():
    total, latent = (gflop(build_method("diffuce", settings | {"correction": on})) for on in (True, False))
    print(f"GFLOP for a slice on this backbone, {name}: {latent:.2f} for the latent path, {total:.1f} in all")
whole_mb = 4e-6 * sum(value.numel() for value in model.learned_state().values())
print(f"Each way per round, of {whole_mb:.2f} MB in all:", "; ".join(map(str, model.stages())))


def frechet_distance(first, second):
    """Between the 2 x 2 neighbourhoods of two sets of latents."""
    a, b = (
        torch.nn.functional.pixel_unshuffle(z, 2).transpose(0, 1).flatten(1).numpy() for z in (first, second)
    )
    spread = np.trace(np.cov(a) + np.cov(b) - 2 * sqrtm(np.cov(a) @ np.cov(b)).real)
    return np.square(a.mean(1) - b.mean(1)).sum() + spread


with torch.no_grad():
    path, slices = (
        model.path,
        [(scan.cbct_hu, np.where(scan.cbct_hu == -1000, -1000, scan.ct_hu)) for scan in scans],
    )
    cbct, ct = (
        model.overview(torch.from_numpy(np.concatenate(side))[:, None].nan_to_num(-1000))
        for side in zip(*slices, strict=True)
    )
    latents = path.encode(ct), path.encode(cbct), path.bridged(cbct, {})
    noise = torch.randn(latents[0].shape, generator=torch.manual_seed(0))
    for t in (0, 100, 200, 300, 500, 700, 999):
        target, *others = (path.noised(latent, noise, torch.tensor([t])) for latent in latents)
        stock, bridged = (frechet_distance(other, target) for other in others)
        print(f"distribution gap at t = {t}: stock encoder {stock:.4f}, DBE {bridged:.4f}")
