"""The DBE and the CRD on Stable Diffusion's real autoencoder: python benchmarks/cone_beam_real_vae.py SITE

It downloads stabilityai/sd-vae-ft-mse. The U-Net is a small random one, and is switched off.
"""

import sys
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import safetensors.torch
import torch

from fedct.config import build_method, load_recipe
from fedct.core.hardware import choose_device, computing_in, fastest_precision
from fedct.core.methods.diffuce.backbone import PROMPTS_FILE, small_backbone
from fedct.core.methods.diffuce.constraints import NAMES, constraints
from fedct.core.training import Trainer
from fedct.workflows.site_data import DataSettings, load_site_data

STEPS = {"bridge": 100, "decoder": 30}

with tempfile.TemporaryDirectory() as scratch:
    folder, small = Path(scratch), small_backbone(4)
    diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").save_pretrained(folder / "vae")
    type(small.unet).from_config(small.unet.config, in_channels=4, out_channels=4).save_pretrained(
        folder / "unet"
    )
    small.scheduler().save_pretrained(folder / "scheduler")
    safetensors.torch.save_file({"prompts": small.prompts.detach()}, folder / PROMPTS_FILE)
    model = {"backbone": scratch, "image_px": 64, "denoiser": False, "correction": False}
    training = {"batch_size": 2, "learning_rate": 0.008}
    recipe = load_recipe("diffuce", "paper", {"model": model, "training": training})
    method = build_method("diffuce", recipe.model)

device, path = choose_device(), method.path
method.to(device)
scans = [
    load_site_data(
        Path(sys.argv[1]),
        DataSettings(cbct_seed=seed, max_slices=48 if seed == 0 else 1, scored_slices=2),
        "cone_beam",
    )
    for seed in range(4)
]
sampler, held_out = (
    scans[0].sampler(recipe.training, 0, device),
    [one for data in scans for one in data.held_out],
)
cbct_hu, ct_hu = (
    torch.from_numpy(np.concatenate(side))[:, None].nan_to_num(-1000).to(device)
    for side in zip(*((low.hu, hu) for low, hu in (one.load() for one in held_out)), strict=True)
)
cbct, ct, planes = (
    method.overview(cbct_hu),
    method.overview(ct_hu),
    torch.nn.functional.adaptive_avg_pool2d(constraints(cbct_hu, NAMES), 64),
)
body, unit_hu = ct > method.overview(torch.full_like(ct_hu, -500)), method.settings.image_unit_hu


@torch.no_grad()
def show(state):
    with computing_in(fastest_precision(device), device):
        latent = (path.bridged(cbct, {}) - path.encode(ct)).square().mean().sqrt()
        error_hu = unit_hu * (path(cbct, planes, 1, {}) - ct)[body].abs().mean()
    print(
        f"{state}: latent {latent:.3f} RMS from the CT's; decoded image's MAE {error_hu:.0f} HU", flush=True
    )


print(f"input at 64 x 64: MAE {unit_hu * (cbct - ct)[body].abs().mean():.0f} HU")
show("untrained adapters")
for stage in method.stages():
    steps = STEPS[stage.name]
    list(
        Trainer(method, stage, recipe.training.for_stage(stage.name, steps), device, 0).run(
            sampler, range(steps)
        )
    )
    show(f"after {steps} steps of {stage}")
