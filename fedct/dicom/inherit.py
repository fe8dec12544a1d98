"""What a derived image takes over from its source: everything standard that stays true of new pixels."""

from pathlib import Path

import pydicom
from pydicom import Dataset
from pydicom.datadict import dictionary_has_tag, tag_for_keyword
from pydicom.dataelem import DataElement
from pydicom.valuerep import format_number_as_ds

from fedct.dicom.elements import Unusable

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


def inherited_dataset(path: Path) -> Dataset:
    """Raises Unusable."""
    try:
        return _copied(pydicom.dcmread(path, stop_before_pixels=True, force=True))
    except Exception:  # pydicom has no one class for a malformed file
        raise Unusable("its header is damaged; export it again") from None


def _copied(source: Dataset) -> Dataset:
    """Private elements, overlays and curves stay behind: any of them may hold the old pixels."""
    dataset = Dataset()
    for tag in source.keys():  # noqa: SIM118 (iterating a dataset parses every element)
        if tag.group >= 8 and tag.element and dictionary_has_tag(tag) and tag not in _STALE:
            dataset.add(_valid(source[tag]))
    return dataset


def _valid(element: DataElement) -> DataElement:
    if element.VR == "SQ":
        return DataElement(element.tag, "SQ", [_copied(item) for item in element.value])
    if element.VR == "DS" and element.VM:
        # Exporters exceed the 16 characters of a decimal string, and planning systems then refuse the file.
        numbers = element.value if element.VM > 1 else [element.value]
        if any(len(str(number)) > 16 for number in numbers):
            element.value = [format_number_as_ds(float(number)) for number in numbers]
    return element
