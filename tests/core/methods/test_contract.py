"""What every method promises, checked on its tiny preset."""

import pytest
import torch

from fedct.config import build_method, load_recipe
from fedct.core.methods.registry import METHOD_NAMES
from fedct.core.slices import SlicePairs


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
    assert candidates.shape == (2, 1 + len(schedule), *shape)
    assert torch.equal(candidates[:, 0], slices[:, method.context_slices])
    assert candidates.isfinite().all() and not torch.equal(candidates[:, 0], candidates[:, -1])


def test_untrained_it_changes_nothing(method):
    candidates = method.candidates(noisy_slices(method, 1, 24, 24), method.schedule())
    assert torch.allclose(candidates[:, -1], candidates[:, 0], atol=1e-4)


def test_slices_never_mix_and_padding_never_counts(method):
    valid = torch.ones(3, 1, 16, 16, dtype=bool)
    valid[2] = False
    slices = noisy_slices(method, 3, 16, 16).requires_grad_()
    for stage in shaken(method).stages():
        for objective in stage.objectives:
            losses = objective.loss(
                SlicePairs(slices, torch.zeros(3, 1, 16, 16), valid, torch.ones(3)), torch.manual_seed(0)
            )
            (gradient,) = torch.autograd.grad(losses[0], slices)
            assert losses.shape == (3,) and losses[2] == 0
            assert gradient[0].any() and not gradient[1:].any()
