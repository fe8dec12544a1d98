from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from skimage.transform import iradon, radon

from fedct.core.cone_beam_slices import SliceSampler
from fedct.core.hardware import CPU
from fedct.core.imaging import field_of_view
from fedct.core.physics.cone_beam import ConeBeam, degrade, pseudo_cbct, streaks
from fedct.core.physics.phantoms import generate_phantom
from fedct.core.registration import LEAST_OVERLAP, register
from fedct.core.slices import TrainingSeries

AXIS = torch.arange(128) - 63.5
RADIUS = (AXIS.square() + AXIS[:, None].square()).sqrt()
WATER = torch.where(RADIUS < 50, 0.0, -1000.0)
PHANTOM = torch.from_numpy(generate_phantom(1, 1, 128).clean_hu[0])


def scanner(**errors):
    """Flawless, but for these errors."""
    drawn = ConeBeam.draw(1, torch.manual_seed(0))
    values = {name: 0 * value for name, value in vars(drawn).items()} | {"field_radius": torch.tensor([2.0])}
    return replace(drawn, **values | {name: values[name] * 0 + value for name, value in errors.items()})


def shaded(hu, **errors):
    return degrade(hu[None, None], 0 * hu[None, None], torch.tensor([3.0]), scanner(**errors))[0][0, 0]


def test_streaks_are_those_of_scikit_images_sparse_reconstruction():
    def reconstructed(degrees):
        return iradon(radon(PHANTOM.numpy() + 1000, degrees, circle=False), degrees, 128, circle=False)

    sparse = np.arange(40) * 4.5
    expected = gaussian_filter(reconstructed(sparse) - reconstructed(np.arange(400) * 0.45), 0.5)
    found = streaks(PHANTOM, torch.from_numpy(np.radians(sparse))).numpy()
    assert np.corrcoef(found.flatten(), expected.flatten())[0, 1] > 0.8
    assert found.std() == pytest.approx(expected.std(), rel=0.3) and abs(found.mean()) < 1


def test_a_flawless_scanner_changes_nothing():
    assert torch.allclose(shaded(WATER), WATER, atol=1e-3)


def test_scatter_darkens_the_middle_most():
    result = shaded(WATER, scatter=1)
    assert -300 < result[RADIUS < 10].mean() < result[(RADIUS > 35) & (RADIUS < 42)].mean() - 50


def test_a_truncated_field_is_air_outside_with_a_bright_rim():
    result = shaded(WATER, field_radius=0.5, truncation=0.3)
    assert (result[RADIUS > 33] == -1000).all() and torch.equal(field_of_view(result), RADIUS < 32)
    assert result[(RADIUS > 28) & (RADIUS < 31)].mean() > result[RADIUS < 10].mean() + 20


def test_noise_has_its_stated_level_and_padding_stays():
    hu = WATER.clone()
    hu[:5] = torch.nan
    result = pseudo_cbct(hu, 3.0, scanner(views=4000, noise_hu=25, kernel_cutoff=0.5), torch.manual_seed(0))
    assert torch.equal(result.isnan(), hu.isnan()) and float(result[RADIUS < 50].std()) == pytest.approx(
        25, rel=0.1
    )


def test_registration_undoes_a_move_and_another_grid():
    cbct = pseudo_cbct(PHANTOM, 3.0, ConeBeam.draw(1, torch.manual_seed(1)), torch.manual_seed(0))
    finer = torch.nn.functional.interpolate(PHANTOM.roll((5, -7), (0, 1))[None, None], scale_factor=2)[0, 0]
    moved, overlap = register(cbct, (3.0, 3.0), finer, (1.5, 1.5))
    assert overlap > 0.8 and (moved - PHANTOM).abs().nanmean() < 1
    assert register(cbct, (3.0, 3.0), PHANTOM.T.contiguous(), (3.0, 3.0))[1] < LEAST_OVERLAP


def test_a_real_pair_trains_on_its_own_errors_and_some_slices_stay_clean():
    pair = TrainingSeries(
        torch.zeros(1, 40, 50).half(), torch.full((1, 40, 50), -80).half(), (False,), 1, -1000, False
    )
    batch = SliceSampler([pair], 16, CPU).draw(100, torch.manual_seed(0))
    errors = (batch.degraded_hu - batch.reference_hu)[:, 0, 20, 25].round()
    assert set(errors.tolist()) == {0, -80} and 10 < (errors == 0).sum() < 35
    assert (batch.degraded_hu - batch.shaded_hu)[:, 0, 20, 25].abs().max() < 2
    assert batch.in_patches(batch.degraded_hu).shape == (400, 1, 16, 16)
