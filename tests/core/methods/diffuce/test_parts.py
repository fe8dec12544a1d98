import numpy as np
import pytest
import pywt
import torch

from fedct.config import build_method, load_recipe
from fedct.core.methods.diffuce.constraints import constraints, low_band
from fedct.core.methods.diffuce.correction import trusted
from fedct.core.methods.diffuce.losses import alignment_loss
from fedct.core.physics.phantoms import generate_phantom
from tests.core.methods.test_contract import shaken

SLICE = torch.from_numpy(generate_phantom(2, 1, 64).scan.hu)[None]


def tiny(**settings):
    return build_method("diffuce", load_recipe("diffuce", "tiny", {"model": settings}).model)


@torch.no_grad()
def result(method, hu=SLICE):
    return method.candidates(hu, method.schedule())[:, -1]


def test_the_low_band_is_pywavelets_bior_2_6():
    hu = 100 * torch.randn(1, 1, 96, 96, generator=torch.manual_seed(0))
    expected = hu[0, 0].numpy()
    for _ in range(2):
        expected = pywt.dwt2(expected, "bior2.6", mode="periodization")[0] / 2
    assert np.allclose(low_band(hu)[0, 0, 6:-6, 6:-6], expected[6:-6, 6:-6], atol=1e-3)


def test_constraints_mark_air_and_bone_and_can_be_left_out():
    hu = torch.tensor([-1000.0, 40, 700]).repeat_interleave(40).expand(1, 1, 40, -1)
    planes = constraints(hu, ("lucent", "bone", "wavelet"))[0, :, 20, 20::40]
    assert planes[:2].tolist() == [[1, 0, 0], [0, 0, 1]]
    assert planes[2].tolist() == pytest.approx([0.5 + n / 2048 for n in (-1000, 40, 700)], abs=0.01)
    assert not constraints(hu, ("bone",))[:, ::2].any()


def test_the_alignment_loss_leads_a_latent_to_the_cts():
    ct = torch.randn(1, 4, 16, 16, generator=torch.manual_seed(0))
    assert alignment_loss(ct, ct).abs() < 1e-6
    latent = (ct + 0.3 * torch.randn(ct.shape)).requires_grad_()
    optimiser, start = torch.optim.Adam([latent], 0.01), alignment_loss(latent, ct).item()
    for _ in range(200):
        optimiser.zero_grad()
        (alignment_loss(latent, ct) + (latent - ct).square().mean()).backward()
        optimiser.step()
    assert start > 0 and (latent - ct).square().mean().sqrt() < 0.01


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ({"bridge": False}, "bridge"),
        ({"denoiser": False}, "guidance"),
        ({"decoder": False}, "decoder"),
        ({"diffusion": False}, "autoencoder"),
        ({"correction": False}, "correction"),
        ({"branch_scale": 0}, None),
        ({"constraints": ["wavelet"]}, None),
        ({"control_scales": [0]}, None),
        ({"guidance_weight": 3}, None),
        ({"guidance_weight": 3, "guidance_on": "prompt"}, None),
        ({"sampling_steps": 3}, None),
    ],
    ids=str,
)
def test_each_part_takes_part_and_can_be_switched(change, stage):
    whole, changed = shaken(tiny()), tiny(**change)
    changed.load_learned_state(whole.learned_state())
    assert (result(whole) - result(changed)).abs().max() > 1e-3
    assert stage not in [one.name for one in changed.stages()]


def test_stages_come_in_order_and_adapters_train_b_alone():
    stages = tiny().stages()
    order = ["autoencoder", "prior", "denoiser", "guidance", "bridge", "decoder", "correction"]
    assert [stage.name for stage in stages] == order
    assert [stage.name for stage in stages if stage.adapters] == ["denoiser", "bridge", "decoder"]
    assert all(stage.adapters == ("lora_B" in name) for stage in stages for name in stage.parameters())


@pytest.mark.parametrize("hu", [-1000.0, 0.0, 3000.0])
def test_a_uniform_slice_gives_finite_values_and_air_stays_air(hu):
    output = result(shaken(tiny()), torch.full((1, 1, 30, 50), hu))
    assert output.isfinite().all() and (hu > -1000 or (output == hu).all())


def test_a_small_shading_correction_is_dropped_and_a_large_one_kept():
    shading = torch.tensor([20.0, -90]).view(2, 1, 1, 1).expand(2, 1, 4, 4)
    assert trusted(shading, torch.ones(2, 1, 4, 4, dtype=bool))[:, 0, 0, 0].tolist() == [0, -90]
