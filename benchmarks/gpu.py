"""All that fedct does on a GPU, measured on generated slices: python benchmarks/gpu.py

It trains CoreDiff for a moment and then denoises with those weights, unless --model names others.
`--tiny` takes seconds on a CPU, and shows only that the script works.
"""

import argparse
import copy
import logging
import resource
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fedct.config import build_method, load_recipe
from fedct.core import gradients, inference, replay
from fedct.core.hardware import choose_devices, precision_name
from fedct.core.hounsfield import BODY_HU
from fedct.core.methods.corediff.arithmetic import Plain
from fedct.core.physics.cone_beam import ConeBeam, pseudo_cbct
from fedct.core.physics.low_dose import fit_scanner, missing_noise, with_noise
from fedct.core.physics.phantoms import generate_phantom
from fedct.core.shortcuts import compiled, fused
from fedct.core.slices import Augmentation, PatchSampler, TrainingSeries
from fedct.core.training import Trainer
from fedct.core.volume import context_indices
from fedct.storage.model_file import load_model
from fedct.workflows.team import current_team, training_on

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="all", help="with several, training is measured on them too")
parser.add_argument("--model", type=Path, help="a model file to denoise with")
parser.add_argument("--tiny", action="store_true")
arguments = parser.parse_args()
logging.basicConfig(format="  (%(message)s)")
logging.getLogger("fedct").setLevel(logging.INFO)  # shows a shortcut that is dropped

devices = choose_devices(arguments.device)
device, on_gpu, dose = devices[0], devices[0].type == "cuda", 0.25
preset, size_px, slices, steps, matrix_size = (
    ("tiny", 64, 16, 20, 256) if arguments.tiny else ("paper", 512, 64, 300, 8192)
)
recipe, scan = load_recipe("corediff", preset), generate_phantom(0, slices, size_px).scan
rng = torch.Generator(device).manual_seed(0)


def timed(work):
    """Its result, and the seconds until the device has finished."""
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    wait(device)
    start_s, result = time.perf_counter(), work()
    wait(device)
    return result, time.perf_counter() - start_s


def peak():
    """On a GPU, of its tensors since the last call. On a CPU, of the process so far."""
    if not on_gpu:
        return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:.0f} MiB"
    peak_bytes = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return f"peak {peak_bytes / 2**20:.0f} MiB"


def operations(work):
    """Of its convolutions and matrix products; a multiply and an add count as two."""
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def matrix_rate(precision):
    a, b = torch.randn(2, matrix_size, matrix_size, generator=rng, device=device).to(precision)
    out = a @ b
    fastest_s = min(timed(lambda: [torch.mm(a, b, out=out) for _ in range(20)])[1] for _ in range(3))
    return 20 * 2 * matrix_size**3 / fastest_s


def share(count, seconds, precision, device_count=1):
    rate = count / seconds
    return f"{rate / 1e12:.3g} TFLOP/s, {rate / rates[precision] / device_count:.0%} of the matrix rate"


print(
    f"{torch.cuda.get_device_name(device) if on_gpu else 'CPU'}, torch {torch.__version__}, preset {preset}"
)
used = {torch.float32, *(gradients.fastest_precision(device, training=flag) for flag in (False, True))}
rates = {precision: matrix_rate(precision) for precision in sorted(used, key=str)}
for precision, rate in rates.items():
    print(f"Matrix rate in {precision_name(precision)}: {rate / 1e12:.3g} TFLOP/s")
peak()

clean_hu = torch.from_numpy(scan.hu)
scanner, cone_beam = fit_scanner(scan, device), ConeBeam.draw(1, rng)
simulations = {
    "cone beam": lambda: [
        pseudo_cbct(hu.to(device), scan.spacing_mm[0], cone_beam, rng).cpu() for hu in clean_hu
    ],
    "low dose": lambda: [hu.cpu() for hu in missing_noise(clean_hu, scan.adjoins, scanner, dose, rng)],
}
for name, simulate in simulations.items():
    simulate()
    print(f"Simulating {name}: {1e3 * timed(simulate)[1] / slices:.3g} ms per slice, {peak()}")
noise_hu = torch.stack(simulations["low dose"]())
series = TrainingSeries(clean_hu.half(), noise_hu.half(), scan.adjoins, dose, scanner.floor_hu, True)


def train(label, recipe, shortcuts=(), replayed=True, device_count=1):
    method, settings = build_method("corediff", recipe.model), replace(recipe.training, steps=2 * steps)
    sampler = PatchSampler([series], settings.patch_px, method.context_slices, Augmentation(), device)
    with patch.object(gradients, "shortcuts_for", lambda *_: shortcuts):
        trainer = Trainer(method, method.stages()[0], settings, device, 0, current_team())
    count = operations(lambda: method.loss(sampler.draw(settings.batch_size, rng), rng).sum().backward())
    peak()
    with patch.object(replay, "_DEVICES", replay._DEVICES if replayed else set()):
        first_s, later_s = (
            timed(lambda n=n: list(trainer.run(sampler, range(n, n + steps))))[1] for n in (0, steps)
        )
    precision = gradients.fastest_precision(device, training=True)
    print(
        f"Training {recipe.preset}, {label}: {1e3 * later_s / steps:.3g} ms per step, "
        f"{share(count, later_s / steps, precision, device_count)}, {first_s - later_s:.1f} s to start, {peak()}"
    )
    return method


for one in (load_recipe("corediff", "compact"), recipe) if on_gpu else (recipe,):
    method = train("eager", one, replayed=False)
    if device.type in replay._DEVICES:
        train("replayed", one)
if on_gpu:
    train("compiled", recipe, [compiled(after_batches=50)])
if len(devices) > 1:
    with training_on(devices):
        train(f"on {len(devices)} devices", recipe, device_count=len(devices))

method = (load_model(arguments.model).method if arguments.model else method).eval()
schedule, low_hu = (
    method.schedule(method.settings.time_steps),
    with_noise(clean_hu, noise_hu, scanner.floor_hu).clamp(*method.hu_range).numpy(),
)
body = low_hu > BODY_HU


@contextmanager
def default_layout():
    """The same weights in torch's default memory layout. Its defaults also let cuDNN round float32 to TF32."""
    with torch.no_grad(), patch.object(Plain, "start", lambda _, image: image):
        yield copy.deepcopy(method).to(device, memory_format=torch.contiguous_format)


def one_slice(plain, index):
    slices_hu = torch.from_numpy(low_hu[context_indices(scan.adjoins, index, plain.context_slices)])
    return plain.candidates(slices_hu[None].to(device), schedule)[0, -1].clamp(*plain.hu_range).cpu().numpy()


def restored(restorer):
    return np.stack(list(restorer.restore(low_hu.__getitem__, scan.adjoins, inference.Blend(schedule))))


def rms_hu(a_hu, b_hu):
    return np.sqrt(np.mean((a_hu - b_hu)[body] ** 2))


exact_hu = restored(inference.Restorer(method, device, "float32"))
peak()
with default_layout() as plain:
    count = operations(lambda: one_slice(plain, 0))
    authors_hu, authors_s = timed(lambda: np.stack([one_slice(plain, index) for index in range(slices)]))
print(
    f"Denoising in {len(schedule)} steps changes the body by {rms_hu(exact_hu, low_hu):.1f} HU RMS.\n"
    f"Denoising, the authors' way: {1e3 * authors_s / slices:.3g} ms per slice, "
    f"{rms_hu(authors_hu, exact_hu):.2f} HU RMS from exact float32, {peak()}"
)
ways = {"eager": []} | ({"fused": [fused(1)], "compiled": [compiled(1)]} if on_gpu else {})
for label, shortcuts in ways.items():
    with patch.dict(inference._SHORTCUTS, {device.type: shortcuts}):
        restorer = inference.Restorer(method, device)
    (_, first_s), (ours_hu, ours_s) = (timed(lambda one=restorer: restored(one)) for _ in range(2))
    print(
        f"Denoising, {label} in {precision_name(restorer.precision)}: {1e3 * ours_s / slices:.3g} ms per slice, "
        f"{authors_s / ours_s:.2f}x the authors' way, {share(count, ours_s / slices, restorer.precision)}, "
        f"{rms_hu(ours_hu, exact_hu):.2f} HU RMS from exact float32 and {rms_hu(ours_hu, authors_hu):.2f} from "
        f"theirs, {first_s - ours_s:.1f} s to start, {peak()}"
    )
