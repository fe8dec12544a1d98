"""Indexing 20,000 files, beside a pydicom loop: python benchmarks/index_speed.py ONE_UNCOMPRESSED_CT_FILE"""

import io
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pydicom

from fedct.dicom.read_series import find_series
from fedct.workflows.check_data import check_data

PATIENTS, SLICES = 100, 200


def write_export(folder):
    """The file's own header with other UIDs and positions. The pixels are holes, which cost no disk."""
    dataset = pydicom.dcmread(sys.argv[1])
    for patient in range(PATIENTS):
        (folder / str(patient)).mkdir(parents=True)
        dataset.PatientID = dataset.PatientName = str(patient)
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = f"1.2.{patient}", f"1.3.{patient}"
        dataset.SOPInstanceUID, dataset.ImagePositionPatient = "1.4.9876543210", [0, 0, "98765.43"]
        dataset.save_as(content := io.BytesIO())
        header = content.getvalue()[: -len(dataset.PixelData)]
        for z in range(SLICES):
            own = header.replace(b"9876543210", b"1%05d%04d" % (patient, z))
            with (folder / str(patient) / f"{z}.dcm").open("wb") as file:
                file.write(own.replace(b"98765.43", b"%8.2f" % (z * dataset.SliceThickness)))
                file.truncate(content.tell())


def plain_loop():
    for path in export.glob("*/*"):
        dataset = pydicom.dcmread(path, stop_before_pixels=True)
        _ = dataset.SeriesInstanceUID, dataset.ImagePositionPatient


def command():
    subprocess.run([sys.executable, "-m", "fedct", "data", "check", export], check=True, capture_output=True)


def best_s(job, fresh):
    times_s = []
    for _ in range(3):
        if fresh:
            os.environ["FEDCT_HOME"] = tempfile.mkdtemp(dir=scratch)
        start_s = time.perf_counter()
        job()
        times_s.append(time.perf_counter() - start_s)
    return min(times_s)


logging.disable()
with tempfile.TemporaryDirectory() as scratch:
    write_export(export := Path(scratch) / "export")
    assert sum(map(len, find_series(export).series)) == PATIENTS * SLICES
    plain_s = best_s(plain_loop, True)
    print(f"pydicom loop: {plain_s:.2f} s")
    for name, job, fresh in (
        ("find_series", lambda: find_series(export), True),
        ("check_data, first", lambda: check_data(export), True),
        ("check_data, again", lambda: check_data(export), False),
        ("fedct data check, first", command, True),
        ("fedct data check, again", command, False),
    ):
        seconds = best_s(job, fresh)
        print(f"{name}: {seconds:.2f} s, {plain_s / seconds:.1f}x", flush=True)
