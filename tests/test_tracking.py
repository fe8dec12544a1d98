import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from fedct.federation.history import History
from fedct.federation.messages import HeldOutScores, Quality
from fedct.federation.study import Event
from fedct.tracking import Entry, Tracker, open_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("a store 100% ours") / "mlflow.db"


def read(store, study):
    """Each run's metrics as lists of (step, value), and its tags."""
    client, experiment = open_store(store)
    runs = client.search_runs([experiment], f"tags.`fedct.study` = '{study}'")
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {
        run.info.run_name: run.data.tags
        | {
            key: sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, key))
            for key in run.data.metrics
        }
        for run in runs
    }


def scores(patients, psnr, calibrated=None):
    def quality(value):
        return Quality(psnr=value, ssim=0.5, rmse=10)

    return HeldOutScores(
        patients=patients,
        window_hu=(-1000, 1000),
        input=quality(30),
        restored=quality(psnr),
        calibrated=calibrated and quality(calibrated),
    )


def test_the_history_reaches_mlflow_once_however_often_it_is_replayed(store, tmp_path):
    shared = {"mayo": scores(3, 40), "ucsf": scores(1, 36)}
    with closing(Tracker(store, "a1", "study", {"seed": 0})) as tracker:
        history = History(tmp_path / "history", tracker)
        history.add(Event(kind="round", time_s=1, method="m", step=0, scores=shared, sites=(*shared, "shy")))
        for _ in range(2):
            history.add_scores("m", 1, "mayo", scores(2, 41, calibrated=42))
    first = read(store, "a1")
    with closing(Tracker(store, "a1", "study", {"seed": 0})) as tracker:
        History(tmp_path / "history", tracker)
    assert read(store, "a1") == first

    study, mayo = first["study"], first["mayo"]
    assert (study["m/psnr"], study["m/patients"], study["m/round_sites"]) == ([(0, 39)], [(0, 4)], [(1, 3)])
    assert (mayo["m/psnr"], mayo["m/input_psnr"], mayo["m/calibrated_psnr"]) == (
        [(0, 40)],
        [(0, 30)],
        [(1, 42)],
    )
    assert not any(key.startswith("m/") for key in first["shy"])
    rows = [line.replace("&emsp;", "").split("|")[3:-1] for line in study["mlflow.note.content"].splitlines()]
    assert rows[-3:] == [["2", "30.00", "41.00", "42.00"], ["-"] * 4, ["1", "30.00", "36.00", "-"]]


def test_studies_keep_apart_in_a_store_that_is_named_by_its_uri(store):
    open_store(store)
    uri = open_store(store)[0].tracking_uri
    for study, psnr in (("b1", 31), ("b2", 32)):
        with closing(Tracker(uri, study, "study", {})) as tracker:
            tracker.log([Entry("mayo", "m", 0, 1.0, {"psnr": psnr})])
    assert [read(store, study)["mayo"]["m/psnr"] for study in ("b1", "b2")] == [[(0, 31)], [(0, 32)]]
    assert [path.name for path in store.parent.parent.glob("a*store*") if not path.is_symlink()] == [
        store.parent.name
    ]


def test_a_dead_mlflow_costs_a_warning_without_the_password_and_no_scores(store, tmp_path, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # bound but not listening, so it refuses connections
        uri = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        with closing(Tracker(uri, "c1", "study", {})) as tracker:
            History(tmp_path / "history", tracker).add_scores("m", 5, "mayo", scores(3, 40))
    assert "MLflow is not taking the scores" in caplog.text and "hunter2" not in caplog.text
    with closing(Tracker(store, "c1", "study", {})) as tracker:
        History(tmp_path / "history", tracker)
    assert read(store, "c1")["mayo"]["m/psnr"] == [(5, 40)]


@pytest.mark.parametrize(
    "statement", ["import fedct.federation.superlink", "import fedct.tracking as t; t.open_store('unused')"]
)
def test_telemetry_is_off_before_flower_or_mlflow_is_imported(statement):
    """The script stops at that import, so neither library runs with the switches as they are given here."""
    switches = {
        "FLWR_TELEMETRY_ENABLED": "1",
        "FLWR_DISABLE_UPDATE_CHECK": "0",
        "MLFLOW_DISABLE_TELEMETRY": "false",
    }
    script = f"""
import os, sys
def stop(event, arguments):
    if event == "import" and arguments[0].split(".")[0] in ("flwr", "mlflow"):
        print(*map(os.environ.get, {list(switches)}), flush=True)
        os._exit(0)
sys.addaudithook(stop)
{statement}
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | switches, text=True)
    assert printed.split() == ["0", "1", "true"]
