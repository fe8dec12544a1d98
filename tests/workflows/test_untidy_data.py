"""`data check`, the manifest, and training and denoising on exports that nobody has tidied."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from fedct.dicom.manifest import find_manifest, said_of
from fedct.dicom.read_series import find_series
from fedct.errors import InputError
from fedct.workflows.calibrate import calibrate
from fedct.workflows.check_data import check_data
from fedct.workflows.denoise import denoise
from fedct.workflows.evaluate import evaluate
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.simulate import simulate
from fedct.workflows.site_data import DataSettings, load_site_data
from tests.dicom.ct_files import only_series, write_ct, write_stack

ALL_TRAIN = DataSettings(held_out_share=0)


@pytest.fixture
def site(phantom_site, tmp_path):
    return shutil.copytree(phantom_site, tmp_path / "site")


def retag(folder, **elements):
    for path in folder.iterdir():
        dataset = pydicom.dcmread(path)
        dataset.update(elements)
        dataset.save_as(path)


def damage_inside(path):
    """The file stays whole, so only decoding shows it."""
    dataset = pydicom.dcmread(path)
    dataset.compress(uid.RLELossless, generate_instance_uid=False)
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(200)])
    dataset.save_as(path)


def test_of_twenty_studies_one_empty_and_one_truncated_eighteen_train(tmp_path, caplog):
    write_phantom_site(site := tmp_path / "site", patients=20, slices=1, size_px=32)
    empty, cut = (next((site / f"phantom-0-{n}").iterdir()) for n in (3, 4))
    empty.unlink()
    cut.write_bytes(cut.read_bytes()[:-100])
    assert load_site_data(site, ALL_TRAIN).training_patients == 18
    assert f"{empty.parent}: an empty folder" in caplog.text and f"{cut}: truncated" in caplog.text


def test_damage_inside_a_stream_costs_one_slice_in_training_and_one_series_in_denoising(
    site, tmp_path, identity_model, caplog
):
    damage_inside(bad := site / "phantom-7-2" / "00003.dcm")
    assert load_site_data(site, ALL_TRAIN).training_slices == 23
    assert f"Left out {bad}" in caplog.text
    result = denoise(site, tmp_path / "out", model=identity_model)
    assert [path for path, _ in result.skipped] == [bad]
    assert [len(series) for series in find_series(tmp_path / "out").series] == [6, 6, 6]
    unusable = [
        [one.path for one in check_data(site, quick=quick).series if not one.usable]
        for quick in (True, False)
    ]
    assert unusable == [[], [bad]]


def test_the_command_lists_every_series_with_its_reason_the_pairs_and_the_split(site):
    simulate(site / "phantom-7-0", site / os.fsdecode(b"caf\xe9"), 0.25)
    write_stack(site / "scouts", [0, 1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_ct(site / "report", SOPClassUID=uid.XRayRadiationDoseSRStorage, SeriesInstanceUID="1.8")
    own = {"PatientID": "phantom-7-1", "SeriesInstanceUID": "1.9", "SeriesDescription": "MPR\x1b[2J"}
    write_ct(site / "coronal", ImageOrientationPatient=[1, 0, 0, 0, 0, -1], **own)
    (site / "notes.txt").write_text("hello")

    def run(*options):
        command = [sys.executable, "-m", "fedct", "data", "check", site, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    result = json.loads(run("--json"))
    assert [one["slices"] for one in result["series"] if one["usable"] and not one["reason"]] == [6] * 5
    unusable = [(one["slices"], one["reason"]) for one in result["series"] if not one["usable"]]
    for (slices, reason), expected in zip(
        unusable, [(1, "coronal"), (1, "Dose SR"), (2, "scout")], strict=True
    ):
        assert slices == expected[0] and expected[1] in reason
    (pair,) = result["pairs"]
    assert pair["reference"] == str(site / "phantom-7-0") and pair["dose_fraction"] == pytest.approx(
        0.25, abs=0.07
    )
    assert result["skipped"] == [[str(site / "notes.txt"), "not a DICOM file"]]
    data = load_site_data(site, DataSettings())
    assert result["split"] == {"training": list(data.training), "held_out": [data.held_out[0].patient]}
    text = run()
    assert "5 of 8 series can train" in text and "\x1b" not in text


def test_the_mayo_layouts_pair_by_patient_thickness_and_kernel(site, tmp_path):
    """As the 2016 challenge names its series, and as the archive's later collection does, with projections."""
    for number, patient in enumerate(("L067", "L096")):
        for mm, kernel in ((1, "B30f"), (3, "B30f"), (3, "D45f")):
            for dose, mark in (("full", "FD"), ("quarter", "QD")):
                folder = (
                    tmp_path / "2016" / f"{mm}mm {kernel}" / f"{dose}_{mm}mm" / patient / f"{dose}_{mm}mm"
                )
                simulate(site / f"phantom-7-{number}", folder, 1 if dose == "full" else 0.25)
                names = {"PatientID": "Anonymous", "PatientName": f"{patient}_{mark}_{mm}_1"}
                retag(
                    folder,
                    **names,
                    StudyInstanceUID=uid.generate_uid(),
                    SliceThickness=mm,
                    ConvolutionKernel=kernel,
                )
    later = tmp_path / "2016" / "LDCT-and-Projection-data" / "C002"
    shutil.copytree(site / "phantom-7-2", later / "1.000000-Full Dose Images-1")
    simulate(site / "phantom-7-2", later / "1.000000-Low Dose Images-2", 0.1)
    write_stack(
        later / "301.000000-Full dose projections-3", [0, 1], SOPClassUID=uid.SecondaryCaptureImageStorage
    )
    result = check_data(tmp_path / "2016")
    assert [len(side) for side in result.split.values()] == [2, 1] and len(result.pairs) == 7
    for pair in result.pairs:
        assert (
            str(pair.degraded).replace("quarter", "full").replace("Low", "Full")[:-1]
            == str(pair.reference)[:-1]
        )


def test_a_manifest_settles_patients_pairs_kinds_and_the_split(site):
    simulate(site / "phantom-7-0", site / "low [1]", 0.25)
    retag(site / "low [1]", PatientID="other", StudyInstanceUID="1.9", ConvolutionKernel="another")
    assert not check_data(site).pairs
    (site.parent / "fedct-manifest.yaml").write_text(
        "pairs: [{degraded: 'site/low [1]', reference: site/phantom-7-0}]\n"
        "patients: {twice: [site/phantom-7-1, site/phantom-7-2]}\n"
        "cone_beam: [site/phantom-7-2]\nexclude: [site/*-3]\nheld_out: [site/phantom-7-1]\n"
    )
    result = check_data(site)
    series = {one.path.name: one for one in result.series}
    assert (result.pairs[0].degraded.name, result.pairs[0].reference.name) == ("low [1]", "phantom-7-0")
    assert series["low [1]"].patient == series["phantom-7-0"].patient == result.split["training"][0]
    assert series["phantom-7-2"].patient == series["phantom-7-1"].patient == result.split["held_out"][0]
    assert series["phantom-7-2"].kind == "axial CBCT" and "phantom-7-3" not in series
    data = load_site_data(site, DataSettings())
    assert [one.simulated for one in data.training_series] == [False] and len(data.held_out) == 1


def test_what_a_manifest_says_of_a_series_holds_for_its_copies_and_its_results(
    site, tmp_path, identity_model
):
    shutil.copytree(site / "phantom-7-3", site / "2019")
    (site / "fedct-manifest.yaml").write_text("patients: {a: phantom-7-3}\nheld_out: phantom-7-3\nexclude:\n")
    assert [(one.path.name, one.split) for one in check_data(site).series if one.split != "training"] == [
        ("2019", "held_out")
    ]
    denoise(site / "2019", tmp_path / "out", model=identity_model)
    assert evaluate(tmp_path / "out", site / "phantom-7-3").scores.mae == 0


def test_a_patient_who_has_trained_is_not_held_out_under_another_name(site, tmp_path):
    load_site_data(site, ALL_TRAIN, split_file=tmp_path / "split.json")
    (site / "fedct-manifest.yaml").write_text("patients: {new: phantom-7-1}\nheld_out: phantom-7-1")
    data = load_site_data(site, DataSettings(), split_file=tmp_path / "split.json")
    assert (data.training_patients, data.held_out) == (3, [])


def test_a_split_of_the_first_format_is_honoured(site, tmp_path):
    split = check_data(site).split
    (path := tmp_path / "split.json").write_text(
        json.dumps({"version": 1, "training": split["held_out"], "held_out": []})
    )
    assert split["held_out"][0] in load_site_data(site, DataSettings(), split_file=path).training


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exclude: [phantom-9]", "no such file"),
        ("exclude: [p**]", "must stand alone"),
        ("pair: []", "Did you mean 'pairs'"),
        ("pairs: [{degraded: ., reference: phantom-7-0}]", "holds 4 series"),
        ("pairs: [{degraded: phantom-7-0, reference: phantom-7-0}]", "another series"),
        ("patients: {a: phantom-7-0, b: phantom-7-0}", "two different things"),
        ("offset_hu: {phantom-7-0: 5}", "only for NIfTI"),
    ],
)
def test_a_wrong_manifest_is_an_error_that_names_it(site, text, message):
    (site / "fedct-manifest.yaml").write_text(text)
    with pytest.raises(InputError, match=f"fedct-manifest.yaml.*{message}"):
        check_data(site)


@pytest.mark.parametrize(
    "name", ["fedct-manifest.yml", "../fedct-manifest.yaml.txt", "phantom-7-0/fedct_manifest.yaml"]
)
def test_a_misnamed_manifest_is_not_passed_by(site, name):
    (stray := site / name).write_text("exclude: '*'")
    with pytest.raises(
        InputError, match=f"{stray.name} would not be followed. Rename it fedct-manifest.yaml"
    ):
        check_data(site)


def test_a_manifest_that_cannot_be_reached_is_not_passed_by(site):
    (site / "fedct-manifest.yaml").symlink_to("unmounted/fedct-manifest.yaml")
    with pytest.raises(InputError, match=r"fedct-manifest\.yaml"):
        check_data(site)


def test_an_entry_for_a_file_is_nearer_than_one_for_all_below_a_folder(site):
    file = next((site / "phantom-7-0").iterdir())
    (site / "fedct-manifest.yaml").write_text(
        f"cone_beam: ['phantom-7-0/**']\nnot_cone_beam: [{file.relative_to(site)}]"
    )
    table = find_manifest(site).cone_beam
    assert [said_of(str(path), table) for path in (file, file.with_name("other"))] == [False, True]


def test_a_misnamed_copy_beside_the_manifest_does_no_harm(site):
    for name in ("fedct-manifest.yaml", "fedct-manifest.yml"):
        (site / name).write_text("exclude: phantom-7-3")
    assert len(check_data(site).series) == 3


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha"])
def test_synthrad_cases_train_and_score_inside_their_masks(site, tmp_path, identity_model, suffix):
    for number in (0, 1):
        case = tmp_path / "Task2" / "pelvis" / f"2PA00{number}"
        simulate(site / f"phantom-7-{number}", case / f"ct{suffix}", 1)
        simulate(site / f"phantom-7-{number}", tmp_path / f"{number}.nii", cbct=True)
        sitk.WriteImage(sitk.ReadImage(tmp_path / f"{number}.nii") + 1024 * number, case / f"cbct{suffix}")
        mask = sitk.ReadImage(case / f"ct{suffix}") > -500
        mask[:96] = 0
        sitk.WriteImage(mask, case / f"mask{suffix}")
    shifted = case / f"cbct{suffix}"
    sitk.WriteImage(sitk.Maximum(sitk.ReadImage(shifted), 0), shifted)
    assert [one.path for one in check_data(tmp_path / "Task2").series if not one.usable] == [shifted]
    (tmp_path / "Task2" / "fedct-manifest.yaml").write_text(f"offset_hu: {{'*/2PA001/cbct{suffix}': -1024}}")

    data = load_site_data(tmp_path / "Task2", DataSettings(), "cone_beam")
    (trained,), (held_out,) = data.training_series, data.held_out
    assert not trained.simulated
    for reference_hu in (trained.load().reference_hu.numpy(), held_out.load()[1]):
        assert np.isnan(reference_hu[..., :96]).all() and not np.isnan(reference_hu[:, 96, 100]).any()
    cbct_hu, ct_hu = (
        sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in (shifted, case / f"ct{suffix}")
    )
    errors_hu = np.abs((cbct_hu - 1024).clip(-1000, 1000) - ct_hu.clip(-1000, 1000))
    expected = errors_hu.mean((1, 2), where=sitk.GetArrayFromImage(mask) > 0).mean()
    assert evaluate(shifted, case, body=True).scores.mae == pytest.approx(expected)


def test_two_volumes_calibrate_on_the_slice_that_is_named(site, tmp_path, trained_model):
    simulate(site / "phantom-7-0", tmp_path / "low", 0.5)
    for name, source in (("low.nii", tmp_path / "low"), ("full.nii", site / "phantom-7-0")):
        simulate(source, tmp_path / name, 1)
    slices = (tmp_path / "low" / "00002.dcm", site / "phantom-7-0" / "00002.dcm")
    (expected,) = calibrate(*slices, model=trained_model)
    (fit,) = calibrate(tmp_path / "low.nii", tmp_path / "full.nii", slice_number=2, model=trained_model)
    assert fit.calibration.paired and fit.calibration.blend == expected.calibration.blend


def test_an_identity_model_returns_every_readable_real_image(shared, tmp_path, identity_model):
    inputs = [
        *(shared / "data/odd/codecs").glob("CT[I12]*"),
        shared / "data/odd/misc",
        shared / "data/odd/non-square",
    ]
    for number, path in enumerate(inputs):
        denoise(path, tmp_path / str(number), model=identity_model)
        source, result = only_series(path), only_series(tmp_path / str(number))
        np.testing.assert_array_equal(result.volume().hu, source.volume().hu)
        assert result.grid.matches(source.grid) and result.positions_mm == pytest.approx(source.positions_mm)
