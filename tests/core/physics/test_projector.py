import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage.transform import iradon

from fedct.core.hardware import CPU
from fedct.core.physics.projector import BackProjector, project


def test_a_disc_projects_to_its_chords():
    axis = torch.arange(96) - 47.5
    sinogram = project((axis.square() + axis[:, None].square() < 30**2).float()[None], views=12)[0]
    bins = sinogram.shape[1]
    offset = ((torch.arange(bins) + 0.5) / bins - 0.5) * 96 * 2**0.5
    chords = 2 * (30**2 - offset.square()).clamp(min=0).sqrt()
    assert (sinogram - chords)[:, offset.abs() < 27].abs().max() < 1.2


def test_back_projection_returns_each_object_to_its_place():
    image = torch.zeros(128, 128)
    image[30:50, 70:110], image[80:90, 20:40] = 1, 2
    back_project = BackProjector(128, CPU)
    sinogram = F.interpolate(project(image[None], back_project.views), back_project.bins, mode="linear")
    result = back_project(sinogram, torch.ones(129))[0]
    assert result[35:45, 75:105].mean() == pytest.approx(1, abs=0.03)
    assert result[83:87, 25:35].mean() == pytest.approx(2, abs=0.03)
    assert result[100:, 60:].mean() == pytest.approx(0, abs=0.03)


def test_noise_reconstructs_as_in_scikit_image():
    back_project = BackProjector(96, CPU)
    noise = torch.randn(1, back_project.views, back_project.bins, generator=torch.Generator().manual_seed(0))
    smooth = torch.exp(-((back_project.frequency_per_px / 0.15) ** 2))
    ours = back_project(noise, smooth)[0].numpy()

    # Resampled to scikit-image's detector, whose pitch is a pixel and whose angles start a quarter turn on.
    filtered = torch.fft.irfft(torch.fft.rfft(noise[0]) * smooth, 8 * back_project.bins).numpy() * 8
    pitch = 1 / (8 * 2**0.5)
    fine = (np.arange(filtered.shape[1]) - filtered.shape[1] // 2) * pitch
    sinogram = np.array([np.interp(np.arange(-68, 68), fine, view) for view in filtered]).T
    angles = np.arange(back_project.views) * 180 / back_project.views - 90
    theirs = iradon(sinogram, angles, output_size=96, circle=False, interpolation="cubic")
    assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.98
    assert ours.std() == pytest.approx(theirs.std(), rel=0.03)
