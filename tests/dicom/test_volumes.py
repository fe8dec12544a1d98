"""NIfTI and MetaImage, with SimpleITK as the outside reader and writer.

fedct uses it for MetaImage too, so there MONAI and ITK's own wrappers give a second opinion.
"""

import gzip
import os
import subprocess
import sys
import tracemalloc
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import find_series, survey
from fedct.errors import InputError
from fedct.workflows.denoise import denoise
from fedct.workflows.evaluate import evaluate
from tests.dicom.ct_files import (
    assert_same_geometry,
    needs_dciodvfy,
    only_series,
    outside_circle,
    validation_errors,
    write_ct,
    write_stack,
)

SUFFIXES = (".nii", ".nii.gz", ".mha", ".mhd")
HU = np.random.default_rng(0).integers(-1000, 3000, (5, 12, 14)).astype(np.int16)


def write_volume(path, hu=HU, direction=(1, 0, 0, 0, 1, 0, 0, 0, 1), order=None, compress=False):
    image = sitk.GetImageFromArray(hu)
    image.SetSpacing((0.75, 0.75, 3))
    image.SetOrigin((-10, 20, 30))
    image.SetDirection(direction)
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, order) if order else image, path, compress)
    return path


def read_dicom(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


@pytest.mark.parametrize("order", ["LPS", "RAS", "LAI", "PIR", "SAL"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_order_of_axes_gives_the_slices_of_the_dicom_series(tmp_path, suffix, order):
    for z, hu in enumerate(HU):
        write_ct(
            tmp_path / "dicom" / str(z),
            hu,
            ImagePositionPatient=[-10, 20, 30 + 3 * z],
            PixelSpacing=[0.75] * 2,
        )
    series = only_series(write_volume(tmp_path / f"a{suffix}", order=order, compress=order == "RAS"))
    np.testing.assert_array_equal(series.volume().hu, HU)
    assert matching_slices(series, only_series(tmp_path / "dicom")) == [(z, z) for z in range(5)]
    assert series.adjoins == (False, *[True] * 4)


@pytest.mark.parametrize("seed", range(12))
def test_an_identity_model_returns_any_volume_with_its_values_and_geometry(tmp_path, identity_model, seed):
    rng = np.random.default_rng(seed)
    direction = Rotation.from_quat(rng.normal(size=4)).as_matrix() * [1, rng.choice([-1, 1]), 1]
    hu = rng.uniform(-3000, 40_000 if seed % 3 else 4000, rng.integers(2, 20, 3))
    hu = hu.astype((np.int16, np.int32, np.float32)[seed % 3])
    source = write_volume(tmp_path / f"a{SUFFIXES[seed % 4]}", hu, direction.flatten())
    output = tmp_path / f"b{rng.choice(SUFFIXES)}"
    denoise(source, output, model=identity_model)
    before, after = sitk.ReadImage(source), sitk.ReadImage(output)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(after), hu)
    assert_same_geometry(before, after)
    assert only_series(output).denoised and not only_series(source).denoised


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("suffix", [".mha", ".mhd"])
def test_monai_and_fedct_read_each_others_metaimage(tmp_path, identity_model, suffix):
    from monai.data import ITKReader, ITKWriter

    affine = nibabel.affines.from_matvec(Rotation.random(rng=0).as_matrix() * [0.5, 0.5, 3], [-10, 20, 30])
    writer = ITKWriter(np.int16)
    writer.set_data_array(HU.T, channel_dim=None)
    writer.set_metadata({"affine": affine}, resample=False)
    writer.write(tmp_path / f"a{suffix}")
    for name in ("b.nii", f"c{suffix}"):
        denoise(tmp_path / f"a{suffix}", tmp_path / name, model=identity_model)
    nifti, reader = nibabel.load(tmp_path / "b.nii"), ITKReader()
    voxels, facts = reader.get_data(_kept := reader.read(tmp_path / f"c{suffix}"))  # the voxels are a view
    for found_hu, found_affine in ((nifti.dataobj, nifti.affine), (voxels, facts["affine"])):
        np.testing.assert_array_equal(found_hu, HU.T)
        np.testing.assert_allclose(found_affine, affine, atol=1e-5)


def test_volumes_need_neither_of_the_libraries_that_take_seconds_to_load(tmp_path):
    code = """import pathlib, sys; sys.modules.update(monai=None, itk=None, torch=None)
from fedct.dicom.derivation import Derivation
from fedct.dicom.read_series import find_series
from fedct.dicom.write_volume import write_volume
for path in map(pathlib.Path, sys.argv[1:]):
    (series,) = find_series(path).series
    write_volume(series, series.volume().hu, path.with_stem("b"), Derivation("copy", "A copy."))"""
    paths = [write_volume(tmp_path / name) for name in ("a.nii", "a.mha")]
    subprocess.run([sys.executable, "-c", code, *paths], check=True, timeout=60)


def test_an_uncompressed_nifti_is_read_by_slice_and_not_once_it_has_changed(tmp_path):
    hu = np.tile(HU, (40, 10, 10))
    series = only_series(path := write_volume(tmp_path / "a.nii", hu))
    tracemalloc.start()
    last_hu, (_, peak_bytes) = series.read(-1), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(last_hu, hu[-1])
    assert peak_bytes < hu.nbytes / 10
    os.truncate(path, 1000)
    with pytest.raises(InputError, match="changed while"):
        series.read(-1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")
def test_a_path_that_simpleitk_cannot_take_is_refused(tmp_path, identity_model):
    latin = tmp_path / os.fsdecode(b"Zo\xeb.mha")
    with pytest.raises(InputError, match="UTF-8"):
        denoise(write_volume(tmp_path / "a.mha"), latin, model=identity_model)
    with pytest.raises(InputError, match="UTF-8"):
        only_series((tmp_path / "a.mha").rename(latin)).volume()


@pytest.mark.parametrize("seed", range(6))
def test_dicom_becomes_a_volume_and_dicom_again_at_the_same_places(tmp_path, identity_model, seed):
    row, column, normal = Rotation.random(rng=seed).as_matrix().T
    hu = np.where(outside_circle(12), -2000, HU[:, :, :12]).astype(np.int16)
    for z in range(5):
        place = {
            "ImagePositionPatient": (7 + 2.5 * z * normal).round(6).tolist(),
            "ImageOrientationPatient": np.r_[row, column].round(8).tolist(),
        }
        write_ct(
            tmp_path / "in" / str(z), hu[z], PixelSpacing=[0.5, 0.5], PixelPaddingValue=("SS", -2000), **place
        )
    denoise(tmp_path / "in", volume := tmp_path / f"a{SUFFIXES[seed % 4]}", model=identity_model)
    denoise(tmp_path / "in", tmp_path / "out", model=identity_model)
    for image in (sitk.ReadImage(volume), read_dicom(tmp_path / "out")):
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image), hu)
        assert_same_geometry(image, read_dicom(tmp_path / "in"))


@needs_dciodvfy
def test_a_volume_becomes_valid_dicom_that_scores_as_its_source(tmp_path, identity_model):
    source = write_volume(tmp_path / "Zoë 7" / "ct.nii.gz", order="RAS")
    denoise(source, tmp_path / "out", model=identity_model)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_dicom(tmp_path / "out")), HU)
    assert read_dicom(tmp_path / "out").GetOrigin() == (-10, 20, 30)
    assert not validation_errors(tmp_path / "out" / "00001.dcm")
    assert evaluate(tmp_path / "out", source).scores.mae == 0


def test_scaled_values_metres_and_nan_are_honoured(tmp_path, identity_model):
    affine = np.diag([-0.001, -0.001, 0.003, 1])
    image = nibabel.Nifti1Image(
        np.where(HU > 2900, np.nan, (HU + 1024) / 2).T[..., None].astype(np.float32), affine
    )
    image.header.set_xyzt_units("meter")
    image.header.set_slope_inter(2, -1024)
    image.to_filename(tmp_path / "a.nii")
    denoise(tmp_path / "a.nii", tmp_path / "b.nii", model=identity_model)
    for name in ("a.nii", "b.nii"):
        series = only_series(tmp_path / name)
        np.testing.assert_array_equal(series.volume().hu, np.where(HU > 2900, np.nan, HU))
        assert (*series.spacing_mm, series.protocol.thickness_mm) == pytest.approx((1, 1, 3))


@pytest.mark.parametrize(
    ("heights_mm", "shift_mm", "fault"), [([0, 1, 3], 0, "gap"), ([0, 1, 2], 0.3, "tilted")]
)
def test_a_volume_is_not_written_where_it_would_move_slices(
    tmp_path, identity_model, heights_mm, shift_mm, fault
):
    for z in heights_mm:
        write_ct(tmp_path / "in" / str(z), ImagePositionPatient=[0, shift_mm * z, z])
    with pytest.raises(InputError, match=fault):
        denoise(tmp_path / "in", tmp_path / "a.nii", model=identity_model)
    assert [path.name for path in tmp_path.iterdir() if path.name != "home"] == ["in"]


def test_neither_file_of_a_metaimage_is_overwritten(tmp_path, identity_model):
    write_stack(tmp_path / "in", [0, 1])
    (tmp_path / "a.raw").write_text("mine")
    with pytest.raises(InputError, match=r"a\.raw already exists"):
        denoise(tmp_path / "in", tmp_path / "a.mhd", model=identity_model)
    with pytest.raises(InputError, match="cannot hold '%'"):
        denoise(tmp_path / "in", tmp_path / "25% dose.mhd", model=identity_model)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cut_volume_is_never_read_as_values(tmp_path, suffix, compress):
    path = write_volume(tmp_path / f"a{suffix}", compress=compress)
    assert not survey(tmp_path, decode="all").skipped
    data = max(tmp_path.glob("a.*"), key=lambda file: file.stat().st_size)
    whole = data.read_bytes()
    for length in (0, 100, len(whole) // 2, len(whole) - 2):
        data.write_bytes(whole[:length])
        with pytest.raises(InputError, match=rf"a{suffix}: truncated"):
            only_series(path).volume()


def test_what_is_not_one_volume_in_hu_is_refused(tmp_path):
    write_volume(tmp_path / "shifted.nii", np.where(HU > 2900, -2000, HU + 1024))
    (path := write_volume(tmp_path / "wider.mha")).write_bytes(
        path.read_bytes().replace(b"MET_SHORT", b"MET_CHAR")
    )
    write_volume(tmp_path / "scaled.mha", (HU / 1000).astype(np.float32))
    nibabel.Nifti1Image(np.zeros((4, 4, 4, 2), np.int16), np.eye(4)).to_filename(tmp_path / "phases.nii")
    (tmp_path / "far.mhd").write_text("DimSize = 2 2 2\nElementType = MET_CHAR\nElementDataFile = ../x.raw\n")
    reasons = {
        "far.mhd": "beside it",
        "phases.nii": "4 dimensions",
        "scaled.mha": "not in HU",
        "shifted.nii": "not in HU",
        "wider.mha": "more voxels",
    }
    found = survey(tmp_path, decode="all")
    assert not found.series and [path.name for path, _ in found.skipped] == list(reasons)
    assert all(reasons[path.name] in reason for path, reason in found.skipped)


@pytest.mark.parametrize(
    ("paths", "patients"),
    [
        ("brain/2BA001/ct brain/2BA001/cbct brain/2BA002/ct", "aab"),
        ("imagesTr/liver_0 imagesTr/liver_1", "ab"),
        ("full/case1 full/case2 low/case1", "aba"),
        ("case1_ct case1_low_dose case2_ct", "aab"),
        ("p1/arterial p1/venous p2/arterial", "aab"),
        ("p1/phase1 p1/phase2 p2/phase1", "aab"),
        ("dose10/case1 dose25/case1 dose25/case2", "aab"),
        ("L067/1mm/ct L067/3mm/ct L096/1mm/ct", "aab"),
        ("p1/planning/ct p1/week1/ct p2/week1/ct", "aab"),
        ("noisy/anna clean/anna noisy/bert", "aab"),
        ("full_1mm_L067 full_3mm_L067 full_1mm_L096", "aab"),
        ("p1/this p1/that", "aa"),
        ("p1/x1 p1/x2 p2/x1", "aaa"),
        ("one/anna two/anna one/bert", "aaa"),
    ],
)
def test_paths_tell_whose_a_volume_is_and_in_doubt_join_patients(tmp_path, paths, patients):
    files = [write_volume(tmp_path / "data" / f"{path}.nii") for path in paths.split()]
    keys = {series.place: series.patient for series in find_series(tmp_path / "data").series}
    assert [[keys[a] == keys[b] for a in files] for b in files] == [
        [a == b for a in patients] for b in patients
    ]


def test_a_conversion_beside_its_dicom_is_the_same_patient(tmp_path):
    for z, hu in enumerate(HU):
        write_ct(
            tmp_path / "a" / str(z), hu, ImagePositionPatient=[-10, 20, 30 + 3 * z], PixelSpacing=[0.75] * 2
        )
    write_volume(tmp_path / "b" / "ct.nii", order="RAS")
    dicom, volume = find_series(tmp_path).series
    assert dicom.patient == volume.patient


def test_volumes_that_are_joined_in_doubt_become_dicom_of_different_patients(tmp_path, identity_model):
    for name in ("alice", "bob"):
        write_volume(tmp_path / "in" / name / "x1.nii")
    denoise(tmp_path / "in", tmp_path / "out", model=identity_model)
    assert [len({one.patient for one in find_series(tmp_path / name).series}) for name in ("in", "out")] == [
        1,
        2,
    ]


@pytest.mark.parametrize("codes", [(0, 0), (1, 2)])
def test_a_nifti_keeps_both_of_its_orientations_or_their_lack(tmp_path, identity_model, codes):
    image = nibabel.Nifti1Image(HU.T, None)
    image.set_qform(np.diag([1, 1, 3, 1]), codes[0])
    image.set_sform(np.diag([1, 1, 3, 1]) + 50 * np.eye(4, k=3), codes[1])
    type(image)(HU.T, None, image.header).to_filename(tmp_path / "a.nii")
    denoise(tmp_path / "a.nii", tmp_path / "b.nii", model=identity_model)
    assert_same_geometry(sitk.ReadImage(tmp_path / "a.nii"), sitk.ReadImage(tmp_path / "b.nii"))
    np.testing.assert_array_equal(*(nibabel.load(tmp_path / name).affine for name in ("a.nii", "b.nii")))


def test_an_offset_follows_links_and_spares_what_fedct_wrote(tmp_path, identity_model):
    write_volume(tmp_path / "data" / "linac" / "a.mha", HU + 1024).rename(
        tmp_path / "data" / "linac" / "A.MHA"
    )
    (tmp_path / "data" / "fedct-manifest.yaml").write_text("offset_hu: {linac: -1024}")
    (tmp_path / "link").symlink_to(tmp_path / "data" / "linac")
    denoise(tmp_path / "link", tmp_path / "link" / "b.nii", model=identity_model)
    np.testing.assert_array_equal(
        [one.volume().hu for one in find_series(tmp_path / "link").series], [HU, HU]
    )
    with pytest.raises(InputError, match="would not be followed"):
        find_series(tmp_path)


def test_volumes_that_are_joined_in_doubt_share_no_personal_calibration(tmp_path):
    for name in ("a_jones_cbct", "a_jones_ct", "a_smith_cbct"):
        write_volume(tmp_path / f"{name}.nii")
    cbct, ct, other = find_series(tmp_path).series
    assert cbct.patient == other.patient
    assert cbct.sure_patient == ct.sure_patient != other.sure_patient


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_absurd_sizes_are_refused_by_name_in_little_memory(tmp_path):
    header = nibabel.Nifti1Header()
    for name, shape in (("vast", (32000,) * 3), ("large", (1024, 1024, 1024))):
        header.set_data_shape(shape)
        header["vox_offset"] = 352
        (tmp_path / f"{name}.nii").write_bytes(header.binaryblock + bytes(999))
        (tmp_path / f"{name}.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(999)))
        text = "DimSize = {} {} {}\nElementType = MET_SHORT\nCompressedData = True\nElementDataFile = LOCAL\n"
        (tmp_path / f"{name}.mha").write_bytes(text.format(*shape).encode() + zlib.compress(bytes(999)))
    whole = write_ct(tmp_path / "length", ImageComments="mark").read_bytes()
    (tmp_path / "length").write_bytes(whole.replace(b"LT\x04\x00mark", b"UT\0\0\xf0\xff\xff\xfe"))
    (tmp_path / "pixels").write_bytes(whole[:-164] + b"\xf0\xff\xff\xfe" + whole[-160:])
    write_ct(tmp_path / "rows", Rows=65535, Columns=65535)
    with (tmp_path / "sparse").open("wb") as file:
        file.write(whole[:400])
        file.truncate(2**33)
    code = (
        "import resource, sys, pathlib; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30));"
        "from fedct.dicom.read_series import find_series; find_series(pathlib.Path(sys.argv[1]))"
    )
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=path.name):
            find_series(path)
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path], capture_output=True, text=True, timeout=60
    )
    assert "holds no usable CT slice" in result.stderr and "emory" not in result.stderr.replace(
        str(tmp_path), ""
    )
