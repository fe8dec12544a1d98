import logging
import shutil

import numpy as np
import pydicom
import pytest
import safetensors.torch
from PIL import Image

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU
from fedct.dicom.read_series import find_series
from fedct.errors import InputError
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import load_model, save_model
from fedct.workflows.calibrate import calibrate
from fedct.workflows.denoise import denoise
from fedct.workflows.evaluate import evaluate
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.score_site import score_calibrated
from fedct.workflows.simulate import simulate
from fedct.workflows.site_data import DataSettings, load_site_data


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Patients 0 and 1, whom no model saw, at full, half and 5% dose."""
    folder = tmp_path_factory.mktemp("scans")
    write_phantom_site(folder / "full", patients=2, slices=5, size_px=256, seed=8)
    for patient in "01":
        for name, dose in (("half", 0.5), ("low", 0.05)):
            simulate(folder / "full" / f"phantom-8-{patient}", folder / name / f"phantom-8-{patient}", dose)

    def scan(dose, patient, index=None):
        series = folder / dose / f"phantom-8-{patient}"
        return series if index is None else find_series(series).series[0].paths[index]

    return scan


@pytest.fixture
def site(trained_model, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedct"), "propagate", True)
    caplog.set_level(logging.INFO, "fedct")
    folder = SiteFolder.named("mayo")
    folder.model("corediff").parent.mkdir(parents=True)
    shutil.copy(trained_model, folder.model("corediff"))
    return folder


def psnr(images, reference):
    return evaluate(images, reference).scores.psnr


def test_one_pair_adapts_a_5_percent_model_to_half_dose(scans, site, tmp_path):
    denoise(scans("half", 1), tmp_path / "before")
    (result,) = calibrate(scans("half", 0, 2), scans("full", 0, 2))
    assert (result.calibration.paired, result.calibration.objective) == (True, "fidelity")
    assert Image.open(result.picture).width == 4 * 512
    assert denoise(scans("half", 1), tmp_path / "after").series[0].calibration == result.path
    before, after, untouched = (
        psnr(x, scans("full", 1)) for x in (tmp_path / "before", tmp_path / "after", scans("half", 1))
    )
    assert after > before + 1 and after > untouched


@pytest.mark.parametrize(("patient", "index"), [(1, 2), (0, 4)], ids=["another patient", "two slices on"])
def test_an_unpaired_slice_is_recognised_and_sets_the_noise_level(scans, site, patient, index):
    (result,) = calibrate(scans("half", 0, 2), scans("full", patient, index))
    assert (result.calibration.paired, result.calibration.objective) == (False, "texture")
    before, after = (
        abs(result.noise_hu[name] - result.noise_hu["normal_dose"]) for name in ("uncalibrated", "calibrated")
    )
    assert after < before / 2


def test_the_perceptual_objective_reads_vgg_from_a_folder(scans, site, small_vgg, tmp_path):
    safetensors.torch.save_file(small_vgg[1], tmp_path / "model.safetensors")
    (result,) = calibrate(scans("half", 0, 2), scans("full", 0, 2), objective="perceptual", vgg=str(tmp_path))
    assert result.calibration.kept and result.calibration.loss_after < 0.9 * result.calibration.loss_before


def test_a_calibration_that_a_new_model_left_behind_is_mentioned(scans, site, tmp_path, caplog):
    calibrate(scans("half", 0, 2), scans("full", 0, 2))
    denoise(scans("low", 1, 0), tmp_path / "a", model="starter", site="mayo")
    assert "another model was calibrated" not in caplog.text
    result = denoise(scans("half", 1, 0), tmp_path / "b", model="starter", site="mayo")
    assert result.series[0].calibration is None and "another model was calibrated" in caplog.text


def test_a_calibration_stays_with_its_protocol_unless_forced(scans, site, tmp_path, caplog):
    (result,) = calibrate(scans("half", 0, 2), scans("full", 0, 2))
    assert denoise(scans("low", 1), tmp_path / "a").series[0].calibration is None
    assert "Using no calibration" in caplog.text
    assert (
        denoise(scans("low", 1), tmp_path / "b", calibration=result.path).series[0].calibration == result.path
    )
    assert "across protocols" in caplog.text
    assert abs(psnr(tmp_path / "a", scans("full", 1)) - psnr(tmp_path / "b", scans("full", 1))) > 0.5
    assert denoise(scans("half", 1), tmp_path / "c", steps=1).series[0].calibration is None
    with pytest.raises(InputError, match="fitted on 2 steps, not 1"):
        denoise(scans("half", 1), tmp_path / "d", steps=1, calibration=result.path)


def test_a_calibration_stays_with_its_model(scans, site, tmp_path):
    (result,) = calibrate(scans("half", 0, 2), scans("full", 0, 2))
    save_model(
        site.model("corediff"), build_method("corediff", load_recipe("corediff", "tiny").model), {}, True
    )
    assert denoise(scans("half", 1), tmp_path / "a").series[0].calibration is None
    with pytest.raises(InputError, match="was fitted for model"):
        denoise(scans("half", 1), tmp_path / "b", calibration=result.path)
    # The untrained model is the identity, so the series must come back as it was.
    assert np.array_equal(*(find_series(x).series[0].volume().hu for x in (tmp_path / "a", scans("half", 1))))


def test_the_patient_calibrated_on_is_never_scored(scans, site):
    held_out = load_site_data(scans("full", 0).parent, DataSettings(dose_fraction=0.5)).held_out
    scored = int(held_out[0].patient == find_series(scans("full", 1)).series[0].patient)
    model = load_model(site.model("corediff"))
    calibrate(scans("half", scored, 2), scans("full", scored, 2))
    with pytest.raises(InputError, match="was fitted on them"):
        score_calibrated(site, model, held_out, CPU)
    calibrate(scans("half", 1 - scored, 2), scans("full", 1 - scored, 2))
    scores = score_calibrated(site, model, held_out, CPU)
    assert scores.protocol_matched and scores.calibrated.psnr > scores.uncalibrated.psnr + 1


@pytest.mark.parametrize(
    ("low", "normal", "options", "message"),
    [
        (("full", 0, 2), ("half", 0, 2), {}, "Swap --ldct and --ndct"),
        (("half", 0, 2), ("half", 0, 2), {}, "the same image"),
        (("half", 0, 2), ("full", 1, 2), {"objective": "fidelity"}, "not a pair"),
        (("half", 0, 2), ("full", 0, 2), {"objective": "sharp"}, "fidelity, texture, perceptual"),
        (("half", 0), ("full", 0, 2), {}, "is a folder"),
    ],
)
def test_wrong_slices_write_nothing(scans, site, low, normal, options, message):
    with pytest.raises(InputError, match=message):
        calibrate(scans(*low), scans(*normal), **options)
    assert not site.calibrations.exists()


def test_slices_of_different_sizes_are_no_pair(scans, site, phantom_site):
    other = next((phantom_site / "phantom-7-0").iterdir())
    with pytest.raises(InputError, match="add --unpaired"):
        calibrate(scans("half", 0, 2), other)
    assert calibrate(scans("half", 0, 2), other, unpaired=True)[0].calibration.objective == "texture"


def test_several_series_and_one_file(scans, site, tmp_path):
    result = denoise(scans("low", 0).parent, tmp_path / "both")
    assert [len(list(one.output.iterdir())) for one in result.series] == [5, 5]
    denoise(scans("low", 0, 0), tmp_path / "one.dcm")
    new, old = map(pydicom.dcmread, (tmp_path / "one.dcm", scans("low", 0, 0)))
    assert (
        new.SeriesInstanceUID != old.SeriesInstanceUID
        and new.ImagePositionPatient == old.ImagePositionPatient
    )
    assert psnr(tmp_path / "one.dcm", scans("full", 0, 0)) > psnr(scans("low", 0, 0), scans("full", 0, 0)) + 4
    with pytest.raises(InputError, match="already denoised"):
        denoise(tmp_path / "both", tmp_path / "twice")


def test_several_sites_must_be_told_apart(scans, site, tmp_path):
    SiteFolder.named("ucsf").path.mkdir()
    with pytest.raises(InputError, match="--site: mayo, ucsf"):
        denoise(scans("low", 0), tmp_path / "out")
    with pytest.raises(InputError, match="ucsf holds no corediff model"):
        denoise(scans("low", 0), tmp_path / "out", site="ucsf")
