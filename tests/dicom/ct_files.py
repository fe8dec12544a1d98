"""Builds CT files with pydicom alone, so that the reader is not tested against its own writer."""

import shutil
import subprocess
import zlib

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from fedct.dicom.read_series import find_series

needs_dciodvfy = pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy, from dicom3tools")


def ct_dataset(stored=None, z=0.0, syntax=uid.ExplicitVRLittleEndian, **elements):
    """A slice whose HU are its stored values, unless `elements` say otherwise. None removes an element."""
    stored = np.full((8, 10), round(z), np.int16) if stored is None else stored
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    defaults = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientID": "P1",
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=[str(elements.get("PatientID", "P1"))]),
        "SeriesInstanceUID": "1.2.3",
        "FrameOfReferenceUID": "1.2.4",
        "ImagePositionPatient": [0, 0, round(z, 6)],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.5, 0.75],
        "SliceThickness": 1,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "Rows": stored.shape[0],
        "Columns": stored.shape[1],
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": elements.get("BitsStored", 16) - 1,
        "PixelRepresentation": int(stored.dtype.kind == "i"),
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
    }
    for keyword, value in (defaults | elements).items():
        if isinstance(value, tuple):
            dataset.add_new(keyword, *value)  # with its VR
        elif value is not None:
            setattr(dataset, keyword, value)
    order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
    dataset.add_new("PixelData", "OW", stored.astype(stored.dtype.newbyteorder(order)).tobytes())
    return dataset


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def _unsigned(encode, **options):
    return lambda stored: encode(stored.view(np.uint16), **options)


_J2K = lambda stored: imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True)  # noqa: E731
_HTJ2K = lambda stored: imagecodecs.htj2k_encode(stored, reversible=True)  # noqa: E731
ENCODERS = {
    "1.2.840.10008.1.2.1.98": lambda stored: stored.tobytes(),
    "1.2.840.10008.1.2.8.1": lambda stored: zlib.compress(stored.tobytes(), wbits=-15),
    "1.2.840.10008.1.2.4.57": _unsigned(
        imagecodecs.jpeg8_encode, lossless=True, predictor=4, bitspersample=16
    ),
    "1.2.840.10008.1.2.4.70": _unsigned(
        imagecodecs.jpeg8_encode, lossless=True, predictor=1, bitspersample=16
    ),
    "1.2.840.10008.1.2.4.80": _unsigned(imagecodecs.jpegls_encode),
    "1.2.840.10008.1.2.4.90": _J2K,
    "1.2.840.10008.1.2.4.92": _J2K,
    "1.2.840.10008.1.2.4.110": _unsigned(imagecodecs.jpegxl_encode, lossless=True),
    "1.2.840.10008.1.2.4.201": _HTJ2K,
    "1.2.840.10008.1.2.4.202": _HTJ2K,
}


def save_compressed(dataset, frames, syntax, path, **packing):
    dataset.PixelData = encapsulate([bytes(ENCODERS[syntax](frame)) for frame in frames], **packing)
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.file_meta.MediaStorageSOPClassUID, dataset.preamble = dataset.SOPClassUID, bytes(128)
    dataset.save_as(path, implicit_vr=False, little_endian=True, force_encoding=True)
    return path


def write_ct(path, stored=None, z=0.0, **elements):
    return save(ct_dataset(stored, z, **elements), path)


def write_stack(folder, heights_mm, **elements):
    return [write_ct(folder / f"{number}.dcm", z=z, **elements) for number, z in enumerate(heights_mm)]


def only_series(path):
    (series,) = find_series(path).series
    return series


def outside_circle(side=32):
    y, x = np.mgrid[:side, :side] - (side - 1) / 2
    return np.hypot(y, x) > side / 2 - 1


def validation_errors(path):
    report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    assert "CTImage" in report
    return {line for line in report.splitlines() if line.startswith("Error")}


def assert_same_geometry(a, b):
    """Of two SimpleITK images."""
    assert a.GetSize() == b.GetSize()
    for fact in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(a, fact)() == pytest.approx(getattr(b, fact)(), abs=1e-4)
