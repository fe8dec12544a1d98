"""What a derived image takes over from its source: everything standard that stays true of new pixels."""

import logging
import math
from functools import lru_cache
from pathlib import Path

from pydicom import Dataset
from pydicom.datadict import dictionary_description, dictionary_has_tag, dictionary_VR, tag_for_keyword
from pydicom.dataelem import DataElement
from pydicom.valuerep import STR_VR, format_number_as_ds

from fedct.dicom.frames import classic_frame, read_dataset
from fedct.dicom.header import Header

log = logging.getLogger(__name__)

_AS_STORED = frozenset(map(tag_for_keyword, ("PatientName", "PatientID")))
_STALE = frozenset(
    map(
        tag_for_keyword,
        """SmallestImagePixelValue LargestImagePixelValue SmallestPixelValueInSeries LargestPixelValueInSeries
        SmallestValidPixelValue LargestValidPixelValue SmallestImagePixelValueInPlane
        LargestImagePixelValueInPlane HistogramSequence IconImageSequence NumberOfFrames PlanarConfiguration
        PixelPaddingValue PixelPaddingRangeLimit PixelDataProviderURL ExtendedOffsetTable
        ExtendedOffsetTableLengths EncapsulatedPixelDataValueTotalLength
        SourceImageSequence DerivationCodeSequence InstanceCreatorUID InstanceCoercionDateTime
        NumberOfSeriesRelatedInstances OriginalAttributesSequence PrivateDataElementCharacteristicsSequence
        MACParametersSequence DigitalSignaturesSequence LengthToEnd""".split(),  # noqa: SIM905
    )
)


def inherited_dataset(header: Header) -> Dataset:
    """Raises Unusable."""
    if header.frame is None:
        return _copied(read_dataset(header.file), header.path)
    return _copied(classic_frame(header.file, header.stamp, header.frame), header.path)


def _copied(source: Dataset, path: Path) -> Dataset:
    """Private elements, overlays and curves stay behind: any of them may hold the old pixels."""
    dataset = Dataset()
    for tag in source.keys():  # noqa: SIM118 (iterating a dataset parses every element)
        if tag.group >= 8 and tag.element and dictionary_has_tag(tag) and tag not in _STALE:
            try:
                raw = source.get_item(tag)
                # An archive matches these bytes, and a mislabelled character set would garble them on the way.
                if tag in _AS_STORED and isinstance(raw.value, bytes) and not raw.value.isascii():
                    dataset.add_new(tag, dictionary_VR(tag), raw.value)
                else:
                    dataset.add(_valid(source[tag], path))
            except Exception:  # one bad value is no reason to refuse a series
                _report_malformed(path.parent, tag)
    return dataset


def _valid(element: DataElement, path: Path) -> DataElement:
    """The element as it can be written. Raises if it cannot."""
    if element.VR not in (standard_vr := dictionary_VR(element.tag)):
        if not {element.VR, standard_vr} <= STR_VR:
            raise ValueError("a value of another kind")
        element = DataElement(element.tag, standard_vr, "\\".join(_texts(element)))
    if element.VR == "SQ":
        return DataElement(element.tag, "SQ", [_copied(item, path) for item in element.value])
    if element.VR in ("DS", "IS") and element.VM:
        texts = _texts(element)
        numbers = [float(text) for text in texts]
        if not all(map(math.isfinite, numbers)):
            raise ValueError("not a number")
        # Exporters exceed the 16 characters of a decimal string, and planning systems then refuse the file.
        if element.VR == "DS" and max(map(len, texts)) > 16:
            element.value = [format_number_as_ds(number) for number in numbers]
    return element


def _texts(element: DataElement) -> list[str]:
    return [str(value) for value in (element.value if element.VM > 1 else [element.value] * element.VM)]


@lru_cache(maxsize=256)  # so that a series says it once
def _report_malformed(folder: Path, tag: int) -> None:
    log.warning("%s: %s is malformed, so the output goes without it.", folder, dictionary_description(tag))
