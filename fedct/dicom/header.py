"""What one file says about its slice, checked: a header exists only for an image that can be put in HU."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pydicom import charset, uid
from pydicom.datadict import dictionary_description, tag_for_keyword

from fedct.core.protocol import Protocol
from fedct.dicom.elements import Unusable, read_elements, require_ct_class, text, uid_name
from fedct.dicom.pixel_coding import PixelCoding

MAX_SIDE_PX = 4096
RESTORED_MARK = "FEDCT_RESTORED"
"""In Image Type, which outlives both an archive and de-identification."""
CONE_BEAM_MARK = "FEDCT_CBCT"
# No element says that a scan is cone-beam. A maker's name will not do: planning systems put theirs on a CT too.
_CONE_BEAM_WORDS = re.compile(
    r"cbct|cone[ _-]?beam|on-board imager|patient verification|truebeam|halcyon|\bxvi\b", re.IGNORECASE
)

_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
_SYNTAXES = frozenset(
    (
        *uid.UncompressedTransferSyntaxes,
        *_LOSSY_SYNTAXES,
        uid.JPEGLossless,
        uid.JPEGLosslessSV1,
        uid.JPEGLSLossless,
        uid.JPEG2000Lossless,
        uid.JPEG2000,
        uid.RLELossless,
    )
)
_NOT_SLICES = {"LOCALIZER": "a scout view, not a slice"} | dict.fromkeys(
    ("SCREEN SAVE", "DOSE_INFO", "CT_SOM5 PROT"), "a screenshot or dose report, not a slice"
)
_VOLUME_SUFFIXES = (".nii", ".nii.gz", ".mha", ".mhd", ".nrrd")


def _tags(keywords: str) -> dict[str, int]:
    return {keyword: tag_for_keyword(keyword) or 0 for keyword in keywords.split()}


# The slices of a series mostly agree on these, so each combination is parsed once.
_SHARED_TAGS = _tags(
    """SpecificCharacterSet ImageType SOPClassUID Modality Manufacturer ManufacturerModelName SeriesDescription
    PatientName PatientID PatientBirthDate SliceThickness KVP ConvolutionKernel
    StudyInstanceUID SeriesInstanceUID FrameOfReferenceUID ImageOrientationPatient
    SamplesPerPixel PhotometricInterpretation NumberOfFrames Rows Columns PixelSpacing
    BitsAllocated BitsStored HighBit PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit
    RescaleIntercept RescaleSlope RescaleType LossyImageCompression ModalityLUTSequence"""
)
_TAGS = _SHARED_TAGS | _tags(
    """SOPInstanceUID ImagePositionPatient AcquisitionNumber TemporalPositionIdentifier
    ExposureTime XRayTubeCurrent XRayTubeCurrentInuA Exposure ExposureInuAs"""
)
_WANTED = frozenset(_TAGS.values())


class Identity(NamedTuple):
    """Whatever ties a series to a person, in a form that ignores case and spacing."""

    patient_id: str
    name: str
    birth_date: str
    study_uid: str


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, int]
    spacing_mm: tuple[float, float]  # between rows, between columns
    orientation: tuple[float, ...]  # direction cosines of a row, then of a column

    @property
    def normal(self) -> tuple[float, float, float]:
        a, b, c, d, e, f = self.orientation
        return b * f - c * e, c * d - a * f, a * e - b * d

    def matches(self, other: "Grid") -> bool:
        """Whether pixels coincide but for the rounding of decimal strings."""
        return self is other or (
            self.shape == other.shape
            and math.dist(self.spacing_mm, other.spacing_mm) <= 5e-4 * min(self.spacing_mm)
            and math.dist(self.orientation, other.orientation) <= 5e-4
        )


@dataclass(frozen=True)
class Storage:
    syntax: str
    bits_allocated: int
    bits_stored: int
    lossy: bool  # now or at any time before


@dataclass(frozen=True)
class Shared:
    """The part of a header that its neighbours usually have too."""

    series_uid: str
    frame_of_reference: str
    identity: Identity
    protocol: Protocol  # without the exposure, which varies by slice
    restored: bool
    grid: Grid
    coding: PixelCoding
    storage: Storage


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    stamp: tuple[int, int]
    pixels_at: int | None
    instance_uid: str
    corner_mm: tuple[float, ...]  # the first pixel, in patient coordinates
    acquisition: tuple[str, str]  # tells apart the passes of a series that covers a position twice
    exposure_mas: float | None
    shared: Shared


def read_header(path: Path) -> Header:
    """Raises Unusable for anything but one CT slice."""
    if path.name.lower().endswith(_VOLUME_SUFFIXES):
        raise Unusable("NIfTI, MetaImage and NRRD volumes are not supported yet; use the DICOM series")
    try:
        elements = read_elements(path, _WANTED)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    shared = _parse_shared(elements.syntax, tuple(map(elements.values.get, _SHARED_TAGS.values())))
    needed_bytes = math.prod(shared.grid.shape) * shared.storage.bits_allocated // 8
    if elements.pixel_bytes is None:
        if elements.syntax in uid.UncompressedTransferSyntaxes:
            raise Unusable("holds compressed pixels but declares them uncompressed")
    elif not 0 <= elements.pixel_bytes - needed_bytes <= 2:
        raise Unusable(f"holds {elements.pixel_bytes} bytes of pixels where its size needs {needed_bytes}")
    fields = _Fields(elements.values)
    return Header(
        path,
        elements.stamp,
        elements.pixels_at,
        fields.text("SOPInstanceUID"),
        fields.numbers("ImagePositionPatient", 3),
        (fields.text("AcquisitionNumber"), fields.text("TemporalPositionIdentifier")),
        _exposure_mas(fields),
        shared,
    )


@dataclass
class _Fields:
    values: dict[int, bytes]
    big_endian: bool = False

    def text(self, keyword: str) -> str:
        return text(self.values.get(_TAGS[keyword]))

    def words(self, keyword: str) -> str:
        """Free text, which may be in any character set."""
        value = self.values.get(_TAGS[keyword], b"").strip(b" \0")
        if value.isascii() and b"\x1b" not in value:
            return value.decode()
        encodings = charset.convert_encodings(self.text("SpecificCharacterSet").split("\\"))
        return charset.decode_bytes(value, encodings, set(b"^=\\"))

    def numbers(self, keyword: str, count: int) -> tuple[float, ...]:
        try:
            numbers = tuple(map(float, self.text(keyword).split("\\")))
        except ValueError:
            numbers = ()
        if len(numbers) != count or not sum(map(abs, numbers)) < 1e9:
            raise _invalid(keyword)
        return numbers

    def positive(self, keyword: str) -> float | None:
        """An optional number; nonsense counts as absent."""
        try:
            number = float(self.values.get(_TAGS[keyword], b"0").rstrip(b"\0"))
        except ValueError:
            return None
        return number if 0 < number < 1e12 else None

    def short(self, keyword: str, default: int | None = None, signed: bool = False) -> int:
        value = self.values.get(_TAGS[keyword], b"")
        if len(value) == 2:
            return int.from_bytes(value, "big" if self.big_endian else "little", signed=signed)
        if default is None:
            raise _invalid(keyword)
        return default


def _invalid(keyword: str) -> Unusable:
    return Unusable(f"has no valid {dictionary_description(keyword)}")


@lru_cache(maxsize=256)
def _parse_shared(syntax: str, values: tuple[bytes | None, ...]) -> Shared:
    present = {
        tag: value for tag, value in zip(_SHARED_TAGS.values(), values, strict=True) if value is not None
    }
    fields = _Fields(present, big_endian=syntax == uid.ExplicitVRBigEndian)
    require_ct_class(fields.text("SOPClassUID"))
    if fields.text("Modality") not in ("CT", ""):
        raise Unusable("not a CT image: its Modality is another")
    image_type = [value.strip() for value in fields.text("ImageType").upper().split("\\")]
    for value in image_type:
        if value in _NOT_SLICES:
            raise Unusable(_NOT_SLICES[value])
    if not fields.text("SeriesInstanceUID"):
        raise _invalid("SeriesInstanceUID")
    storage = _storage(fields, syntax)
    name = re.sub(r"[\W_]+", " ", fields.words("PatientName").partition("=")[0]).strip()
    return Shared(
        series_uid=fields.text("SeriesInstanceUID"),
        frame_of_reference=fields.text("FrameOfReferenceUID"),
        identity=Identity(
            fields.words("PatientID").casefold(),
            name.casefold(),
            fields.text("PatientBirthDate"),
            fields.text("StudyInstanceUID"),
        ),
        protocol=Protocol(
            scanner=f"{fields.words('Manufacturer')} {fields.words('ManufacturerModelName')}".strip(),
            kernel=fields.words("ConvolutionKernel"),
            kvp=fields.positive("KVP"),
            thickness_mm=fields.positive("SliceThickness"),
            cone_beam=any(
                _CONE_BEAM_WORDS.search(fields.text(keyword))
                for keyword in ("ImageType", "ManufacturerModelName", "SeriesDescription")
            ),
        ),
        restored=RESTORED_MARK in image_type,
        grid=_grid(fields),
        coding=_coding(fields, original=image_type[0] == "ORIGINAL"),
        storage=storage,
    )


def _storage(fields: _Fields, syntax: str) -> Storage:
    if fields.short("SamplesPerPixel", 1) != 1 or "MONOCHROME" not in fields.text(
        "PhotometricInterpretation"
    ):
        raise Unusable("not a greyscale image")
    if (fields.positive("NumberOfFrames") or 1) != 1:
        raise Unusable("multi-frame images are not supported yet; export one file per slice")
    allocated, stored = fields.short("BitsAllocated"), fields.short("BitsStored")
    if (
        allocated not in (8, 16)
        or not 0 < stored <= allocated
        or fields.short("HighBit", stored - 1) != stored - 1
    ):
        raise Unusable(f"stores {stored} of {allocated} bits in a way that CT images do not")
    if syntax not in _SYNTAXES or (syntax == uid.JPEGExtended12Bit and allocated > 8):
        raise Unusable(f"its compression, {uid_name(syntax)}, is not supported; export it uncompressed")
    flag = fields.text("LossyImageCompression")
    lossy = flag == "01" or syntax in _LOSSY_SYNTAXES or (syntax == uid.JPEG2000 and flag != "00")
    return Storage(syntax, allocated, stored, lossy)


def _grid(fields: _Fields) -> Grid:
    rows, columns = fields.short("Rows"), fields.short("Columns")
    if not (0 < rows <= MAX_SIDE_PX and 0 < columns <= MAX_SIDE_PX):
        raise Unusable(f"declares {rows} x {columns} pixels, and a side must be 1 to {MAX_SIDE_PX}")
    row_mm, column_mm = fields.numbers("PixelSpacing", 2)
    if min(row_mm, column_mm) < 1e-4 or max(row_mm, column_mm) > 100:
        raise _invalid("PixelSpacing")
    grid = Grid((rows, columns), (row_mm, column_mm), fields.numbers("ImageOrientationPatient", 6))
    if any(
        abs(math.hypot(*axis) - 1) > 0.01
        for axis in (grid.orientation[:3], grid.orientation[3:], grid.normal)
    ):
        raise _invalid("ImageOrientationPatient")
    return grid


def _coding(fields: _Fields, original: bool) -> PixelCoding:
    unit = fields.text("RescaleType").upper()
    # An original CT image is in HU by definition, even where its exporter wrote "unspecified".
    if not (unit in ("", "HU") or unit.startswith("HOUNSFIELD") or (unit == "US" and original)):
        raise Unusable("its Rescale Type is not HU")
    if _TAGS["ModalityLUTSequence"] in fields.values:
        raise Unusable("maps its values through a lookup table, so they cannot be put in HU")
    (slope,), (intercept,) = fields.numbers("RescaleSlope", 1), fields.numbers("RescaleIntercept", 1)
    if slope < 1e-6:
        raise _invalid("RescaleSlope")
    signed = fields.short("PixelRepresentation") == 1
    if len(fields.values.get(_TAGS["PixelPaddingValue"], b"")) != 2:
        return PixelCoding(slope, intercept, signed)
    # The pixels decide the sign, whatever the element's own VR says: 63536 beside signed pixels is -2000.
    value = fields.short("PixelPaddingValue", signed=signed)
    limit = fields.short("PixelPaddingRangeLimit", value, signed)
    return PixelCoding(slope, intercept, signed, (min(value, limit), max(value, limit)))


def _exposure_mas(fields: _Fields) -> float | None:
    """Current times time comes first, because vendors disagree on what Exposure holds."""
    current_ua = fields.positive("XRayTubeCurrentInuA") or 1e3 * (fields.positive("XRayTubeCurrent") or 0)
    if current_ua and (time_ms := fields.positive("ExposureTime")):
        return current_ua * time_ms / 1e6
    exposure_uas = fields.positive("ExposureInuAs")
    return exposure_uas / 1e3 if exposure_uas else fields.positive("Exposure")
