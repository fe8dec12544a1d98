import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner
from safetensors.torch import save_file

from fedct.cli.evaluate import command
from fedct.dicom.write_series import Derivation, write_derived
from fedct.errors import InputError
from fedct.metrics.roi import Circle
from fedct.workflows.evaluate import evaluate
from fedct.workflows.rois import Roi, read_rois
from fedct.workflows.score_tables import write_csv
from tests.dicom.ct_files import only_series, write_ct, write_stack
from tests.metrics.cases import masked_phantom, narrow_vgg, phantom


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


@pytest.fixture
def no_vgg(monkeypatch):
    """The machine has no weights, and a download fails the test."""
    monkeypatch.setattr("fedct.storage.vgg_weights.downloaded_vgg", lambda: None)
    monkeypatch.setattr("fedct.storage.vgg_weights._download", pytest.fail)


def write_patient(folder, name, *volumes_hu):
    for side, volume_hu in zip(("images", "reference"), volumes_hu, strict=True):
        for z, hu in enumerate(volume_hu):
            write_ct(folder / side / name / f"{z}.dcm", hu.astype(np.int16), z, PatientID=name)
    return folder / "images", folder / "reference"


def write_case(folder, name, volumes, direction=(1, 1, 1)):
    """As in SynthRAD; without a third volume, it has no mask."""
    places = (f"images/{name}/sct.nii", f"reference/{name}/ct.nii", f"reference/{name}/mask.nii")
    for place, voxels in zip(places, volumes, strict=False):
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        volume = sitk.GetImageFromArray(voxels.astype(np.float32))
        volume.SetDirection(np.diag(direction).ravel().tolist())
        sitk.WriteImage(volume, folder / place)
    return folder / "images", folder / "reference"


def run(sets, *options):
    result = CliRunner().invoke(command, list(map(str, [sets[0], "--reference", sets[1], *options])))
    assert result.exit_code == 0, result.exception
    return result.stdout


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
    expected = {
        "psnr": pytest.approx(32.04, abs=0.005),
        "ssim": pytest.approx(0.998, abs=0.001),
        "rmse": 10,
        "mae": 10,
        "window": [-160, 240],
        "body": False,
        "patients": 1,
        "slices": 3,
    }
    printed = json.loads(CliRunner().invoke(command, [*arguments, "--json"]).stdout)
    assert {key: printed[key] for key in expected} == expected


@pytest.mark.parametrize(("patient", "psnr"), [("L096", 30.57), ("L143", 37.94)])
def test_mayo_quarter_dose_has_its_known_score(shared, patient, psnr):
    folder = shared / "data/mayo" / patient
    assert evaluate(folder / "quarter", folder / "full").scores.psnr == pytest.approx(psnr, abs=0.005)


def test_the_interval_is_over_patients(sets):
    printed = json.loads(run(sets, "--json"))
    assert [(one["patient"], one["slices"], one["mae"]) for one in printed["per_patient"]] == [
        (1, 3, 10),
        (2, 1, 100),
    ]
    mae = printed["scores"]["mae"]
    assert (mae["n"], mae["window"]) == (2, [-1000, 1000])
    assert mae["interval"] == pytest.approx([55 - 12.7062 * 45, 55 + 12.7062 * 45], abs=0.01)
    assert "626.78" in run(sets)


def test_nothing_names_a_patient_unless_asked(tmp_path, no_vgg):
    sets = write_patient(tmp_path, "Nightingale", *phantom(2, 20, 20))
    options = ("--score", "all", "--roi", "liver", 9, 9, 3)
    shown = run(sets, *options, "--csv", tmp_path / "a.csv") + run(sets, *options, "--json")
    shown += (tmp_path / "a.csv").read_text() + repr(evaluate(*sets))
    assert "nightingale" not in shown.lower() and only_series(sets[1]).patient not in shown
    assert "Nightingale" in run(sets, "--show-paths", "--csv", tmp_path / "b.csv")
    assert "Nightingale" in (tmp_path / "b.csv").read_text()


def test_each_row_of_the_csv_names_its_window_and_nothing_is_overwritten(sets, tmp_path):
    path, result = tmp_path / "scores.csv", evaluate(*sets, (-160, 240))
    write_csv(result, path)
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    mae = [(row["patient"], float(row["value"]), row["n"]) for row in rows if row["score"] == "mae"]
    assert mae == [("1", 10, "1"), ("2", 100, "1"), ("all", 55, "2")]
    assert {(row["window_low_hu"], row["window_high_hu"]) for row in rows} == {("-160", "240")}
    with pytest.raises(InputError, match="already exists"):
        write_csv(result, path)


def test_plain_scores_load_no_torch(sets):
    arguments = ["evaluate", str(sets[0]), "--reference", str(sets[1])]
    code = f"import sys; from fedct.cli.main import main; main({arguments}, standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "55.00" in printed and "torch" not in printed.split()


def test_a_score_that_one_patient_rules_out_is_refused_by_name_and_noted_under_all(tmp_path, no_vgg):
    write_patient(tmp_path, "a", *phantom(1, 48, 48))
    sets = write_patient(tmp_path, "b", *phantom(1, 30, 48))
    result = evaluate(*sets, scores=["all"])
    assert list(result.estimates) == ["psnr", "ssim", "rmse", "mae", "fsim", "nqm"]
    assert "vif" not in result.per_patient[0].values and len(result.notes) == 4
    for name, message in (("vif", "41 x 41"), ("synthrad2023", "has none"), ("lpips", "take vgg16_distance")):
        with pytest.raises(InputError, match=message):
            evaluate(*sets, scores=["all", name])


def test_blank_slices_are_counted_and_left_out(tmp_path):
    image, reference = phantom(2, 48, 48)
    image[1] = reference[1] = -1000
    write_patient(tmp_path, "a", image, reference)
    sets = write_patient(tmp_path, "b", image[1:], reference[1:])
    result = evaluate(*sets, scores=["vif"])
    first = evaluate(sets[0] / "a/0.dcm", sets[1], scores=["vif"])
    assert result.estimates["vif"] == first.estimates["vif"] and result.estimates["psnr"].n == 2
    assert result.notes == ["Slices left out of vif, as it finds nothing to compare: 2."]
    assert json.loads(run(sets, "--score", "vif", "--json"))["per_patient"][1]["vif"] is None
    with pytest.raises(InputError, match="none of the slices"):
        evaluate(sets[0] / "b", sets[1] / "b", scores=["vif"])
    in_body = evaluate(*sets, body=True)
    assert (in_body.patients, in_body.slices) == (1, 1) and in_body.scores.psnr < 40


def test_the_frechet_distance_says_when_it_has_too_few_slices(tmp_path):
    save_file(narrow_vgg(), vgg := str(tmp_path / "vgg.safetensors"))
    for count, warned in ((10, True), (13, False)):
        sets = write_patient(tmp_path / str(count), "a", *phantom(count, 32, 32))
        result = evaluate(*sets, scores=["vgg16_frechet"], vgg=vgg)
        assert result.estimates["vgg16_frechet"].mean > 0 and "vgg16_distance" not in result.estimates
        assert f"{count} slices pooled" in result.measures["vgg16_frechet"].convention
        assert any("biased" in note for note in result.notes) == warned
    one = sets[0] / "a/0.dcm", sets[1]
    with pytest.raises(InputError, match="at least 10 slices"):
        evaluate(*one, scores=["vgg16_frechet"], vgg=vgg)
    text = run(one, "--score", "all", "--vgg", vgg)
    assert "No vgg16_frechet" in text and "VGG16 distance" in text


@pytest.mark.parametrize("direction", [(1, 1, 1), (-1, 1, -1), (1, -1, 1)])
def test_synthrad_takes_the_voxels_as_the_organisers_do_in_any_orientation(tmp_path, direction):
    sets = write_case(tmp_path, "2PA001", masked_phantom(8, 48, 40), direction)
    result = evaluate(*sets, (-160, 240), scores=["synthrad2025"])
    expected = {
        "synthrad2025_mae": 39.651225,
        "synthrad2025_psnr": 38.778342,
        "synthrad2025_ms_ssim": 0.9720321,
    }
    assert {key: result.estimates[key].mean for key in expected} == pytest.approx(expected, rel=1e-6)
    assert [result.measures[key].window_hu for key in expected] == [None, (-1024, 3071), (-1024, 3071)]


def test_a_mask_and_an_outline_are_never_averaged(tmp_path):
    write_case(tmp_path, "2PA001", masked_phantom(8, 20, 20))
    sets = write_case(tmp_path, "2PA002", phantom(8, 20, 20))
    with pytest.raises(InputError, match="cannot be averaged"):
        evaluate(*sets, body=True)
    with pytest.raises(InputError, match="a reference has none"):
        evaluate(*sets, scores=["synthrad2023"])


def test_synthrad_refuses_a_part_of_a_scan(tmp_path):
    images, reference = write_patient(tmp_path, "a", *phantom(8, 20, 20))
    assert "not the mask of the challenge" in run((images, reference), "--body", "--score", "synthrad2023")
    with pytest.raises(InputError, match="whole volumes"):
        evaluate(images / "a/3.dcm", reference, body=True, scores=["synthrad2025"])


def test_rois_lie_on_the_slices_that_their_table_names(tmp_path):
    reference = np.full((3, 12, 20), -100.0)
    reference[1, 4:7, 14:17] = 2000  # a lesion, beyond the window
    reference[:, 5, 3:6] += (-20, 0, 20)  # noise of 200 ** 0.5 HU in the background's five pixels
    write_case(tmp_path, "2PA001", (reference / 2, reference))
    sets = write_case(tmp_path, "2PA002", (reference, reference))
    (table := tmp_path / "rois.csv").write_text(
        "name,column,row,radius_px,file,slice\nlesion,15,5,1,images/2PA001/sct.nii,2\n\nbackground,4,5,1,,\n"
    )
    printed = json.loads(run(sets, "--rois", table, "--json"))
    assert (printed["lesion.mean"], printed["lesion.reference_mean"]) == (1000, 2000)
    assert printed["lesion.cnr"] == printed["lesion.reference_cnr"] == pytest.approx(2100 / 200**0.5)
    assert (printed["scores"]["lesion.cnr"]["n"], printed["scores"]["background.mean"]["n"]) == (1, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,x,y,r\na,3,3,1", "is headed"),
        ("name,column,row,radius_px", "lists no ROI"),
        ("name,column,row,radius_px\na,3,3", "Line 2"),
        ("name,column,row,radius_px\n=a(),3,3,1", "cannot name"),
        ("name,column,row,radius_px\na,3,3,1\na,4,4,1", "Rename one"),
        ("name,column,row,radius_px\na,3,3,9", "leaves the image"),
        ("name,column,row,radius_px,file\na,3,3,1,other.dcm", "not among"),
        ("name,column,row,radius_px,slice\na,3,3,1,1", "not among"),
        ("name,column,row,radius_px,file,slice\na,3,3,1,reference/1/0.dcm,2", "not among"),
    ],
)
def test_a_faulty_table_of_rois_is_refused(sets, tmp_path, text, message):
    (tmp_path / "rois.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        evaluate(*sets, rois=read_rois(tmp_path / "rois.csv"))


def test_a_background_without_noise_gives_means_and_no_cnr(sets):
    result = evaluate(*sets, rois=[Roi("water", Circle(2, 2, 1)), Roi("background", Circle(6, 5, 1))])
    assert result.estimates["water.mean"].mean - result.estimates["water.reference_mean"].mean == 55
    assert (
        "water.cnr" not in result.estimates and "No water.cnr: the background has no noise." in result.notes
    )
