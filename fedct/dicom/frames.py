"""Presents each frame of an enhanced CT image as a classic one (PS3.3 C.7.6.16 and C.8.15.3)."""

from collections.abc import Container
from functools import lru_cache

import pydicom
from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.valuerep import format_number_as_ds

from fedct.dicom.elements import Stamp, Unusable, decoding

# Later ones outrank earlier ones. A converter keeps in the first two whatever has no group of its own.
_GROUPS = """UnassignedSharedConvertedAttributesSequence UnassignedPerFrameConvertedAttributesSequence
    CTImageFrameTypeSequence PixelMeasuresSequence PlanePositionSequence PlaneOrientationSequence
    PixelValueTransformationSequence FrameVOILUTSequence FrameContentSequence FrameAnatomySequence
    CTAcquisitionDetailsSequence CTTableDynamicsSequence CTGeometrySequence CTReconstructionSequence
    CTExposureSequence CTXRayDetailsSequence IrradiationEventIdentificationSequence""".split()  # noqa: SIM905
# The classic name of each, and the factor between their units.
_RENAMED = {
    "FrameAcquisitionNumber": ("AcquisitionNumber", 1),
    "TemporalPositionIndex": ("TemporalPositionIdentifier", 1),
    "ExposureTimeInms": ("ExposureTime", 1),
    "XRayTubeCurrentInmA": ("XRayTubeCurrent", 1),
    "ExposureInmAs": ("ExposureInuAs", 1000),
}
_ENHANCED_ONLY = """SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence DimensionOrganizationType
    DimensionOrganizationSequence DimensionIndexSequence DimensionIndexValues StackID InStackPositionNumber
    FrameType FrameLaterality FrameAcquisitionDateTime FrameReferenceDateTime FrameAcquisitionDuration
    FrameComments FrameLabel PixelPresentation VolumetricProperties VolumeBasedCalculationTechnique
    ContentQualification AcquisitionContextSequence AcquisitionDuration ReferencedRawDataSequence
    ReferencedImageEvidenceSequence SourceImageEvidenceSequence ContrastBolusAgentSequence
    ConcatenationUID InConcatenationNumber InConcatenationTotalNumber ConcatenationFrameOffsetNumber
    SOPInstanceUIDOfConcatenationSource RepresentativeFrameNumber ConvolutionKernelGroup
    ReconstructionAlgorithm ReconstructionAngle ReconstructionPixelSpacing ReconstructionFieldOfView
    ImageFilter FilterMaterial DistanceSourceToDataCollectionCenter ExposureModulationType
    MultienergyCTAcquisition""".split()  # noqa: SIM905


def read_dataset(file: str) -> Dataset:
    """Without the pixels. Raises Unusable."""
    with decoding():
        return pydicom.dcmread(file, stop_before_pixels=True, force=True)


def frame_values(file: str, stamp: Stamp, count: int, tags: Container[int]) -> list[dict[int, bytes]]:
    """For each frame, the `tags` that its groups set, as a classic file would store them."""
    with decoding():
        source = _enhanced(file, stamp)
        if len(source.PerFrameFunctionalGroupsSequence) != count:
            raise Unusable(
                f"declares {count} frames, but describes {len(source.PerFrameFunctionalGroupsSequence)}"
            )
        frames = (_own_elements(source, frame) for frame in range(count))
        return [{tag: _as_stored(own[tag].value) for tag in own.keys() if tag in tags} for own in frames]  # noqa: SIM118


def classic_frame(file: str, stamp: Stamp, frame: int) -> Dataset:
    """The header of one frame. Raises Unusable."""
    with decoding():
        source = _enhanced(file, stamp)
        dataset = source[:]
        dataset.update(_own_elements(source, frame))
        dataset.add_new("ImageType", "CS", [*_image_type(dataset)[:2], "AXIAL"])
        if "FrameLaterality" in dataset and "Laterality" not in dataset:
            dataset.ImageLaterality = dataset.FrameLaterality
        if agents := dataset.get("ContrastBolusAgentSequence"):
            dataset.ContrastBolusAgent = agents[0].get("CodeMeaning", "")
        for keyword in (*_ENHANCED_ONLY, *_RENAMED):
            dataset.pop(keyword, None)
        return dataset


@lru_cache(maxsize=1)  # for the next frame of the same file
def _enhanced(file: str, stamp: Stamp) -> Dataset:
    return read_dataset(file)


def _own_elements(source: Dataset, frame: int) -> Dataset:
    holders = [
        *source.get("SharedFunctionalGroupsSequence", [])[:1],
        source.PerFrameFunctionalGroupsSequence[frame],
    ]
    own = Dataset()
    for keyword in _GROUPS:
        for holder in holders:
            for item in (holder.get(keyword) or [])[:1]:
                own.update({element.tag: element for element in item if not element.is_private})
    for enhanced, (classic, factor) in _RENAMED.items():
        if isinstance(number := own.get(enhanced), int | float) and 0 <= factor * number < 2**31:
            own.add_new(classic, "IS", round(factor * number))
    if isinstance(current_ma := own.get("XRayTubeCurrentInmA"), float):
        own.add_new(
            "XRayTubeCurrentInuA", dictionary_VR("XRayTubeCurrentInuA"), format_number_as_ds(1e3 * current_ma)
        )
    if own.get("FrameType"):
        # A frame's type is the more exact, but fedct's own marks stand in the image's.
        own.add_new("ImageType", "CS", [*_image_type(own, "FrameType"), *_image_type(source)[4:]])
    units = [
        item.MeasurementUnitsCodeSequence[0].CodeValue
        for holder in holders
        for item in holder.get("RealWorldValueMappingSequence") or []
    ]
    if units and "[hnsf'U]" not in units:
        raise Unusable("a map of another quantity than HU")
    return own


def _image_type(dataset: Dataset, keyword: str = "ImageType") -> list[str]:
    return _as_stored(dataset.get(keyword, "DERIVED\\SECONDARY")).decode().split("\\")


def _as_stored(value: object) -> bytes:
    if type(value) is int:  # only binary elements parse to a bare int, and ours have 16 bits
        return (value % 2**16).to_bytes(2, "little")
    parts = (
        value if isinstance(value, list | pydicom.multival.MultiValue) else [] if value is None else [value]
    )
    return "\\".join(map(str, parts)).encode("ascii", "replace")
