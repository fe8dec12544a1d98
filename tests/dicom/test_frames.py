"""Enhanced multi-frame CT, as highdicom converts it and as a scanner writes it."""

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid

from fedct.core.protocol import Protocol
from fedct.dicom.read_series import find_series
from fedct.dicom.write_series import Derivation, write_derived
from fedct.errors import InputError
from tests.dicom.ct_files import (
    ct_dataset,
    needs_dciodvfy,
    only_series,
    save,
    save_compressed,
    validation_errors,
)

HU = np.random.default_rng(0).integers(-500, 1500, (3, 16, 20)).astype(np.int16)
ORDER = (2, 0, 1)  # of the frames' positions


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return [dataset]


def enhanced(syntax=uid.ExplicitVRLittleEndian, **shared):
    """Each frame has its own intercept, and they are stored out of order."""
    absent = dict.fromkeys(
        ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness", "RescaleSlope")
    )
    frames = [HU[z] + 100 * z for z in ORDER]
    dataset = ct_dataset(
        np.concatenate(frames),
        syntax=syntax,
        **absent,
        RescaleIntercept=None,
        SOPClassUID=uid.EnhancedCTImageStorage,
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        Rows=16,
        NumberOfFrames=3,
        ContentQualification="PRODUCT",
    )
    groups = {
        "PixelMeasuresSequence": item(PixelSpacing=[0.5, 0.75], SliceThickness=2),
        "PlaneOrientationSequence": item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        "CTImageFrameTypeSequence": item(FrameType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]),
        "CTReconstructionSequence": item(ConvolutionKernel="FC13", ConvolutionKernelGroup="SOFT_TISSUE"),
        "CTXRayDetailsSequence": item(KVP=120),
        "CTExposureSequence": item(ExposureTimeInms=500.0, XRayTubeCurrentInmA=80.5, ExposureInmAs=40.25),
        "FrameAnatomySequence": item(FrameLaterality="U"),
    }
    dataset.SharedFunctionalGroupsSequence = item(**groups | shared)
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=[-3, 4, 2 * z]),
            PixelValueTransformationSequence=item(
                RescaleSlope=1, RescaleIntercept=-100 * z, RescaleType="HU"
            ),
            FrameContentSequence=item(StackID="1", InStackPositionNumber=z + 1, FrameAcquisitionNumber=1),
        )[0]
        for z in ORDER
    ]
    return dataset, frames


@pytest.mark.parametrize("syntax", uid.UncompressedTransferSyntaxes, ids=lambda syntax: syntax.keyword)
def test_frames_are_ordered_and_rescaled_each_by_its_own_groups(tmp_path, syntax):
    series = only_series(save(enhanced(syntax)[0], tmp_path / "a"))
    np.testing.assert_array_equal(series.volume().hu, HU)
    assert (series.positions_mm, series.spacing_mm) == ((0, 2, 4), (0.5, 0.75))
    assert series.adjoins == (False, True, True)
    assert series.protocol == Protocol("", "FC13", 120, 2, 40.25)


@pytest.mark.parametrize("packing", [{}, {"has_bot": False}, {"fragments_per_frame": 2}])
def test_compressed_frames_are_found_with_or_without_a_table(tmp_path, packing):
    path = save_compressed(*enhanced(), uid.JPEGLosslessSV1, tmp_path / "a", **packing)
    np.testing.assert_array_equal(only_series(path).volume().hu, HU)


@needs_dciodvfy
def test_frames_come_back_as_valid_classic_images_that_cite_their_frame(tmp_path):
    source = only_series(save(enhanced()[0], tmp_path / "a"))
    (tmp_path / "out").mkdir()
    paths = write_derived(source, source.volume().hu, tmp_path / "out", Derivation("a", "b"))
    image = sitk.ReadImage([str(path) for path in paths])
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), HU)
    assert (image.GetOrigin(), image.GetSpacing()) == ((-3, 4, 0), (0.75, 0.5, 2))
    assert only_series(tmp_path / "out").protocol == source.protocol
    for z, path in enumerate(paths):
        (cited,) = pydicom.dcmread(path).SourceImageSequence
        assert (cited.ReferencedSOPClassUID, cited.ReferencedFrameNumber) == (
            uid.EnhancedCTImageStorage,
            ORDER.index(z) + 1,
        )
        assert not validation_errors(path)


@pytest.mark.filterwarnings("ignore")
def test_a_series_that_highdicom_converts_reads_as_its_classic_source(tmp_path):
    empty = dict.fromkeys(("PatientName", "PatientBirthDate", "PatientSex", "StudyID", "AccessionNumber"), "")
    facts = {"StudyDate": "20200202", "StudyTime": "1200", "KVP": 100, "ConvolutionKernel": "B30f", **empty}
    slices = [
        ct_dataset(
            hu, z, InstanceNumber=z + 1, RescaleIntercept=-z, Exposure=50 + z, Manufacturer="Acme", **facts
        )
        for z, hu in enumerate(HU)
    ]
    for z, dataset in enumerate(slices):
        save(dataset, tmp_path / "classic" / str(z))
    highdicom.legacy.LegacyConvertedEnhancedCTImage(slices, "1.2.7", 2, "1.2.8", 1).save_as(tmp_path / "one")
    classic, converted = only_series(tmp_path / "classic"), only_series(tmp_path / "one")
    np.testing.assert_array_equal(converted.volume().hu, classic.volume().hu)
    assert (converted.positions_mm, converted.grid) == (classic.positions_mm, classic.grid)
    assert (converted.protocol.kernel, converted.protocol.exposure_mas) == ("B30f", 51)


def test_two_phases_in_one_file_are_two_series(tmp_path):
    dataset, _ = enhanced()
    late = dataset.PerFrameFunctionalGroupsSequence[0]
    late.PlanePositionSequence[0].ImagePositionPatient = [-3, 4, 0]
    late.FrameContentSequence[0].TemporalPositionIndex = 2
    assert sorted(map(len, find_series(save(dataset, tmp_path / "a")).series)) == [1, 2]


@pytest.mark.parametrize(
    ("shared", "frames", "reason"),
    [
        ({"PlaneOrientationSequence": []}, 3, "Image Orientation"),
        (
            {"CTImageFrameTypeSequence": item(FrameType=["ORIGINAL", "PRIMARY", "LOCALIZER", "NONE"])},
            3,
            "scout",
        ),
        (
            {"RealWorldValueMappingSequence": item(MeasurementUnitsCodeSequence=item(CodeValue="mg/ml"))},
            3,
            "quantity",
        ),
        ({}, 4, "declares 4 frames"),
        ({}, 2**31 - 1, "may hold 1 to"),
    ],
)
def test_no_geometry_or_unit_is_invented(tmp_path, shared, frames, reason):
    dataset, _ = enhanced(**shared)
    dataset.NumberOfFrames = frames
    with pytest.raises(InputError, match=f"odd: .*{reason}"):
        find_series(save(dataset, tmp_path / "odd"))
