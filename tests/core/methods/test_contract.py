"""What every method promises, checked on its tiny preset."""

from dataclasses import replace

import pytest
import torch

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU
from fedct.core.methods.registry import METHOD_NAMES
from fedct.core.slices import SlicePairs, TrainingSeries
from fedct.workflows.site_data import SiteData


@pytest.fixture(params=METHOD_NAMES)
def method(request):
    return build_method(request.param, load_recipe(request.param, "tiny").model)


def shaken(method):
    for value in method.parameters():
        value.data += 0.05 * torch.randn(value.shape, generator=torch.manual_seed(value.numel()))
    return method


def noisy_slices(method, count, *shape):
    return 50 * torch.randn(count, 2 * method.context_slices + 1, *shape, generator=torch.manual_seed(0))


@pytest.mark.parametrize("shape", [(1, 1), (5, 70), (33, 17), (64, 64)])
def test_any_size_comes_back_with_the_input_first(method, shape):
    slices, schedule = noisy_slices(method, 2, *shape), method.schedule()
    candidates = shaken(method).candidates(slices, schedule)
    assert len(candidates) == 2 and candidates.shape[2:] == shape
    assert torch.equal(candidates[:, 0], slices[:, method.context_slices])
    assert candidates.isfinite().all() and not torch.equal(candidates[:, 0], candidates[:, -1])


def test_untrained_it_changes_nothing(method):
    candidates = method.candidates(noisy_slices(method, 1, 24, 24), method.schedule())
    assert torch.allclose(candidates[:, -1], candidates[:, 0], atol=1e-4)


def test_slices_never_mix(method):
    series = TrainingSeries(
        torch.zeros(3, 32, 32).half(),
        noisy_slices(method, 3, 32, 32)[:, 0].half(),
        (False,) * 3,
        0.25,
        -1024,
        True,
    )
    training = replace(load_recipe(method.name, "tiny").training, patch_px=16)
    sampler = SiteData({}, [], method.degradation, 1).build(training, method.context_slices, CPU, [series])
    batch = sampler.draw(3, torch.manual_seed(0))
    images = {name: value for name, value in vars(batch).items() if name.endswith("_hu") and value.ndim == 4}
    other = replace(batch, **{name: torch.cat([hu[:2], 100 - 2 * hu[2:]]) for name, hu in images.items()})
    for stage in shaken(method).stages():
        for objective in stage.objectives:
            first, second = (objective.loss(one, torch.manual_seed(1)) for one in (batch, other))
            assert first.shape == (3,) and torch.allclose(first[:2], second[:2]) and first[2] != second[2]


def test_padding_never_counts():
    batch = SlicePairs(*[torch.zeros(1, 1, 4, 4)] * 2, torch.arange(16).view(1, 1, 4, 4) < 4, torch.ones(1))
    assert batch.mean_square_error(torch.where(batch.valid, 3.0, 1e6)).tolist() == [9]
