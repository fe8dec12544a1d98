import shutil

import numpy as np
import pydicom
import pytest

from fedct.dicom.read_series import find_series
from fedct.errors import InputError
from fedct.workflows.denoise import denoise
from fedct.workflows.evaluate import evaluate
from fedct.workflows.simulate import simulate
from fedct.workflows.site_data import DataSettings, index_site, load_site_data
from fedct.workflows.split import split_patients
from fedct.workflows.train import train


@pytest.fixture
def site(phantom_site, tmp_path):
    return shutil.copytree(phantom_site, tmp_path / "site")


def test_patients_are_split_whole(site):
    simulate(site / "phantom-7-0", site / "low", 0.25)
    data = load_site_data(site, DataSettings(held_out_share=0.5))
    assert (data.training_patients, len({one.patient for one in data.held_out})) == (2, 2)
    trained = np.concatenate([one.load().reference_hu.numpy() for one in data.training_series])
    for one in data.held_out:
        assert min(np.abs(trained - hu).mean((1, 2)).min() for hu in one.load()[1]) > 5


def test_a_patient_who_trained_is_never_held_out_later(tmp_path):
    rng, trained = np.random.default_rng(0), set()
    for _ in range(30):
        present = {str(n) for n in rng.choice(60, rng.integers(1, 30))}
        split = split_patients(present, 0.3, tmp_path / "split.json")
        trained |= set(split.training)
        assert split.training and {*split.training, *split.held_out} == present
        assert not trained & set(split.held_out)


def test_real_pairs_are_found_whatever_their_names_and_train_as_they_are(site):
    simulate(site / "phantom-7-1", site / "a-full-dose", 0.1)
    (pair,) = [one for sources in index_site(site).values() for one in sources if one.low]
    assert pair.low.paths[0].parent.name == "a-full-dose"
    assert pair.dose_fraction == pytest.approx(0.1, rel=0.25)
    series = load_site_data(site, DataSettings(held_out_share=0)).training_series
    (real,) = [one.load() for one in series if not one.simulated]
    assert np.array_equal((real.reference_hu + real.noise_hu).numpy(), pair.low.volume().hu)


def test_a_sharper_kernel_is_not_a_lower_dose(site):
    simulate(site / "phantom-7-1", site / "sharp", 0.25)
    for path in (site / "sharp").iterdir():
        dataset = pydicom.dcmread(path)
        dataset.ConvolutionKernel = "LUNG"
        dataset.save_as(path)
    assert not any(one.low for sources in index_site(site).values() for one in sources)


def test_the_mayo_pairs_are_recognised(shared):
    sources = [one for found in index_site(shared / "data" / "mayo").values() for one in found]
    assert [one.low.paths[0].parent.name for one in sources] == ["quarter", "quarter"]
    assert [one.dose_fraction for one in sources] == pytest.approx([0.25, 0.25], abs=0.07)


def test_denoised_series_never_train(site, trained_model):
    denoise(site / "phantom-7-0", site / "denoised", model=trained_model)
    assert load_site_data(site, DataSettings(held_out_share=0)).training_slices == 24


def test_max_slices_thins_every_patient_evenly(site):
    data = load_site_data(site, DataSettings(held_out_share=0, max_slices=12))
    assert (data.training_slices, data.training_patients) == (12, 4)


def test_training_beats_the_input_and_can_go_on_from_a_model(site, tmp_path):
    first = train(site, tmp_path / "first", preset="tiny", dose_fraction=0.1)
    assert first.scores.patients == 1 and first.scores.restored.psnr > first.scores.input.psnr + 2
    second = train(
        site,
        tmp_path / "second",
        init=first.model,
        steps=1,
        dose_fraction=0.1,
        config={"training": {"learning_rate": 1e-4}},
    )
    assert second.scores.restored.psnr > first.scores.input.psnr + 2


def test_simulation_repeats_by_seed_and_marks_its_dose(site, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        simulate(site / "phantom-7-0", tmp_path / name, 0.25, seed=seed)
    a, b, c = (find_series(tmp_path / name).series[0] for name in "abc")
    assert np.array_equal(a.volume().hu, b.volume().hu) and not np.array_equal(a.volume().hu, c.volume().hu)
    assert a.protocol.exposure_mas == 50


@pytest.mark.parametrize("patient", ["L096", "L143"])
def test_simulated_noise_is_close_to_mayos_real_quarter_dose(shared, tmp_path, patient):
    folder = shared / "data" / "mayo" / patient
    simulate(folder / "full", tmp_path / "simulated", 0.25)
    ours, real = (
        evaluate(path, folder / "full").scores.psnr for path in (tmp_path / "simulated", folder / "quarter")
    )
    assert ours == pytest.approx(real, abs=1.5)


@pytest.mark.parametrize("dose", [0, 25, -1, float("nan")])
def test_an_impossible_dose_is_refused(site, tmp_path, dose):
    with pytest.raises(InputError, match="a quarter is"):
        simulate(site, tmp_path / "out", dose)
