"""Write the jobs' inputs. Each function but the first takes the path to make."""

import io
import os
from dataclasses import replace
from pathlib import Path

import pydicom
import torch

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU, fastest_precision, precision_name
from fedct.dicom.read_series import find_series, slice_in_series
from fedct.dicom.write_series import write_new
from fedct.storage.model_file import save_model
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.simulate import simulate
from fedct.workflows.train import train

_EXPORTED_SLICES = 200


def machine():
    return {
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "fastest": precision_name(fastest_precision(CPU)),
        "torch": torch.__version__,
    }


def generated_sites(path, side_px):
    write_phantom_site(path, patients=3, slices=4, size_px=side_px)


def generated_pairs(path, side_px):
    write_phantom_site(Path("new"), patients=1, slices=2, size_px=side_px, seed=1)
    (path / "patient").mkdir(parents=True)
    simulate(next(Path("new").iterdir()).rename(path / "patient/full"), path / "patient/quarter", 0.25)


def series(path, sites, slices):
    """A real series, run through forwards and backwards until it is long enough, and its quarter dose."""
    source = _first_series(sites)
    order = [*range(len(source)), *range(len(source) - 2, 0, -1)]
    _write_series(path / "full", source, [order[index % len(order)] for index in range(slices)])
    simulate(path / "full", path / "quarter", 0.25)


def copies(path, file, slices):
    source, index = slice_in_series(file)
    _write_series(path, source, [index] * slices)


def export(path, sites, patients):
    """A real, uncompressed file's header with other UIDs and positions. The pixels are holes, which cost no disk."""
    dataset = pydicom.dcmread(_first_series(sites).paths[0])
    for patient in range(patients):
        (path / str(patient)).mkdir(parents=True)
        dataset.PatientID = dataset.PatientName = str(patient)
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = f"1.2.{patient}", f"1.3.{patient}"
        dataset.SOPInstanceUID, dataset.ImagePositionPatient = "1.4.9876543210", [0, 0, "98765.43"]
        dataset.save_as(content := io.BytesIO())
        header = content.getvalue()[: -len(dataset.PixelData)]
        for z in range(_EXPORTED_SLICES):
            own = header.replace(b"9876543210", b"1%05d%04d" % (patient, z))
            with (path / str(patient) / f"{z}.dcm").open("wb") as file:
                file.write(own.replace(b"98765.43", b"%8.2f" % (z * dataset.SliceThickness)))
                file.truncate(content.tell())
    assert sum(map(len, find_series(path).series)) == patients * _EXPORTED_SLICES


def paper(path, sites, width, steps):
    """The `paper` network on `compact`'s patches and rate, which a CPU can afford."""
    compact = vars(load_recipe("corediff", "compact").training)
    training = {name: compact[name] for name in ("batch_size", "patch_px", "learning_rate", "average_steps")}
    train(sites, path, preset="paper", steps=steps, config=_narrowed(width) | {"training": training})


def untrained(path, method, preset, width):
    save_model(path, build_method(method, load_recipe(method, preset, _narrowed(width)).model), {})


def _narrowed(width):
    return {"model": {"width": width}} if width else {}


def _first_series(folder):
    return min(find_series(folder).series, key=lambda one: one.paths[0])


def _write_series(path, source, indices):
    volume = replace(source.volume(indices), adjoins=(False, *[True] * (len(indices) - 1)))
    path.mkdir(parents=True)
    write_new(volume, path, patient_id="a", protocol=source.protocol, description="")
