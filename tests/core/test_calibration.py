import pytest
import torch
import torch.nn.functional as F

from fedct.core.calibration import fidelity, fit_blend, texture
from fedct.core.hardware import CPU
from fedct.core.inference import Blend
from fedct.core.perceptual import Perceptual
from fedct.errors import InputError


def noise(seed, size=256):
    return torch.randn(size, size, generator=torch.manual_seed(seed))


def test_fidelity_finds_the_blend_that_made_the_reference():
    candidates = torch.stack([30 * noise(seed) for seed in range(4)])
    truth = Blend((9, 6, 3), (0.2, 0.0, 0.5, 0.3))
    reference = truth.mix(candidates) + noise(9)
    reference[:30] = torch.nan
    fit = fit_blend(candidates, reference, truth.schedule, fidelity)
    assert fit.kept and fit.blend.weights == pytest.approx(truth.weights, abs=0.005)
    assert fit.loss_after == pytest.approx(1, abs=0.03)


def test_a_fit_that_helps_only_the_fitted_pixels_is_dropped():
    candidates, index = torch.stack([30 * noise(0), noise(1)]), torch.arange(256) // 64
    reference = torch.where((index[:, None] + index) % 2 == 0, candidates[0], candidates[1])
    fit = fit_blend(candidates, reference, (9,), fidelity)
    assert not fit.kept and fit.blend == Blend((9,)) and fit.loss_after > fit.loss_before


def test_texture_matches_the_noise_of_an_unrelated_slice():
    candidates = torch.stack([40 * noise(0), torch.zeros(256, 256)])
    fit = fit_blend(candidates, 80 + 10 * noise(1, 200), (9,), texture)
    assert fit.kept and fit.blend.weights[0] == pytest.approx(0.25, abs=0.02)


def test_texture_works_where_the_flat_tissue_is_one_small_organ():
    anatomy = 100 * torch.sin(torch.arange(256.0) / 2).expand(256, -1).clone()
    anatomy[:56, :56] = 60
    anatomy[100:] = anatomy[:, 100:] = -1000
    fit = fit_blend(torch.stack([anatomy + 40 * noise(0), anatomy]), 10 * noise(1), (9,), texture)
    assert fit.kept and fit.blend.weights[0] == pytest.approx(0.25, abs=0.05)


def test_texture_needs_soft_tissue():
    with pytest.raises(InputError, match="soft tissue"):
        fit_blend(torch.zeros(2, 128, 128), noise(0) - 1000, (9,), texture)


def test_the_perceptual_loss_is_vgg16_at_layers_7_14_and_21(small_vgg):
    layers, weights = small_vgg
    images = 300 * torch.stack([noise(0, 32), noise(1, 32)])
    features, expected = ((images + 1024) / 4096).clamp(0, 1)[:, None].repeat(1, 3, 1, 1), 0
    for index, layer in enumerate(layers):
        features = layer(features)
        expected += 0.5 * F.l1_loss(*features) if index in (7, 14, 21) else 0
    tiled = images.repeat(1, 2, 2)  # every block of the chequerboard is the same
    for loss in Perceptual(weights, CPU)(tiled[:1], tiled[1]):
        assert loss(torch.ones(1)).item() == pytest.approx(expected.item(), rel=1e-4)
