"""Reads and checks the headers in one DICOM file: one for each of its frames."""

import math
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache

from pydicom import charset, uid
from pydicom.datadict import dictionary_description, tag_for_keyword

from fedct.core.protocol import Protocol
from fedct.dicom.decoder import LOSSY_SYNTAXES, MAYBE_LOSSY_SYNTAXES, SYNTAXES
from fedct.dicom.elements import (
    MAX_HELD_BYTES,
    Elements,
    Needless,
    Unusable,
    read_elements,
    require_ct_class,
    text,
    uid_name,
)
from fedct.dicom.frames import frame_values
from fedct.dicom.header import RESTORED_MARK, Grid, Header, Identity, Shared, Storage, require_sane_size
from fedct.dicom.pixel_coding import PixelCoding

# No element says that a scan is cone-beam. A maker's name will not do: planning systems put theirs on a CT too.
_CONE_BEAM_WORDS = re.compile(
    r"cbct|cone[ _-]?beam|on-board imager|patient verification|truebeam|halcyon|\bxvi\b", re.IGNORECASE
)

_NOT_SLICES = {"LOCALIZER": "a scout view, not a slice"} | dict.fromkeys(
    ("SCREEN SAVE", "DOSE_INFO", "CT_SOM5 PROT"), "a screenshot or dose report, not a slice"
)
_SLAB_PROJECTION = re.compile(r"(\w+ )?(MIP|MINIP)( \w+)?|MAXIMUM|MINIMUM")
_OTHER_QUANTITIES = (
    "EFF_ATOMIC_NUM",
    "ELECTRON_DENSITY",
    "MAT_SPECIFIC",
    "MAT_FRACTIONAL",
    "MAT_VALUE_BASED",
)


def _tags(keywords: str) -> dict[str, int]:
    return {keyword: tag_for_keyword(keyword) or 0 for keyword in keywords.split()}


# The slices of a series mostly agree on these, so each combination is parsed once.
_SHARED_TAGS = _tags(
    """SpecificCharacterSet ImageType Modality Manufacturer ManufacturerModelName SeriesDescription
    PatientName PatientID PatientBirthDate SliceThickness KVP ConvolutionKernel
    StudyInstanceUID SeriesInstanceUID FrameOfReferenceUID ImageOrientationPatient
    SamplesPerPixel PhotometricInterpretation Rows Columns PixelSpacing
    BitsAllocated BitsStored HighBit PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit
    RescaleIntercept RescaleSlope RescaleType LossyImageCompression ModalityLUTSequence"""
)
_TAGS = _SHARED_TAGS | _tags(
    """SOPClassUID SOPInstanceUID ImagePositionPatient AcquisitionNumber TemporalPositionIdentifier StackID
    NumberOfFrames PerFrameFunctionalGroupsSequence
    ExposureTime XRayTubeCurrent XRayTubeCurrentInuA Exposure ExposureInuAs"""
)
_WANTED = frozenset(_TAGS.values())


def read_dicom_headers(file: str) -> list[Header]:
    """Raises Unusable for anything but CT slices, and OSError."""
    values: dict[int, bytes] = {}
    try:
        return _headers(file, read_elements(file, _WANTED, values))
    except Unusable as reason:
        reason.series = text(values.get(_TAGS["SeriesInstanceUID"])) if values else None
        raise


def _headers(file: str, elements: Elements) -> list[Header]:
    fields = _Fields(elements.values, big_endian=elements.syntax == uid.ExplicitVRBigEndian)
    require_ct_class(fields.text("SOPClassUID"))
    rows, columns, frames = fields.short("Rows"), fields.short("Columns"), fields.positive("NumberOfFrames")
    require_sane_size(rows, columns, count := int(frames or 1))
    if count == 1 and elements.stamp[0] > MAX_HELD_BYTES:
        raise Unusable(f"larger than the limit of {MAX_HELD_BYTES >> 20} MiB for one slice")
    if _TAGS["PerFrameFunctionalGroupsSequence"] in elements.values:
        each = frame_values(file, elements.stamp, count, _WANTED)
        headers = [_header(file, elements, elements.values | own, frame) for frame, own in enumerate(each)]
    elif count == 1:
        headers = [_header(file, elements, elements.values, None)]
    else:
        raise Unusable("a multi-frame image that gives its frames no positions")

    needed_bytes = count * rows * columns * headers[0].shared.storage.bits_allocated // 8
    if (elements.pixel_bytes is None) == (elements.syntax in uid.UncompressedTransferSyntaxes):
        raise Unusable("its pixels are not stored as its transfer syntax says")
    if elements.pixel_bytes is not None and not 0 <= elements.pixel_bytes - needed_bytes <= 2:
        raise Unusable(f"holds {elements.pixel_bytes} bytes of pixels where its size needs {needed_bytes}")
    return headers


def _header(file: str, elements: Elements, values: dict[int, bytes], frame: int | None) -> Header:
    shared = _parse_shared(elements.syntax, tuple(map(values.get, _SHARED_TAGS.values())))
    fields = _Fields(values)
    return Header(
        *(file, elements.stamp, frame, elements.pixels_at),
        fields.text("SOPInstanceUID"),
        fields.numbers("ImagePositionPatient", 3),
        "/".join(map(fields.text, ("AcquisitionNumber", "TemporalPositionIdentifier", "StackID"))),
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
        with warnings.catch_warnings(action="ignore"):  # it goes on with replacement characters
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
    if fields.text("Modality") not in ("CT", ""):
        raise Needless("not a CT image: its Modality is another")
    image_type = [value.strip() for value in fields.text("ImageType").upper().split("\\")]
    for value in image_type:
        if value in _NOT_SLICES:
            raise Needless(_NOT_SLICES[value])
        if _SLAB_PROJECTION.fullmatch(value):
            raise Needless("a projection through a slab, not a slice")
        if value in _OTHER_QUANTITIES and fields.text("RescaleType").upper() != "HU":
            raise Unusable("a map of another quantity than HU")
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
        description=fields.words("SeriesDescription"),
    )


def _storage(fields: _Fields, syntax: str) -> Storage:
    if fields.short("SamplesPerPixel", 1) != 1 or "MONOCHROME" not in fields.text(
        "PhotometricInterpretation"
    ):
        raise Unusable("not a greyscale image")
    allocated, stored = fields.short("BitsAllocated"), fields.short("BitsStored")
    if (
        allocated not in (8, 16)
        or not 0 < stored <= allocated
        or fields.short("HighBit", stored - 1) != stored - 1
    ):
        raise Unusable(f"stores {stored} of {allocated} bits in a way that CT images do not")
    if syntax not in SYNTAXES:
        raise Unusable(f"its compression, {uid_name(syntax)}, is not supported; export it uncompressed")
    flag = fields.text("LossyImageCompression")
    lossy = flag == "01" or syntax in LOSSY_SYNTAXES or (syntax in MAYBE_LOSSY_SYNTAXES and flag != "00")
    return Storage(syntax, allocated, stored, lossy)


def _grid(fields: _Fields) -> Grid:
    rows, columns = fields.short("Rows"), fields.short("Columns")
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
