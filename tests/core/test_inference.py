import numpy as np
import pytest
import torch

from fedct.core import inference
from fedct.core.hardware import CPU, choose_device
from fedct.core.inference import Blend, Restorer
from fedct.core.physics.phantoms import generate_phantom
from fedct.errors import FedctError, InputError
from fedct.storage.model_file import load_model
from fedct.workflows.train import train

SCAN = generate_phantom(11, slices=5, size_px=128).scan
BODY = SCAN.hu > -500


@pytest.fixture
def method(trained_model):
    return load_model(trained_model).method


@pytest.fixture
def bfloat16_hardware(monkeypatch):
    monkeypatch.setattr(inference, "fastest_precision", lambda device: torch.bfloat16)


def restored(restorer, hu=SCAN.hu, adjoins=SCAN.adjoins, **options):
    return np.stack(list(restorer.restore(hu.__getitem__, adjoins, **options)))


def test_padding_and_values_out_of_range_pass_through_exactly(method):
    hu = SCAN.hu.copy()
    hu[:, :9, :9], hu[:, 60, 60], hu[:, 70, 70] = np.nan, 8123.5, -1450
    result = restored(Restorer(method), hu, blend=Blend(method.schedule(), (0.1, 0.3, 0.6)))
    assert np.array_equal(np.isnan(result), np.isnan(hu))
    assert (result[:, 60, 60] == 8123.5).all() and (result[:, 70, 70] == -1450).all()
    assert np.abs(result - hu)[:, 9:12, :12].max() < 30  # the padding does not bleed into the air beside it


def test_a_slice_depends_on_its_adjoining_neighbours_alone(method):
    restorer, adjoins = Restorer(method, CPU, "float32"), (False, True, False, True, True)
    whole = restored(restorer, adjoins=adjoins)
    assert np.allclose(whole[:2], restored(restorer, SCAN.hu[:2], (False, True)), atol=0.01)
    assert np.allclose(whole[[1, 4]], restored(restorer, adjoins=adjoins, indices=[1, 4]), atol=0.01)
    assert np.abs(whole[1] - restored(restorer)[1]).max() > 1


def test_a_long_series_is_read_as_it_is_needed(method):
    reads = []
    stream = Restorer(method).restore(
        lambda index: reads.append(index) or SCAN.hu[0], (False, *[True] * 9999)
    )
    next(stream)
    stream.close()
    assert reads == sorted(set(reads)) and len(reads) < 12


@pytest.mark.parametrize(
    ("scaling", "rate", "steps"),
    [({}, 0.005, 150), ({"input_zero_hu": -1024, "input_unit_hu": 4096, "output_unit_hu": 4096}, 0.001, 400)],
)
def test_16_bits_stay_within_one_hu_on_a_trained_model(
    phantom_site, tmp_path, bfloat16_hardware, scaling, rate, steps
):
    config = {"model": scaling, "training": {"learning_rate": rate, "steps": steps}}
    method = load_model(train(phantom_site, tmp_path / "model", preset="tiny", config=config).model).method
    noisy = SCAN.hu + 40 * np.random.default_rng(0).standard_normal(SCAN.hu.shape, np.float32)
    fast, exact = Restorer(method), restored(Restorer(method, CPU, "float32"), noisy)
    error = (restored(fast, noisy) - exact)[BODY]
    assert fast.precision == torch.bfloat16 and np.abs(exact - noisy)[BODY].mean() > 3
    assert np.sqrt(np.mean(error**2)) < 1 and abs(error.mean()) < 0.5


def test_a_model_that_16_bits_would_shift_runs_in_float32(method, bfloat16_hardware):
    method.network.output.weight.data *= 20
    restorer = Restorer(method)
    assert np.array_equal(restored(restorer), restored(Restorer(method, CPU, "float32")))
    assert restorer.precision == torch.float32


def test_a_result_that_is_not_finite_is_never_returned(method):
    method.network.output.bias.data.fill_(3e38)
    with pytest.raises(FedctError, match="not finite"):
        restored(Restorer(method))


@pytest.mark.parametrize("weights", [(0.5, 0.6), (-0.5, 1.5), (np.nan, 1.0)])
def test_a_blend_cannot_shift_hu(weights):
    with pytest.raises(ValueError, match="sum to 1"):
        Blend((9,), weights)


def test_an_absent_device_is_named():
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        choose_device("cuda:99")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_trains_and_agrees_with_the_cpu(phantom_site, tmp_path):
    result = train(phantom_site, tmp_path / "model", preset="tiny", device="cuda")
    assert result.scores.restored.psnr > result.scores.input.psnr + 1
    method = load_model(result.model).method
    error = restored(Restorer(method, CPU, "float32")) - restored(Restorer(method, choose_device("cuda")))
    assert np.sqrt(np.mean(error[BODY] ** 2)) < 1
