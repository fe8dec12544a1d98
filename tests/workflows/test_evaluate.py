import json

import numpy as np
import pytest
from click.testing import CliRunner

from fedct.cli.evaluate import command
from fedct.dicom.write_series import Derivation, write_derived
from fedct.errors import InputError
from fedct.workflows.evaluate import evaluate
from tests.dicom.ct_files import only_series, write_ct, write_stack


@pytest.fixture
def sets(tmp_path):
    """Three slices of one patient are off by 10 HU; the one slice of another, at the same place, by 100."""
    for patient, slices, error_hu in (("1", 3, 10), ("2", 1, 100)):
        folder = tmp_path / "reference" / patient
        write_stack(folder, range(slices)[::-1], PatientID=patient, SeriesInstanceUID=f"1.{patient}")
        source, output = only_series(folder), tmp_path / "images" / patient
        output.mkdir(parents=True)
        write_derived(source, source.volume().hu + error_hu, output, Derivation("a", "b"))
    return tmp_path / "images", tmp_path / "reference"


def test_each_patient_counts_once(sets):
    result = evaluate(*sets)
    assert (result.patients, result.slices, result.scores.mae) == (2, 4, 55)
    assert result.scores.psnr == pytest.approx((46.02 + 26.02) / 2, abs=0.005)


def test_a_single_file_finds_its_partner(sets):
    images, reference = sets
    for where in (reference, reference / "1/2.dcm"):
        assert evaluate(images / "1/00001.dcm", where).scores.mae == 10


def test_two_visits_at_the_same_positions_are_told_apart(tmp_path):
    for visit in (1, 2):
        stored, uids = np.full((8, 8), 100 * visit, np.int16), {"FrameOfReferenceUID": f"1.{visit}"}
        write_ct(tmp_path / "images" / str(visit), stored + 3, **uids)
        write_ct(tmp_path / "reference" / str(3 - visit), stored, **uids)
    assert evaluate(tmp_path / "images", tmp_path / "reference").scores.mae == 3


@pytest.mark.parametrize(
    ("side", "elements", "message"),
    [
        (0, {"PatientID": "3"}, "no image of the patient"),
        (0, {"z": 7}, "no reference slice on its grid at 7 mm"),
        (0, {"PixelSpacing": [2, 2]}, r"of 2 x 2 mm.*of 0.5 x 0.75 mm"),
        (0, {}, "both match"),
        (1, {}, "could be the reference"),
        (1, {"z": 7}, "no image for 1 of the reference's 5 slices"),
    ],
)
def test_mismatched_sets_are_refused(sets, side, elements, message):
    write_ct(sets[side] / "extra", **{"PatientID": "1", "SeriesInstanceUID": "1.9"} | elements)
    with pytest.raises(InputError, match=message):
        evaluate(*sets)


def test_the_command_names_its_window_and_counts(sets):
    arguments = [str(sets[0] / "1"), "--reference", str(sets[1] / "1"), "--window", "-160", "240"]
    text = CliRunner().invoke(command, arguments).stdout
    assert "32.04" in text and "[-160, 240] HU" in text
    assert json.loads(CliRunner().invoke(command, [*arguments, "--json"]).stdout) == {
        "psnr": pytest.approx(32.04, abs=0.005),
        "ssim": pytest.approx(0.998, abs=0.001),
        "rmse": 10,
        "mae": 10,
        "window": [-160, 240],
        "body": False,
        "patients": 1,
        "slices": 3,
    }


@pytest.mark.parametrize(("patient", "psnr"), [("L096", 30.57), ("L143", 37.94)])
def test_mayo_quarter_dose_has_its_known_score(shared, patient, psnr):
    folder = shared / "data/mayo" / patient
    assert evaluate(folder / "quarter", folder / "full").scores.psnr == pytest.approx(psnr, abs=0.005)
