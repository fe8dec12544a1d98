import shutil
from contextlib import ExitStack

import pydicom
import pytest

from fedct.tracking import open_store
from fedct.workflows.phantoms import write_phantom_site
from tests.federation.machines import Machine, free_address, wait_for
from tests.federation.scripted_study import ScriptedStudy


@pytest.fixture(scope="session")
def marker():
    return "Quillfeather"


@pytest.fixture(scope="session")
def scans(tmp_path_factory, marker):
    """Five patients, one of whom is held out, with the marker in their tags and paths. Read-only."""
    folder = tmp_path_factory.mktemp("scans") / f"{marker}-ward"
    write_phantom_site(folder, patients=5, slices=3, size_px=96, seed=3)
    for number, patient in enumerate(sorted(folder.iterdir())):
        for path in list(patient.iterdir()):
            dataset = pydicom.dcmread(path)
            dataset.PatientName, dataset.PatientID = f"{marker}^{number}", f"{marker}{number}"
            dataset.InstitutionName = dataset.Manufacturer = dataset.SeriesDescription = marker
            dataset.save_as(path.with_stem(f"{marker}-{path.stem}"))
            path.unlink()
        patient.rename(folder / f"{marker}-{number}")
    return folder


@pytest.fixture(scope="session")
def with_empty_store(tmp_path_factory):
    """Gives a server's home a copy of an empty MLflow database, which takes seconds to create."""
    template = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    open_store(template)

    def give(home):
        (home / "server").mkdir(mode=0o700, parents=True)
        return shutil.copy(template, home / "server")

    return give


@pytest.fixture(scope="module")
def waiting_server(tmp_path_factory, with_empty_store):
    """A real server that never gets its quorum."""
    with Machine(tmp_path_factory.mktemp("waiting") / "server") as server:
        with_empty_store(server.home)
        words = ("--preset", "tiny", "--method", "corediff", "--min-sites", 99, "--address", free_address())
        process = server.start("server", "start", *words)
        wait_for(lambda: "Listening" in server.log or process.poll())
        yield server


@pytest.fixture
def machine(tmp_path):
    with ExitStack() as stack:
        yield lambda name, **setup: stack.enter_context(Machine(tmp_path / name, **setup))


@pytest.fixture
def scripted(home, with_empty_store):
    with_empty_store(home)
    with ScriptedStudy(home) as study:
        yield study
