"""Writes CT series: one derived from a source, or a new one from an array."""

import io
import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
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
from fedct.dicom.elements import DAMAGED, Unusable
from fedct.dicom.header import CONE_BEAM_MARK, RESTORED_MARK, Header, read_header
from fedct.dicom.inherit import inherited_dataset
from fedct.dicom.pixel_coding import PixelCoding, Stored
from fedct.dicom.read_pixels import read_stored
from fedct.dicom.read_series import Series, refusing
from fedct.errors import FedctError, InputError

_RESEARCH_LABEL = "RESEARCH ONLY"
_SERIES_NUMBER_OFFSET = 1000
_NEW_PADDING = -2048
_NEW_CODING = PixelCoding(1.0, 0.0, signed=True, declared_padding=(_NEW_PADDING, _NEW_PADDING))
# A CT image must have these, though they may be empty.
_REQUIRED = """StudyDate StudyTime AccessionNumber ReferringPhysicianName StudyID PatientName PatientID
    PatientBirthDate PatientSex Manufacturer PatientPosition PositionReferenceIndicator SliceThickness KVP
    AcquisitionNumber""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Derivation:
    label: str  # a few words for the series' description
    description: str  # how the images were made
    dose_fraction: float | None = None  # marks a simulated dose
    cone_beam: bool = False  # marks a simulated cone-beam scan; with neither, it is a restoration


def write_derived(
    source: Series, slices_hu: Iterable[Hu], folder: Path, derivation: Derivation
) -> list[Path]:
    """Write one slice for each of `source`, as they come, as a new series of the same study."""
    series_uid, now = uid.generate_uid(None), datetime.now()
    paths = []
    for number, (header, hu) in enumerate(zip(source.headers, slices_hu, strict=True), 1):
        with refusing(header.path), warnings.catch_warnings(action="ignore"):  # about the source's quirks
            source_stored = read_stored(header)
            dataset = inherited_dataset(header.path)
            _describe_derivation(dataset, header, derivation)
            _set_pixels(dataset, hu, header.shared.coding, source_stored)
            paths.append(_save(dataset, folder, series_uid, number, now))
            _verify(paths[-1], header)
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
        _set_pixels(dataset, hu, _NEW_CODING, np.where(np.isnan(hu), _NEW_PADDING, 0))
        paths.append(_save(dataset, folder, series_uid, number, now))
    return paths


def _new_dataset(patient_id: str, protocol: Protocol, description: str) -> Dataset:
    dataset = Dataset()
    dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.ImageType = ["DERIVED", "SECONDARY", "AXIAL"]
    dataset.PatientID = patient_id
    dataset.PatientName = f"{patient_id}^"
    dataset.StudyInstanceUID = uid.generate_uid(entropy_srcs=["fedct study", patient_id])
    dataset.FrameOfReferenceUID = uid.generate_uid(entropy_srcs=["fedct frame", patient_id])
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


def _describe_derivation(dataset: Dataset, source: Header, derivation: Derivation) -> None:
    kinds = dataset["ImageType"].value[2:] if "ImageType" in dataset and dataset["ImageType"].VM > 2 else []
    wanted = {
        CONE_BEAM_MARK: derivation.cone_beam or source.shared.protocol.cone_beam,
        RESTORED_MARK: not derivation.cone_beam and derivation.dose_fraction is None,
    }
    marks = [mark for mark, applies in wanted.items() if applies and mark not in kinds]
    dataset.ImageType = ["DERIVED", "SECONDARY", *(kinds or ["AXIAL"]), *marks]
    for keyword, length, words in (
        ("SeriesDescription", 64, f"{derivation.label[:46]} ({_RESEARCH_LABEL})"),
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
    if source.instance_uid:
        reference = Dataset()
        reference.ReferencedSOPClassUID = uid.CTImageStorage
        reference.ReferencedSOPInstanceUID = source.instance_uid
        reference.SpatialLocationsPreserved = "YES"
        dataset.SourceImageSequence = [reference]
    if source.shared.storage.lossy:
        dataset.LossyImageCompression = "01"
    if derivation.dose_fraction is not None:
        _scale_dose(dataset, derivation.dose_fraction)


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
    if hu.shape != source.shape:
        raise ValueError(f"A slice of shape {hu.shape} cannot stand for one of shape {source.shape}.")
    if not (np.isfinite(hu) | coding.padding(source)).all():
        raise FedctError(
            "A result holds values that are not numbers, so it was not written. Try float32 precision."
        )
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


def _save(dataset: Dataset, folder: Path, series_uid: str, number: int, now: datetime) -> Path:
    for keyword in _REQUIRED:
        if keyword not in dataset:
            setattr(dataset, keyword, None)
    dataset.SOPClassUID, dataset.Modality = uid.CTImageStorage, "CT"
    dataset.SeriesInstanceUID, dataset.SOPInstanceUID = series_uid, uid.generate_uid(None)
    dataset.InstanceNumber = number
    dataset.InstanceCreationDate, dataset.InstanceCreationTime = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    content = io.BytesIO()
    pydicom.dcmwrite(content, dataset, enforce_file_format=True)
    path = folder / f"{number:05d}.dcm"
    try:
        with path.open("xb") as file:
            file.write(content.getbuffer())
    except FileExistsError:
        raise InputError(f"{path} already exists. Write each series into an empty folder.") from None
    return path


def _verify(path: Path, source: Header) -> None:
    """A damaged source can lose, in the copy, the very elements that make its pixels HU at a place."""
    with suppress(Unusable):
        written = read_header(path)
        new, old = written.shared.coding, source.shared.coding
        if (
            written.shared.grid.matches(source.shared.grid)
            and math.dist(written.corner_mm, source.corner_mm) < 1e-6
            and math.dist((new.slope, new.intercept), (old.slope, old.intercept)) < 1e-9
        ):
            return
    path.unlink()
    raise Unusable(DAMAGED)


def _decimal(number: float) -> str:
    return format_number_as_ds(float(number))


def _plain(words: str, length: int) -> str:
    """Text that is valid in every character set, and stays one value."""
    return "".join(c if " " <= c <= "~" and c != "\\" else "?" for c in words[:length])
