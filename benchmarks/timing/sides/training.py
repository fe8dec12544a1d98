"""Our training and the authors', on the same network, patients and patches."""

import copy
import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from statistics import fmean

import torch
import yaml
from real_data import load_pairs, psnr
from timing.sides.plain_torch import plain_torch

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU, choose_device
from fedct.core.inference import Restorer
from fedct.core.training import WeightAverage
from fedct.workflows.score_site import patient_scores
from fedct.workflows.site_data import DataSettings, load_site_data
from fedct.workflows.stages import train_stages

_DATA = DataSettings(dose_fraction=0.25, held_out_share=1 / 3)
# One dose, as the authors train, and the rate that suits a short schedule.
_OURS = {"other_dose_share": 0, "learning_rate": 0.005}
_PUBLISHED = yaml.safe_load((Path(__file__).parents[3] / "configs/corediff-as-published.yaml").read_text())
_CHECKPOINTS, _WARM_UP_STEPS, _AVERAGE_EVERY_STEPS = 6, 3, 10


def ours(sites, pairs, steps):
    data, recipe = load_site_data(sites, _DATA), _recipe()
    method, device = build_method("corediff", recipe.model), choose_device("cpu")
    began_s, began_cpu_s = time.perf_counter(), time.process_time()
    train_stages(method, data, replace(recipe.training, steps=steps), device)
    times_s = {"seconds": time.perf_counter() - began_s, "cpu_s": time.process_time() - began_cpu_s}
    return {"steps": steps} | times_s | _gains(method, data, pairs)


def authors_step(sites, steps, allocator):
    with plain_torch(allocator):
        training = _authors_training(_authors_method(), load_site_data(sites, _DATA))
        list(islice(training, _WARM_UP_STEPS))
        began_s = time.perf_counter()
        list(islice(training, steps))
        return {"seconds": (time.perf_counter() - began_s) / steps}


def authors_curve(sites, pairs, limit_cpu_s):
    """The gains of their averaged weights at even intervals. CPU time counts, so other load does not."""
    data, method, curve = load_site_data(sites, _DATA), _authors_method(), []
    training, average = (
        _authors_training(method, data),
        WeightAverage(_PUBLISHED["training"]["average_steps"]),
    )
    for _ in range(_CHECKPOINTS):
        until_cpu_s = time.process_time() + limit_cpu_s / _CHECKPOINTS
        with plain_torch(allocator=True):
            while time.process_time() < until_cpu_s:
                list(islice(training, _AVERAGE_EVERY_STEPS))
                average.update(dict(method.named_parameters()), _AVERAGE_EVERY_STEPS)
        (averaged := copy.deepcopy(method)).load_learned_state(average.weights)
        curve.append({"steps": average.steps} | _gains(averaged, data, pairs))
    return curve


def _recipe(model=None):
    return load_recipe("corediff", "compact", {"model": model, "training": _OURS})


def _authors_method():
    """Their scaling, loss and ten sampling steps, and torch's default initialisation."""
    method = build_method("corediff", _recipe(_PUBLISHED["model"] | {"sampling_steps": 10}).model)
    torch.manual_seed(0)
    for layer in method.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return method


def _authors_training(method, data):
    """Adam at a constant rate, in float32. Each item is one step."""
    settings, rng = _recipe().training, torch.Generator().manual_seed(0)
    sampler = data.sampler(settings, method.context_slices, CPU)
    optimiser = torch.optim.Adam(method.parameters(), _PUBLISHED["training"]["learning_rate"])
    for step in count():
        optimiser.zero_grad()
        method.loss(sampler.draw(settings.batch_size, rng), rng).mean().backward()
        optimiser.step()
        yield step


def _gains(method, data, pairs):
    """In PSNR over the input, for each patient who never trains, and the mean of each group of them."""
    restorer = Restorer(method)
    before, after = patient_scores(data.held_out), patient_scores(data.held_out, restorer)
    gains_db = {"sites": [after[patient].psnr - before[patient].psnr for patient in before], "pairs": []}
    for low, full in load_pairs(pairs).values():
        full_hu = full.volume().hu
        restored_db = psnr(restorer.restore(low.read, low.adjoins), full_hu)
        gains_db["pairs"].append(restored_db - psnr(low.volume().hu, full_hu))
    return {"gain_db": {group: fmean(own) for group, own in gains_db.items()}, "patient_gains_db": gains_db}
