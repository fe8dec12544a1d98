import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU
from fedct.core.optimiser import orthogonalised
from fedct.core.slices import Augmentation, PatchSampler, TrainingSeries
from fedct.core.training import Trainer, WeightAverage
from fedct.errors import FedctError

RECIPE = load_recipe("corediff", "tiny")


def trained(noise_hu=40.0, proximal_weight=0.0, **changes):
    noise = noise_hu * torch.randn(2, 32, 32, generator=torch.manual_seed(0))
    series = TrainingSeries(torch.zeros(2, 32, 32), noise, (False, True), 0.25, -1024.0, True)
    method, settings = build_method("corediff", RECIPE.model), replace(RECIPE.training, steps=30, **changes)
    trainer = Trainer(method, method.stages()[0], settings, CPU, seed=0)
    losses = list(trainer.run(PatchSampler([series], 16, 1, Augmentation(), CPU), range(30), proximal_weight))
    return flat(method), losses


def flat(method):
    return torch.cat([value.detach().flatten() for value in method.parameters()])


@pytest.mark.parametrize("optimiser", ["muon", "adam"])
def test_training_lowers_the_loss_and_repeats_exactly(optimiser):
    weights, losses = trained(optimiser=optimiser)
    assert losses[-1] < 0.7 * losses[0]
    assert torch.equal(weights, trained(optimiser=optimiser)[0])


def test_the_proximal_term_holds_weights_near_their_start():
    start = flat(build_method("corediff", RECIPE.model))
    free, held = ((trained(proximal_weight=mu)[0] - start).norm() for mu in (0, 10))
    assert held < 0.3 * free


def test_divergence_stops_training():
    with pytest.raises(FedctError, match="diverged"):
        trained(noise_hu=torch.nan)


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_orthogonalising_keeps_directions_and_evens_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(1e-6 * matrix, torch.float32) @ right.T
    assert torch.allclose(core, core.diag().diag(), atol=1e-3)
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25


def test_the_average_forgets_at_its_horizon_however_often_it_is_updated():
    for stride in (10, 50):
        average = WeightAverage(horizon_steps=100)
        average.update({"w": torch.zeros(())}, 5000)
        for _ in range(100 // stride):
            average.update({"w": torch.ones(())}, stride)
        assert average.weights["w"] == pytest.approx(1 - 1 / torch.e)


def test_the_core_trains_with_torch_and_numpy_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys("click flwr mlflow PIL pydantic pydicom rich safetensors scipy yaml".split()))
import torch
from fedct.core import hardware, slices, training
from fedct.core.methods.corediff.method import CoreDiff, CoreDiffSettings
method = CoreDiff(CoreDiffSettings(width=4, modulation_width=4))
series = slices.TrainingSeries(torch.zeros(1, 16, 16), torch.randn(1, 16, 16), (False,), 0.25, -1024, True)
trainer = training.Trainer(method, method.stages()[0], training.TrainingSettings(2, 2, 2, 16, 1e-3, 0), hardware.CPU, 0)
print(len(list(trainer.run(slices.PatchSampler([series], 16, 1, slices.Augmentation(), hardware.CPU), range(2)))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2\n"
