import warnings

import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from fedct.dicom.read_series import find_series
from fedct.dicom.write_series import Derivation, write_derived
from fedct.errors import InputError
from tests.dicom.ct_files import (
    ENCODERS,
    ct_dataset,
    only_series,
    outside_circle,
    save,
    save_compressed,
    write_ct,
)

HU = np.random.default_rng(0).integers(-500, 1500, (32, 32)).astype(np.int16) * 2


def read(path):
    return only_series(path).read(0)


def nested_dataset(syntax):
    """Sequences of undefined length, whose items hold elements that the reader must not take for its own."""
    dataset = ct_dataset(HU, syntax=syntax, ImageComments="long " * 2000)
    inner, outer = ct_dataset(RescaleIntercept=77), Dataset()
    outer.IconImageSequence = [inner]
    outer.add_new(0x00091001, "OB", bytes(20_000))
    dataset.ContentSequence = [outer, Dataset()]
    inner.is_undefined_length_sequence_item = outer.is_undefined_length_sequence_item = True
    outer["IconImageSequence"].is_undefined_length = dataset["ContentSequence"].is_undefined_length = True
    return dataset


def test_each_slice_has_its_own_rescale_and_sign(tmp_path):
    write_ct(tmp_path / "a", HU, 0)
    write_ct(tmp_path / "b", (HU + 1024).astype(np.uint16), 1, RescaleIntercept=-1024, BitsStored=12)
    write_ct(tmp_path / "c", HU // 2 - 5, 2, RescaleSlope=2, RescaleIntercept=10)
    write_ct(tmp_path / "d", HU * 4, 3, RescaleSlope=0.25)
    write_ct(tmp_path / "e", (HU + 1024).astype(np.uint16) | 0x8000, 4, RescaleIntercept=-1024, BitsStored=12)
    write_ct(tmp_path / "f", HU & 0x1FFF, 5, BitsStored=13)
    np.testing.assert_array_equal(only_series(tmp_path).volume().hu, [HU] * 6)


@pytest.mark.parametrize("syntax", uid.UncompressedTransferSyntaxes, ids=lambda syntax: syntax.keyword)
def test_every_uncompressed_syntax_reads_past_sequences(tmp_path, syntax):
    np.testing.assert_array_equal(read(save(nested_dataset(syntax), tmp_path / "a")), HU)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("syntax", ENCODERS)
def test_every_lossless_compression_gives_equal_hu(tmp_path, syntax, signed):
    stored = HU if signed else (HU + 1024).astype(np.uint16)
    dataset = ct_dataset(stored, RescaleIntercept=0 if signed else -1024)
    series = only_series(save_compressed(dataset, [stored], syntax, tmp_path / "a"))
    np.testing.assert_array_equal(series.read(0), HU)
    (path,) = write_derived(series, [series.read(0)], tmp_path, Derivation("a", "b"))
    np.testing.assert_array_equal(pydicom.dcmread(path).pixel_array, stored)
    assert "LossyImageCompression" not in pydicom.dcmread(path)


def test_meta_information_without_a_preamble_is_read(tmp_path):
    path = write_ct(tmp_path / "a", HU)
    path.write_bytes(path.read_bytes()[132:])
    np.testing.assert_array_equal(read(path), HU)


@pytest.mark.parametrize("implicit", [True, False])
def test_a_dataset_without_a_preamble_is_read(tmp_path, implicit):
    dataset = ct_dataset(HU)
    del dataset.file_meta
    dataset.save_as(tmp_path / "a", implicit_vr=implicit, little_endian=True)
    np.testing.assert_array_equal(read(tmp_path / "a"), HU)


@pytest.mark.parametrize(
    ("dtype", "fill", "elements"),
    [
        (np.int16, -2000, {"PixelPaddingValue": ("SS", -2000)}),
        (np.int16, -2000, {"PixelPaddingValue": ("US", 63536)}),
        (np.int16, -2000, {"PixelPaddingValue": ("SS", -32768)}),
        (np.int16, -476, {}),
        (np.int16, -100, {"PixelPaddingValue": ("SS", -200), "PixelPaddingRangeLimit": ("SS", -50)}),
        (np.int16, -100, {"PixelPaddingValue": ("US", 65486), "PixelPaddingRangeLimit": ("US", 65336)}),
        (np.uint16, 0, {"PixelPaddingValue": ("US", 0)}),
        (np.uint16, 63536, {}),
        (np.uint16, 63536, {"PixelPaddingValue": ("SS", -2000)}),
        (np.uint16, 63536, {"PixelPaddingValue": ("US", 63536), "BitsStored": 12}),
    ],
)
def test_padding_is_nan_and_is_written_back(tmp_path, dtype, fill, elements):
    outside = outside_circle()
    stored = np.where(outside, fill, HU.astype(int) + 1024).astype(dtype)
    series = only_series(write_ct(tmp_path / "a", stored, RescaleIntercept=-1024, **elements))
    np.testing.assert_array_equal(series.read(0), np.where(outside, np.nan, HU))
    (path,) = write_derived(series, [HU.astype(np.float32)], tmp_path, Derivation("a", "b"))
    np.testing.assert_array_equal(pydicom.dcmread(path).pixel_array, stored)
    np.testing.assert_array_equal(read(path), series.read(0))


@pytest.mark.parametrize("value", [-1024, 0])
def test_a_padding_value_that_tissue_has_too_punches_no_holes(tmp_path, value):
    stored = np.where(outside_circle(), value, 41).astype(np.int16)
    stored[10:20, 10:20] = value
    hu = read(write_ct(tmp_path / "round", stored, PixelPaddingValue=("SS", value)))
    np.testing.assert_array_equal(np.isnan(hu), outside_circle())
    cropped = stored[8:24, 12:24]  # the lung now reaches the border
    assert not np.isnan(read(write_ct(tmp_path / "cut", cropped, PixelPaddingValue=("SS", value)))).any()


@pytest.mark.parametrize(
    ("elements", "reason"),
    [
        ({"RescaleIntercept": None}, "Rescale Intercept"),
        ({"RescaleSlope": 0}, "Rescale Slope"),
        ({"RescaleType": "MGML"}, "not HU"),
        ({"RescaleType": "US", "ImageType": ["DERIVED", "SECONDARY"]}, "not HU"),
        ({"ModalityLUTSequence": [Dataset()]}, "lookup table"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, "Secondary Capture"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "EFF_ATOMIC_NUM"]}, "another quantity"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]}, "slab"),
        ({"Modality": "PT"}, "not a CT"),
        ({"NumberOfFrames": 3}, "multi-frame"),
        ({"SamplesPerPixel": 3}, "greyscale"),
        ({"Rows": 65535, "Columns": 65535}, "65535 x 65535"),
        ({"Rows": 9}, "needs 180"),
        ({"Rows": 4}, "needs 80"),
        ({"BitsAllocated": 32}, "bits"),
        ({"ImagePositionPatient": None}, "Image Position"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "Image Orientation"),
        ({"PixelSpacing": [0, 1]}, "Pixel Spacing"),
    ],
)
def test_what_cannot_be_put_in_hu_is_refused_by_name(tmp_path, elements, reason):
    with pytest.raises(InputError, match=f"odd.dcm: .*{reason}"):
        find_series(write_ct(tmp_path / "odd.dcm", **elements))


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless]
)
def test_a_file_cut_anywhere_is_refused_while_indexing(tmp_path, syntax):
    dataset = ct_dataset(HU) if syntax.is_compressed else ct_dataset(HU, syntax=syntax)
    if syntax.is_compressed:
        dataset.compress(syntax)
    whole = save(dataset, tmp_path / "a").read_bytes()
    np.testing.assert_array_equal(read(tmp_path / "a"), HU)
    for length in range(0, len(whole) - 4, 7):
        (tmp_path / "a").write_bytes(whole[:length])
        with pytest.raises(InputError):
            find_series(tmp_path / "a")


def test_a_damaged_header_never_ends_in_a_traceback(tmp_path):
    rng = np.random.default_rng(0)
    extras = {"SeriesNumber": 2, "XRayTubeCurrent": 99, "CTDIvol": 3.0, "SpecificCharacterSet": "ISO_IR 100"}
    whole = write_ct(tmp_path / "a", SeriesDescription="é", **extras).read_bytes()
    refused = 0
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[rng.integers(132, len(whole) - 160)] = rng.integers(256)
        (tmp_path / "a").write_bytes(damaged)
        try:
            with warnings.catch_warnings(action="error"):
                series = only_series(tmp_path / "a")
                (path,) = write_derived(series, [series.read(0)], tmp_path, Derivation("a", "b", 0.5))
        except InputError:
            refused += 1
        else:
            np.testing.assert_array_equal(read(path), series.read(0))
            path.unlink()
    assert 0 < refused < 600


def test_a_stream_that_aborts_the_codec_costs_only_its_file(tmp_path):
    good = ct_dataset(HU)
    good.compress(uid.RLELossless)
    bad = ct_dataset(HU, syntax=uid.JPEGLosslessSV1)
    bad.PixelData = encapsulate([b"\xff\xd8\xff\xc3\x00\x0b\x63" + bytes(99)])
    with pytest.raises(InputError, match=r"bad: .*damaged"):
        read(save(bad, tmp_path / "bad"))
    np.testing.assert_array_equal(read(save(good, tmp_path / "good")), HU)


def test_real_codecs_agree(shared):
    folder = shared / "data/odd/codecs"
    stored = pydicom.dcmread(folder / "CTImage.dcm").pixel_array
    expected = np.where(stored == -2000, np.nan, stored - 1024)
    for path in folder.glob("CTImage.dcm_*"):
        ending = path.stem.rpartition(".")[2]
        lossy_hu = {"50": 200, "51": 80, "53": 80, "55": 80, "81": 2, "91": 9}.get(ending, 0)
        np.testing.assert_allclose(read(path), expected, atol=lossy_hu)
        assert only_series(path).headers[0].shared.storage.lossy == bool(lossy_hu)
    for refused, reason in (("codecs/CT0012*", "another quantity"), ("misc/eCT*", "another quantity")):
        with pytest.raises(InputError, match=reason):
            read(next(folder.parent.glob(refused)))


def test_a_hole_in_a_jpeg_stream_is_not_read_as_pixels(shared, tmp_path):
    content = bytearray(next((shared / "data/odd/codecs").glob("*.70.dcm")).read_bytes())
    content[90_000:90_500] = bytes(500)
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read(tmp_path / "a")


def test_real_series_have_the_hu_that_pydicom_gives(shared):
    for series in find_series(shared / "data").series:
        dataset = pydicom.dcmread(series.paths[-1])
        hu = pydicom.pixels.apply_rescale(dataset.pixel_array, dataset)
        np.testing.assert_array_equal(series.read(-1), np.where(hu <= -1500, np.nan, hu))
