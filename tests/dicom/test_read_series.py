import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from pydicom import uid
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation

from fedct.core.protocol import Protocol
from fedct.dicom.index import Index
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import find_series, slice_in_series
from fedct.errors import InputError
from tests.dicom.ct_files import only_series, write_ct, write_stack


def values(series):
    return series.volume().hu[:, 0, 0].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_any_orientation_is_ordered_along_its_normal_with_its_gap(tmp_path, seed, caplog):
    rng = np.random.default_rng(seed)
    row, column, normal = Rotation.from_quat(rng.normal(size=4)).as_matrix().T
    step_mm, tilt, origin = rng.uniform(0.3, 5), rng.uniform(-0.5, 0.5), rng.uniform(-500, 500, 3)
    missing = int(rng.integers(1, 7))
    kept = [place for place in range(8) if place != missing]
    thickness_mm = round(step_mm * rng.uniform(1, 3), 3)
    for name, place in zip(rng.permutation(7), kept, strict=True):
        write_ct(
            tmp_path / str(name),
            z=place,
            InstanceNumber=8 - place,
            SliceThickness=thickness_mm,
            ImagePositionPatient=(origin + place * step_mm * (normal + tilt * column)).round(3).tolist(),
            ImageOrientationPatient=(np.r_[row, column] + rng.uniform(-1e-6, 1e-6, 6)).round(7).tolist(),
        )
    series = only_series(tmp_path)
    assert values(series) == kept
    assert series.positions_mm == pytest.approx(origin @ normal + np.array(kept) * step_mm, abs=0.01)
    assert series.adjoins == tuple(place not in (0, missing + 1) for place in kept)
    assert "1 gap among 7 slices" in caplog.text


@pytest.mark.parametrize(
    ("heights_mm", "thickness_mm", "expected"),
    [
        ([0], 1, ""),
        ([0, 1, 2], 2, "++"),
        ([0, 4], 3, "-"),
        ([0, 10, 20], 1, "--"),
        ([0, 0.62, 1.25, 1.88], 0.625, "+++"),
        ([0, 2, 4, 8], None, "++-"),
        ([0, 40], None, "-"),
    ],
)
def test_slices_adjoin_only_where_they_touch(tmp_path, heights_mm, thickness_mm, expected):
    write_stack(tmp_path, heights_mm, SliceThickness=thickness_mm)
    assert only_series(tmp_path).adjoins == (False, *(sign == "+" for sign in expected))


def test_a_change_of_thickness_is_no_gap_but_a_sideways_jump_is(tmp_path):
    write_stack(tmp_path / "base", [0, 2, 4, 6, 8], SliceThickness=2)
    write_stack(tmp_path / "vault", [12, 18, 24], SliceThickness=6)
    write_ct(tmp_path / "aside", SliceThickness=6, ImagePositionPatient=[40, 0, 30])
    assert only_series(tmp_path).adjoins == (False, *[True] * 7, False)


def test_a_subset_adjoins_only_where_the_series_does(tmp_path):
    write_stack(tmp_path, [0, 1, 2, 3, 9])
    volume = only_series(tmp_path).volume([1, 2, 0, 3, -1])
    assert volume.hu[:, 0, 0].tolist() == [1, 2, 0, 3, 9]
    assert volume.adjoins == (False, True, False, False, False)
    assert (volume.hu.dtype, volume.spacing_mm) == (np.float32, (0.5, 0.75))


def test_every_file_of_an_untidy_export_is_used_or_named(tmp_path, caplog):
    first = write_stack(tmp_path / "Müller" / "深い", [0, 1, 2])
    write_stack(tmp_path / "b", [5, 6], PatientID="P2", SeriesInstanceUID="1.5")
    write_ct(tmp_path / "b" / "stray", np.zeros((4, 4), np.int16), PatientID="P2", SeriesInstanceUID="1.5")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "scan.nii.gz").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "knot").symlink_to(tmp_path / "knot")
    (tmp_path / "empty").mkdir()
    zipfile.ZipFile(tmp_path / "export.zip", "w").writestr("a", "b")
    os.mkfifo(tmp_path / "pipe")
    shutil.copy(first[0], tmp_path / "copy")
    write_ct(tmp_path / "renamed", z=1)
    write_ct(tmp_path / ".hidden", z=3)
    write_ct(tmp_path / ".fedct-1.partial" / "draft", z=3)
    write_ct(tmp_path / "scout", z=3, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    found = find_series(tmp_path)
    assert [values(series) for series in found.series] == [[0, 1, 2], [5, 6]]
    reasons = {
        ".fedct-1.partial": "unfinished",
        ".hidden": "hidden",
        "stray": "stray",
        "copy": "duplicate",
        "empty": "empty folder",
        "export.zip": "unpack",
        "knot": "not a regular file",
        "loop": "read already",
        "notes.txt": "not a DICOM file",
        "pipe": "not a regular file",
        "renamed": "duplicate",
        "scan.nii.gz": "damaged",
        "scout": "scout",
    }
    assert [path.name for path, _ in found.skipped] == list(reasons)
    for path, reason in found.skipped:
        assert reasons[path.name] in reason
        assert str(path) in caplog.text


@pytest.mark.parametrize("told_by", ["acquisition", "folder"])
def test_two_passes_over_the_same_positions_become_two_series(tmp_path, told_by):
    for z in range(3):
        for number in (1, 2):
            name, acquisition = (f"{number}/{z}", 1) if told_by == "folder" else (f"{number}-{z}", number)
            stored = np.full((4, 4), 10 * number + z, np.int16)
            write_ct(tmp_path / name, stored, z, AcquisitionNumber=acquisition, SOPInstanceUID=f"1.{z}")
    assert [values(series) for series in find_series(tmp_path).series] == [[10, 11, 12], [20, 21, 22]]


@pytest.mark.parametrize(("offset_hu", "reason"), [(3, "lossy copy"), (200, "several different images")])
def test_a_lossy_image_is_a_copy_only_if_it_looks_like_one(tmp_path, offset_hu, reason):
    write_stack(tmp_path, [0, 1])
    write_ct(tmp_path / "lossy", np.full((8, 10), offset_hu, np.int16), LossyImageCompression="01")
    assert reason in dict(find_series(tmp_path).skipped)[tmp_path / "lossy"]


def test_files_that_cost_no_slice_are_told_from_those_that_do_also_by_a_stored_index(tmp_path):
    paths = write_stack(tmp_path, [0, 1, 2])
    shutil.copy(paths[1], tmp_path / "copy")
    write_ct(tmp_path / "stray", np.zeros((4, 4), np.int16), z=7)
    write_ct(tmp_path / "scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_ct(tmp_path / "mr", Modality="MR")
    write_ct(tmp_path / "no-hu", z=3, RescaleSlope=None)
    write_ct(tmp_path / "rival", np.full((8, 10), 99, np.int16), z=2)
    first = find_series(tmp_path, index=(index := Index(tmp_path)))
    for found in (first, find_series(tmp_path, index=Index(tmp_path, index.dumps()))):
        assert {path.name for path, _ in found.needless} == {"copy", "mr", "scout", "stray"}
        assert {path.name for path, _ in set(found.skipped) - found.needless} == {"2.dcm", "no-hu", "rival"}


def test_rivals_for_one_position_are_both_left_out(tmp_path):
    write_stack(tmp_path, [0, 1, 2, 3])
    write_ct(tmp_path / "rival", np.full((8, 10), 99, np.int16), z=2)
    found = find_series(tmp_path)
    assert values(found.series[0]) == [0, 1, 3]
    assert [path.name for path, _ in found.skipped] == ["2.dcm", "rival"]


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ({"PatientID": "ab1"}, {"PatientID": " AB1", "PatientName": "New^Name"}, True),
        ({"PatientID": "1", "PatientName": "Doe^J"}, {"PatientID": None, "PatientName": "DOE^J^^"}, True),
        ({"PatientID": "1", "StudyInstanceUID": "1.9"}, {"PatientID": "2", "StudyInstanceUID": "1.9"}, True),
        ({"PatientID": None}, {"PatientID": ""}, True),
        *(
            (
                {"PatientID": "Anonymous", "PatientName": "L067_FD_3_1"},
                {"PatientID": "Anonymous", "PatientName": name, "StudyInstanceUID": "1.9"},
                same,
            )
            for name, same in (("L067_QD_3_SHARP_1", True), ("L096_FD_3_1", False))
        ),
        (
            {"SpecificCharacterSet": "ISO_IR 100", "PatientID": "Zoë"},
            {"SpecificCharacterSet": "ISO_IR 192", "PatientID": "Zoë", "StudyInstanceUID": "1.9"},
            True,
        ),
        *(
            (*({"PatientID": id_, "PatientName": "A^B", "PatientBirthDate": born} for id_ in "12"), same)
            for born, same in (("19620304", True), ("19000101", False), ("", False))
        ),
    ],
)
def test_one_person_has_one_key(tmp_path, a, b, same):
    write_ct(tmp_path / "a", SeriesInstanceUID="1.1", **a)
    write_ct(tmp_path / "b", SeriesInstanceUID="1.2", **b)
    first, second = find_series(tmp_path).series
    assert (first.patient == second.patient) == same


def test_a_key_is_opaque_and_outlasts_new_data(tmp_path):
    alone = only_series(write_ct(tmp_path / "a", PatientID="MARKER")).patient
    write_ct(tmp_path / "b", PatientID="MARKER", StudyInstanceUID="1.1", SeriesInstanceUID="1.2")
    assert {series.patient for series in find_series(tmp_path).series} == {alone}
    assert "marker" not in alone.lower()


def test_the_protocol_takes_the_median_of_current_times_time(tmp_path):
    scanner = {
        "Manufacturer": "Acme",
        "ManufacturerModelName": "One",
        "ConvolutionKernel": "B30f",
        "KVP": 120,
    }
    for z, current_ma in enumerate((100, 500, 200)):
        write_ct(tmp_path / str(z), z=z, XRayTubeCurrent=current_ma, ExposureTime=500, Exposure=3, **scanner)
    assert only_series(tmp_path).protocol == Protocol("Acme One", "B30f", 120, 1, 100)


def test_a_file_finds_its_series_beside_it_even_as_a_duplicate(tmp_path):
    paths = write_stack(tmp_path, [2, 0, 1])
    write_ct(tmp_path / "other", z=3, SeriesInstanceUID="1.9")
    write_ct(tmp_path / "below" / "deeper", z=3)
    copy = shutil.copy(paths[2], tmp_path / "z")
    for path in (paths[2], copy):
        series, index = slice_in_series(path)
        assert (values(series), index, series.paths[index]) == ([0, 1, 2], 1, path)


def test_a_dicomdir_names_its_files_in_any_case_and_tells_which_are_missing(tmp_path):
    disc, required = (
        FileSet(),
        {"StudyDate": "20200202", "StudyTime": "1200", "StudyID": "1", "SeriesNumber": 1},
    )
    for z in range(3):
        disc.add(write_ct(tmp_path / "a", z=z, InstanceNumber=z, **required))
    disc.write(tmp_path / "disc")
    first, second, third = sorted((tmp_path / "disc").rglob("IM*"))
    second.rename(second.with_name(f"{second.name.lower()}.;1"))
    third.unlink()
    write_ct(tmp_path / "disc" / "unlisted", z=9)
    found = find_series(tmp_path / "disc" / "DICOMDIR")
    assert (values(found.series[0]), found.series[0].paths[0]) == ([0, 1], first)
    assert found.skipped == [(third, "in the DICOMDIR, but missing")]
    assert values(only_series(tmp_path / "disc")) == [0, 1, 9]


def test_nothing_usable_is_an_error_that_says_why(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        find_series(tmp_path / "missing")
    with pytest.raises(InputError, match="empty"):
        find_series(tmp_path)
    with pytest.raises(InputError, match="is a folder"):
        slice_in_series(tmp_path)
    write_ct(tmp_path / "mr", SOPClassUID=uid.MRImageStorage)
    with pytest.raises(InputError, match="mr: not a CT image but MR Image Storage"):
        find_series(tmp_path)


def test_a_file_that_changes_after_indexing_is_not_misread(tmp_path):
    series = only_series(write_ct(tmp_path / "a"))
    write_ct(tmp_path / "a", SeriesDescription="moves the pixels")
    with pytest.raises(InputError, match="changed"):
        series.read(0)
    (tmp_path / "a").unlink()
    with pytest.raises(InputError, match="cannot be read"):
        series.read(0)


def test_slices_match_by_position_on_one_grid(tmp_path):
    write_stack(tmp_path / "a", [0, 1, 2, 3])
    write_stack(tmp_path / "b", [1.004, 2.5, 3, 4], PixelSpacing=[0.500001, 0.75])
    a = only_series(tmp_path / "a")
    assert matching_slices(a, only_series(tmp_path / "b")) == [(1, 0), (3, 2)]
    for other in (
        {"PixelSpacing": [0.75, 0.5]},
        {"ImagePositionPatient": [0.75, 0, 0]},
        {"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0]},
        {"stored": np.zeros((8, 8), np.int16)},
    ):
        assert matching_slices(a, only_series(write_ct(tmp_path / "c", **other))) == []


def test_reading_writing_and_scoring_load_no_heavy_library():
    code = "import sys, fedct.dicom.write_series, fedct.workflows.evaluate; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "scipy", "skimage"} & set(loaded.split())


def test_real_sites_adjoin_throughout_and_mayo_nowhere(shared):
    sites, mayo = (find_series(shared / "data" / name) for name in ("sites", "mayo"))
    assert not sites.skipped and not mayo.skipped
    assert [len({series.patient for series in found.series}) for found in (sites, mayo)] == [9, 2]
    assert all(all(series.adjoins[1:]) for series in sites.series)
    assert not any(any(series.adjoins) for series in mayo.series)
