"""Writes CT series: one derived from a source, or a new one from an array."""

import hashlib
import io
import math
import uuid
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataset import FileMetaDataset
from pydicom.valuerep import format_number_as_ds

from fedct.core.protocol import Protocol
from fedct.core.volume import Hu, Volume
from fedct.dicom.derivation import Derivation, require_numbers
from fedct.dicom.elements import DAMAGED, Unusable
from fedct.dicom.header import RESEARCH_LABEL, Header
from fedct.dicom.inherit import inherited_dataset
from fedct.dicom.manifest import NAMED
from fedct.dicom.pixel_coding import PixelCoding, Stored
from fedct.dicom.read_header import read_dicom_headers
from fedct.dicom.read_pixels import read_stored
from fedct.dicom.series import Series, refusing
from fedct.errors import InputError

_SERIES_NUMBER_OFFSET = 1000
_NEW_PADDING = -2048
_NEW_CODING = PixelCoding(1.0, 0.0, signed=True, declared_padding=(_NEW_PADDING, _NEW_PADDING))
# A CT image must have these, though they may be empty.
_REQUIRED = """StudyDate StudyTime AccessionNumber ReferringPhysicianName StudyID PatientName PatientID
    PatientBirthDate PatientSex Manufacturer PatientPosition PositionReferenceIndicator SliceThickness KVP
    AcquisitionNumber""".split()  # noqa: SIM905


def write_derived(
    source: Series,
    slices_hu: Iterable[Hu],
    folder: Path,
    derivation: Derivation,
    *,
    repeatable: str | None = None,
) -> list[Path]:
    """Write one slice for each of `source`, as they come, as a new series of the same study.

    With `repeatable`, UIDs and numbers follow from it, the source and the derivation. Parts of one series that are
    derived apart then make one series, and a slice that is derived twice makes one image.
    """
    now, paths = datetime.now(), []
    series_uid = (
        _uid_from(repeatable, *_stack_facts(source), derivation) if repeatable else uid.generate_uid(None)
    )
    for number, (header, hu) in enumerate(zip(source.headers, slices_hu, strict=True), 1):
        with refusing(header.path), warnings.catch_warnings(action="ignore"):  # about the source's quirks
            stored, coding = read_stored(header), header.shared.coding
            if source.is_volume:
                dataset = _for_volume(source, header)
                stored, coding = _as_new(coding.rescaled(stored)), _NEW_CODING
            else:
                dataset = inherited_dataset(header)
            _describe_derivation(dataset, source, header, derivation)
            _set_pixels(dataset, hu, coding, stored)
            instance_uid = None
            if repeatable:
                pixels = hashlib.sha256(stored.tobytes()).hexdigest()
                instance_uid = _uid_from(series_uid, header.instance_uid, header.frame, pixels)
            if header.frame is not None and repeatable:
                dataset.InstanceNumber = header.frame + 1
            elif not repeatable or not isinstance(dataset.get("InstanceNumber"), int):
                dataset.InstanceNumber = number
            paths.append(_save(dataset, folder / f"{number:05d}.dcm", series_uid, instance_uid, now))
            _verify(paths[-1], header, coding)
    return paths


def write_new(
    volume: Volume, folder: Path, *, patient_id: str, protocol: Protocol, description: str
) -> list[Path]:
    """Write an axial series. Those of one `patient_id` share a study and their coordinates, so they pair."""
    series_uid, now = uid.generate_uid(None), datetime.now()
    step_mm = protocol.thickness_mm or 1.0
    heights_mm = accumulate(
        (step_mm if adjoins else 2 * step_mm + 10 for adjoins in volume.adjoins[1:]), initial=0.0
    )
    dataset = _new_dataset(patient_id, protocol, description)
    dataset.PixelSpacing = [_decimal(mm) for mm in volume.spacing_mm]
    y_mm, x_mm = (-(px - 1) / 2 * mm for px, mm in zip(volume.hu.shape[1:], volume.spacing_mm, strict=True))
    paths = []
    for number, (hu, z_mm) in enumerate(zip(volume.hu, heights_mm, strict=True), 1):
        dataset.ImagePositionPatient = [_decimal(mm) for mm in (x_mm, y_mm, z_mm)]
        dataset.InstanceNumber = number
        _set_pixels(dataset, hu, _NEW_CODING, np.where(np.isnan(hu), _NEW_PADDING, 0))
        paths.append(_save(dataset, folder / f"{number:05d}.dcm", series_uid, None, now))
    return paths


def study_uid_for(patient_id: str) -> str:
    """Of a series that has no DICOM source."""
    return uid.generate_uid(entropy_srcs=["fedct study", patient_id])


def _uid_from(*facts: object) -> str:
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, ascii(facts)).int}"


def _as_new(hu: Hu) -> Stored:
    """A volume's values, as far as 16 bits hold them."""
    return np.rint(np.nan_to_num(hu, nan=_NEW_PADDING)).clip(-(2**15), 2**15 - 1).astype(np.int16)


def _stack_facts(source: Series) -> tuple[object, ...]:
    """What every part of a stack has, whichever arrives first, and no other stack or patient."""
    shared = source.headers[0].shared
    grid = [round(number, 2) + 0.0 for number in (*shared.grid.spacing_mm, *shared.grid.orientation)]
    return (
        shared.series_uid,
        *shared.identity,
        shared.frame_of_reference,
        shared.protocol.kernel,
        source.shape,
        grid,
    )


def _for_volume(source: Series, header: Header) -> Dataset:
    """The patient is the file's own case, never those that it is joined with in doubt: an archive would merge them."""
    identity = header.shared.identity
    name = identity.name or identity.patient_id.removeprefix(NAMED)
    dataset = _new_dataset(
        f"{name}-{source.sure_patient[:6]}" if identity.name else name, source.protocol, ""
    )
    dataset.PatientName = f"{_cut(name)}^"
    grid = header.shared.grid
    dataset.PixelSpacing, dataset.ImageOrientationPatient, dataset.ImagePositionPatient = (
        list(map(_decimal, numbers)) for numbers in (grid.spacing_mm, grid.orientation, header.corner_mm)
    )
    return dataset


def _new_dataset(patient_id: str, protocol: Protocol, description: str) -> Dataset:
    dataset = Dataset()
    dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.ImageType = ["DERIVED", "SECONDARY", "AXIAL"]
    dataset.PatientID = _cut(patient_id)
    dataset.PatientName = f"{dataset.PatientID}^"
    dataset.StudyInstanceUID = study_uid_for(dataset.PatientID)
    dataset.FrameOfReferenceUID = uid.generate_uid(entropy_srcs=["fedct frame", dataset.PatientID])
    dataset.SeriesNumber = 1
    dataset.SeriesDescription = _plain(description, 64)
    dataset.ImageLaterality = "U"
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    dataset.PhotometricInterpretation = "MONOCHROME2"
    dataset.RescaleSlope, dataset.RescaleIntercept = _NEW_CODING.slope, _NEW_CODING.intercept
    dataset.WindowCenter, dataset.WindowWidth = 40, 400
    dataset.Manufacturer = protocol.scanner
    dataset.ConvolutionKernel = protocol.kernel
    dataset.KVP = protocol.kvp and _decimal(protocol.kvp)
    dataset.SliceThickness = protocol.thickness_mm and _decimal(protocol.thickness_mm)
    if protocol.exposure_mas:
        dataset.Exposure = round(protocol.exposure_mas)
        dataset.ExposureInuAs = round(1e3 * protocol.exposure_mas)
    return dataset


def _describe_derivation(dataset: Dataset, source: Series, header: Header, derivation: Derivation) -> None:
    kinds = dataset["ImageType"].value[2:] if "ImageType" in dataset and dataset["ImageType"].VM > 2 else []
    marks = [mark for mark in derivation.marks(source) if mark not in kinds]
    dataset.ImageType = ["DERIVED", "SECONDARY", *(kinds or ["AXIAL"]), *marks]
    for keyword, length, words in (
        ("SeriesDescription", 64, f"{derivation.label[:46]} ({RESEARCH_LABEL})"),
        ("DerivationDescription", 1024, f"For research use only. {derivation.description}"),
        ("ImageComments", 10240, "Processed by fedct. For research use only, not for diagnosis."),
    ):
        # What the source says follows: it may name a contrast phase, or an earlier step.
        before = dataset.get(keyword)
        joined = _plain(words, length) + (f" | {before}" if before and isinstance(before, str) else "")
        # Archives count bytes, so the cut allows for the widest encoding.
        dataset.add_new(keyword, dictionary_VR(keyword), joined.encode()[:length].decode(errors="ignore"))
    number = dataset.get("SeriesNumber")
    dataset.SeriesNumber = _SERIES_NUMBER_OFFSET + (number % 10**9 if isinstance(number, int) else 0)
    if header.instance_uid:
        reference = Dataset()
        reference.ReferencedSOPClassUID = dataset.get("SOPClassUID", uid.CTImageStorage)
        reference.ReferencedSOPInstanceUID = header.instance_uid
        if header.frame is not None:
            reference.ReferencedFrameNumber = header.frame + 1
        reference.SpatialLocationsPreserved = "YES"
        dataset.SourceImageSequence = [reference]
    dataset.ContributingEquipmentSequence = [*dataset.get("ContributingEquipmentSequence", []), _equipment()]
    # No archive files an image without these.
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
        if not dataset.get(keyword):
            setattr(dataset, keyword, _uid_from(keyword, header.shared.series_uid))
    if header.shared.storage.lossy:
        dataset.LossyImageCompression = "01"
    if derivation.dose_fraction is not None:
        _scale_dose(dataset, derivation.dose_fraction)


@cache
def _equipment() -> Dataset:
    purpose, equipment = Dataset(), Dataset()
    purpose.CodeValue, purpose.CodingSchemeDesignator = "109102", "DCM"
    purpose.CodeMeaning = "Processing Equipment"
    equipment.PurposeOfReferenceCodeSequence = [purpose]
    equipment.Manufacturer, equipment.SoftwareVersions = "fedct", version("fedct")
    return equipment


def _scale_dose(dataset: Dataset, dose_fraction: float) -> None:
    # Whole mA and mAs are too coarse for a low dose, so the finer elements carry the exact value.
    for coarse, fine in (("XRayTubeCurrent", "XRayTubeCurrentInuA"), ("Exposure", "ExposureInuAs")):
        if not dataset.get(fine) and isinstance(dataset.get(coarse), int | float):
            setattr(dataset, fine, min(round(1e3 * dataset[coarse].value), 2**31 - 1))
    for keyword in (
        "XRayTubeCurrent",
        "XRayTubeCurrentInmA",
        "XRayTubeCurrentInuA",
        "Exposure",
        "ExposureInmAs",
        "ExposureInuAs",
        "CTDIvol",
    ):
        if isinstance(dataset.get(keyword), int | float):
            element = dataset[keyword]
            scaled = element.value * dose_fraction
            element.value = {"IS": round(scaled) or math.ceil(scaled), "DS": _decimal(scaled)}.get(
                element.VR, scaled
            )


def _set_pixels(dataset: Dataset, hu: Hu, coding: PixelCoding, source: Stored) -> None:
    require_numbers(hu, coding.padding(source))
    stored = coding.to_stored(hu, source)
    dataset.Rows, dataset.Columns = stored.shape
    dataset.SamplesPerPixel = 1
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 16, 16, 15
    dataset.PixelRepresentation = int(coding.signed)
    dataset.RescaleType = "HU"
    if coding.declared_padding:
        first, last = coding.declared_padding
        if dataset.get("PhotometricInterpretation") == "MONOCHROME1":
            first, last = last, first  # the value is the darker end of the range
        vr = "SS" if coding.signed else "US"
        dataset.add_new("PixelPaddingValue", vr, first)
        if first != last:
            dataset.add_new("PixelPaddingRangeLimit", vr, last)
    dataset.add_new("PixelData", "OW", stored.astype(stored.dtype.newbyteorder("<"), copy=False).tobytes())


def _save(dataset: Dataset, path: Path, series_uid: str, instance_uid: str | None, now: datetime) -> Path:
    for keyword in _REQUIRED:
        if keyword not in dataset:
            setattr(dataset, keyword, None)
    dataset.SOPClassUID, dataset.Modality = uid.CTImageStorage, "CT"
    dataset.SeriesInstanceUID, dataset.SOPInstanceUID = series_uid, instance_uid or uid.generate_uid(None)
    dataset.InstanceCreationDate, dataset.InstanceCreationTime = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    content = io.BytesIO()
    pydicom.dcmwrite(content, dataset, enforce_file_format=True)
    try:
        with path.open("xb") as file:
            file.write(content.getbuffer())
    except FileExistsError:
        raise InputError(f"{path} already exists. Write each series into an empty folder.") from None
    return path


def _verify(path: Path, source: Header, old: PixelCoding) -> None:
    """A damaged source can lose, in the copy, the very elements that make its pixels HU at a place."""
    with suppress(Unusable):
        (written,) = read_dicom_headers(str(path))
        new = written.shared.coding
        if (
            written.shared.grid.matches(source.shared.grid)
            and math.dist(written.corner_mm, source.corner_mm) < 1e-6
            and math.dist((new.slope, new.intercept), (old.slope, old.intercept)) < 1e-9
        ):
            return
    path.unlink()
    raise Unusable(DAMAGED)


def _cut(name: str) -> str:
    return name.encode(errors="replace")[-63:].decode(errors="ignore")


def _decimal(number: float) -> str:
    return format_number_as_ds(float(number))


def _plain(words: str, length: int) -> str:
    """Text that is valid in every character set, and stays one value."""
    return "".join(c if " " <= c <= "~" and c != "\\" else "?" for c in words[:length])
