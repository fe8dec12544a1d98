import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid

from fedct.core.protocol import Protocol
from fedct.core.volume import Volume
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import find_series
from fedct.dicom.write_series import Derivation, write_derived, write_new
from fedct.errors import FedctError, InputError
from tests.dicom.ct_files import (
    assert_same_geometry,
    ct_dataset,
    needs_dciodvfy,
    only_series,
    outside_circle,
    save,
    validation_errors,
    write_ct,
    write_stack,
)

RESTORATION = Derivation("denoised", "Model 1234.")


def derive(source, folder, slices=None, derivation=RESTORATION):
    folder.mkdir()
    write_derived(source, source.volume().hu if slices is None else slices, folder, derivation)
    return only_series(folder)


@pytest.mark.parametrize("seed", range(30))
def test_hu_read_back_within_rounding_and_unchanged_pixels_exactly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype, shape = (np.int16, np.uint16)[seed % 2], rng.integers(1, 40, 2)
    syntax = uid.UncompressedTransferSyntaxes[seed % 3]
    for z in range(2):
        rescale = {
            "RescaleSlope": rng.choice([1, 0.1, 2.0002442]),
            "RescaleIntercept": rng.choice([-1024, -4047.5]),
        }
        stored = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        write_ct(tmp_path / "in" / str(z), stored, z, syntax=syntax, **rescale)
    source = only_series(tmp_path / "in")
    before = source.volume().hu
    changed = rng.random(before.shape) < 0.5
    wanted = np.where(changed, rng.uniform(-1000, -800, before.shape), before).astype(np.float32)
    result = derive(source, tmp_path / "out", wanted)
    for index in range(2):
        old, new = (pydicom.dcmread(series.paths[index]) for series in (source, result))
        kept = ~changed[index] | np.isnan(before[index])
        np.testing.assert_array_equal(new.pixel_array[kept], old.pixel_array[kept])
        assert (abs(result.read(index) - wanted[index])[~kept] <= old.RescaleSlope / 2 + 1e-3).all()
    assert matching_slices(source, result) == [(0, 0), (1, 1)]


@pytest.mark.parametrize(
    ("dtype", "padding", "expected"),
    [
        (np.uint16, None, [-1024, -1024, -1024, 5000, 64511]),
        (np.uint16, ("US", 0), [-1023, -1023, -1023, 5000, 64511]),
        (np.uint16, ("US", 65535), [-1024, -1024, -1024, 5000, 64510]),
        (np.int16, ("SS", -2000), [-1499, -1499, -1024, 5000, 31743]),
    ],
)
def test_values_saturate_and_avoid_the_padding_value(tmp_path, dtype, padding, expected):
    elements = {"RescaleIntercept": -1024, "BitsStored": 12, "PixelPaddingValue": padding}
    source = only_series(write_ct(tmp_path / "a", np.full((1, 5), 1024, dtype), **elements))
    result = derive(source, tmp_path / "out", np.float32([[[-1e30, -3024, -1024, 5000, 1e30]]]))
    assert result.read(0).tolist() == [expected]


def test_a_padding_range_neither_grows_nor_moves_the_lung(tmp_path):
    outside = outside_circle()
    padding = {"PixelPaddingValue": ("SS", -1100), "PixelPaddingRangeLimit": ("SS", -950)}
    source = only_series(write_ct(tmp_path / "a", np.where(outside, -1100, 0).astype(np.int16), **padding))
    wanted = np.zeros((32, 32), np.float32)
    wanted[:8] = wanted[14:18, 14:18] = -1000
    hu = derive(source, tmp_path / "out", [wanted]).read(0)
    np.testing.assert_array_equal(np.isnan(hu), outside)
    assert (hu[14:18, 14:18] == -1000).all()


@pytest.fixture
def cluttered(tmp_path):
    dataset = ct_dataset(
        SpecificCharacterSet="ISO_IR 192",
        PatientName="山田^太郎",
        SeriesDescription="胸" * 20,
        PixelSpacing=["0.6640625000000001", "0.6640625000000001"],
        LargestImagePixelValue=("SS", 7),
        IconImageSequence=[ct_dataset()],
        LossyImageCompression="01",
        ProcedureCodeSequence=[Dataset()],
    )
    for holder in (dataset, dataset.ProcedureCodeSequence[0]):
        holder.private_block(0x0029, "ACME", create=True).add_new(1, "OB", b"OLD PIXELS")
    dataset.add_new(0x60003000, "OW", b"OLD PIXELS")
    dataset.compress(uid.RLELossless)
    dataset.preamble = b"OLD PIXELS".ljust(128)
    return save(dataset, tmp_path / "Yamada.dcm")


@pytest.mark.filterwarnings("ignore:.*(length|16 characters)")
def test_a_derived_image_is_new_labelled_and_clean(cluttered, tmp_path):
    result = derive(only_series(cluttered), tmp_path / "out", derivation=Derivation("a\\b é", "Model 1234."))
    old, new = pydicom.dcmread(cluttered), pydicom.dcmread(result.paths[0])
    assert result.denoised and result.paths[0].name == "00001.dcm"
    assert new.SeriesInstanceUID != old.SeriesInstanceUID
    assert new.file_meta.MediaStorageSOPInstanceUID == new.SOPInstanceUID != old.SOPInstanceUID
    assert new.SourceImageSequence[0].ReferencedSOPInstanceUID == old.SOPInstanceUID
    assert new.ImageType[:3] == ["DERIVED", "SECONDARY", "AXIAL"]
    assert new.SeriesDescription.startswith("a?b ? (RESEARCH ONLY) | 胸")
    assert "Model 1234." in new.DerivationDescription
    for keyword in ("PatientName", "StudyInstanceUID", "FrameOfReferenceUID", "LossyImageCompression"):
        assert new[keyword] == old[keyword]
    assert all(len(str(mm)) <= 16 and mm == pytest.approx(0.6640625, abs=1e-12) for mm in new.PixelSpacing)
    assert "LargestImagePixelValue" not in new and "IconImageSequence" not in new
    assert b"OLD PIXELS" not in result.paths[0].read_bytes()


@needs_dciodvfy
@pytest.mark.filterwarnings("ignore:.*(length|16 characters)")
def test_a_derived_image_is_valid_where_its_source_was_not(cluttered, tmp_path):
    result = derive(only_series(cluttered), tmp_path / "out")
    errors = validation_errors(result.paths[0])
    assert errors < validation_errors(cluttered)
    assert not any("Spacing" in error for error in errors)


@pytest.mark.parametrize(
    "exposure", [{"XRayTubeCurrent": 122, "ExposureTime": 500, "Exposure": 3}, {"Exposure": 61}]
)
def test_a_simulation_scales_the_dose_and_is_not_a_restoration(tmp_path, exposure):
    source = only_series(write_ct(tmp_path / "a", CTDIvol=10.0, **exposure))
    low = derive(source, tmp_path / "low", derivation=Derivation("5% dose", "Simulated.", 0.05))
    assert low.protocol.exposure_mas == pytest.approx(3.05)
    assert pydicom.dcmread(low.paths[0]).CTDIvol == 0.5
    assert not low.denoised
    restored = derive(low, tmp_path / "restored")
    assert restored.protocol == low.protocol
    assert derive(restored, tmp_path / "again", derivation=Derivation("a", "b", 0.5)).denoised


def test_repeatable_uids_are_equal_only_for_the_same_image_of_the_same_patient(tmp_path):
    uids = []
    for number, changes in enumerate(({}, {}, {"PatientID": "corrected"}, {"ConvolutionKernel": "BONE"})):
        source = only_series(write_ct(tmp_path / str(number) / "a", SOPInstanceUID="1.7", **changes))
        (path,) = write_derived(
            source, source.volume().hu, tmp_path / str(number), RESTORATION, repeatable="a"
        )
        uids.append((pydicom.dcmread(path).SeriesInstanceUID, pydicom.dcmread(path).SOPInstanceUID))
    assert uids[0] == uids[1] and len({one for pair in uids for one in pair}) == 6


def test_a_name_in_a_mislabelled_character_set_keeps_its_bytes(tmp_path):
    path = write_ct(tmp_path / "a", SpecificCharacterSet="ISO_IR 100", PatientName="Müller")
    path.write_bytes(path.read_bytes().replace(b"ISO_IR 100", b"ISO_IR 192"))
    assert b"M\xfcller" in derive(only_series(path), tmp_path / "out").paths[0].read_bytes()


def test_a_malformed_element_is_left_out_with_a_notice(tmp_path, caplog):
    path = write_ct(tmp_path / "a", TableHeight="123.5")
    path.write_bytes(path.read_bytes().replace(b"123.5", b"123,5"))
    assert "TableHeight" not in pydicom.dcmread(derive(only_series(path), tmp_path / "out").paths[0])
    assert "Table Height is malformed" in caplog.text


def test_slices_are_written_as_they_come(tmp_path):
    write_stack(tmp_path / "in", range(3))
    source = only_series(tmp_path / "in")

    def slices():
        for index in range(3):
            assert len(list((tmp_path / "out").iterdir())) == index
            yield source.read(index)

    assert len(derive(source, tmp_path / "out", slices())) == 3


def test_nothing_is_overwritten_and_no_nan_is_written(tmp_path):
    source = only_series(write_ct(tmp_path / "00001.dcm"))
    with pytest.raises(InputError, match="already exists"):
        write_derived(source, source.volume().hu + 1, tmp_path, RESTORATION)
    assert not source.read(0).any()
    with pytest.raises(FedctError, match="not numbers"):
        derive(source, tmp_path / "out", source.volume().hu * np.nan)
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("protocol", [Protocol(), Protocol("Phantom", "soft", 120, 2.5, 12.345)])
def test_a_new_series_reads_back(tmp_path, protocol):
    hu = np.random.default_rng(0).uniform(-1400, 4000, (4, 32, 32)).astype(np.float32)
    hu[:, outside_circle()] = np.nan
    volume = Volume(hu, (1 / 3, 0.7), (False, True, False, True))
    for name in "ab":
        (tmp_path / name).mkdir()
        write_new(volume, tmp_path / name, patient_id="one", protocol=protocol, description=name)
    a, b = find_series(tmp_path).series
    np.testing.assert_array_equal(a.volume().hu, np.rint(hu))
    assert (a.protocol, a.adjoins, a.denoised) == (protocol, volume.adjoins, False)
    assert a.spacing_mm == pytest.approx(volume.spacing_mm)
    assert (a.patient, a.frame_of_reference) == (b.patient, b.frame_of_reference)
    assert len(matching_slices(a, b)) == 4


@needs_dciodvfy
def test_a_new_series_and_its_derivatives_are_valid(tmp_path):
    volume = Volume(np.zeros((1, 8, 8), np.float32), (1 / 3, 1 / 3), (False,))
    protocol = Protocol("Phantom", "soft", 120, 1, 200)
    paths = write_new(volume, tmp_path, patient_id="one", protocol=protocol, description="a")
    low = derive(only_series(paths[0]), tmp_path / "low", derivation=Derivation("a", "b", 1 / 3))
    for path in (*paths, *low.paths, *derive(low, tmp_path / "restored").paths):
        assert not validation_errors(path)


@needs_dciodvfy
def test_real_images_come_back_equal_with_no_new_error(shared, tmp_path):
    paths = [series.paths[0] for series in find_series(shared / "data").series]
    paths += (shared / "data/odd/codecs").glob("CTImage.dcm_*")
    for number, path in enumerate(paths):
        source = only_series(path)
        result = derive(source, tmp_path / str(number))
        np.testing.assert_array_equal(result.read(0), source.read(0))
        assert (result.protocol, result.positions_mm) == (source.protocol, pytest.approx(source.positions_mm))
        readable = path.with_name("CTImage.dcm") if "Deflated" in path.name else path  # for dciodvfy
        assert validation_errors(result.paths[0]) <= validation_errors(readable)
        old, new = (pydicom.dcmread(file).get("LossyImageCompression") for file in (path, result.paths[0]))
        assert new == old
        if not path.name.endswith((".53.dcm", ".55.dcm", ".99.dcm")):  # which ITK cannot read
            assert_same_geometry(sitk.ReadImage(path), sitk.ReadImage(result.paths[0]))
