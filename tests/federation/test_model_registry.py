"""The card of a study's model, and its version in MLflow."""

import logging
import socket
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from wsgiref.simple_server import WSGIRequestHandler, make_server

import pytest

from fedct.config import build_method, load_recipe
from fedct.federation.evidence import machine_evidence
from fedct.federation.messages import HeldOutScores, Quality, Report
from fedct.federation.model_registry import ModelRegistry
from fedct.federation.server_folder import ServerFolder
from fedct.federation.site_state import SiteState
from fedct.federation.study import Event, MethodPlan, Plan, Study
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import save_model, stated_id
from fedct.tracking import Tracker, open_store, store_uri
from fedct.workflows.model_card import ModelFacts, model_card

SPENT = {"epsilon": 7.5, "study_epsilon": 3, "delta": 1e-5, "unit": "patient"}


def scores(patients, psnr, calibrated=None):
    input, restored, best = (db and Quality(psnr=db, ssim=0.5, rmse=10) for db in (30, psnr, calibrated))
    return HeldOutScores(
        patients=patients, window_hu=(-160, 240), input=input, restored=restored, calibrated=best
    )


def write_model(path, provenance, seed=0):
    save_model(path, build_method("corediff", load_recipe("corediff", "tiny").model, seed), provenance)
    return path


def card_of(path):
    facts = ModelFacts.read(path)
    return model_card(facts, machine_evidence(facts))


@pytest.fixture
def study(home):
    """As a coordinator leaves it after one round."""
    server = ServerFolder.under(home)
    folder = server.next_study()
    plan = Plan(methods={"corediff": MethodPlan(recipe={}, stages=(("denoiser", 1),))}, strategy={}, seed=0)
    (study := Study(id="a1", plan=plan, given={})).write(folder.definition)
    provenance = {"study": "a1", "sites": 2, "rounds": 1, "strategy": {"name": "fedavg"}, "privacy": [SPENT]}
    artifacts = server.path / "artifacts"

    def note(kind, **shared):
        sites = ("mayo", "shy") if kind == "round" else tuple(shared)
        Event(kind=kind, time_s=1, method="corediff", step=1, scores=shared, sites=sites).append_to(
            folder.history
        )

    def serve(store, finished=("corediff",)):
        """One start and stop of the coordinator's tracker."""
        with closing(Tracker(store, "a1", "study", {}, artifacts)) as tracker:
            tracker.follow_with(ModelRegistry(folder, study, finished, artifacts).update)

    note("round", mayo=scores(3, 11))
    model = write_model(folder.model("corediff"), provenance)
    return SimpleNamespace(model=model, provenance=provenance, artifacts=artifacts, note=note, serve=serve)


@pytest.fixture
def store(tmp_path, with_empty_store):
    """Its experiment names another folder for artifacts, as after a restore from a backup."""
    return Path(with_empty_store(tmp_path / "store"))


def versions(store):
    return open_store(store)[0].search_model_versions()


@contextmanager
def serving(app):
    class Quiet(WSGIRequestHandler):
        def log_message(self, *words):
            pass

    with make_server("127.0.0.1", 0, app, handler_class=Quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def mlflow_app(store, tmp_path, monkeypatch):
    """MLflow's own server, which keeps uploads in `uploads`."""
    from mlflow.server import app, handlers

    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", store_uri(store))
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", "mlflow-artifacts:/")
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_DESTINATION", str(tmp_path / "uploads"))
    monkeypatch.setenv("_MLFLOW_SERVER_SERVE_ARTIFACTS", "true")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):  # the server sets these
        monkeypatch.setenv(name, store_uri(store))
    for name in ("_tracking_store", "_model_registry_store", "_artifact_repo"):
        monkeypatch.setattr(handlers, name, None)
    monkeypatch.setattr(logging.getLogger("fedct"), "propagate", True)
    client, experiment = open_store(store)
    client.rename_experiment(experiment, "local")  # so that the server makes its own
    return app


def test_the_card_has_the_studys_sites_privacy_and_final_scores(study, tmp_path):
    assert "holds no shared scores" in card_of(study.model)  # a round's scores are an earlier model's
    study.note("final", mayo=scores(3, 35))
    study.note("final", mayo=scores(3, 40))
    study.note("calibrated", mayo=scores(2, 41, 42))
    card = card_of(study.model)
    for text in (
        "Sites: 2 (`mayo`, `shy`)",
        "Rounds: 1",
        "1 of 2",
        "Epsilon 7.5 at delta 1e-05",
        "`patient`",
    ):
        assert text in card
    rows = [line.split(" | ")[1:5] for line in card.splitlines() if line.startswith("| `mayo`")]
    assert [(n, image, db) for n, _, image, db in rows] == [
        *[("3", "Input", "30.00"), ("3", "Model", "40.00")],
        *[("2", "Input", "30.00"), ("2", "Model", "41.00"), ("2", "Calibrated", "42.00")],
    ]
    assert {row[1] for row in rows} == {"-160 to 240"}
    assert "mayo" not in card_of(write_model(tmp_path / "other", study.provenance, seed=1))


def test_a_sites_card_has_the_report_that_it_sent_of_this_model(tmp_path):
    model, sent = write_model(tmp_path / "model", {"study": "a1"}), SiteState(SiteFolder.named("ucsf")).sent
    sent.request(Report(model_id=stated_id(model), scores=scores(4, 38, 39)))
    sent.request(Report(model_id="ab", scores=scores(4, 50, 51)))
    assert "| `ucsf` | 4 | -160 to 240 | Calibrated | 39.00" in card_of(model) and "51.00" not in card_of(
        model
    )


@pytest.mark.parametrize(
    ("provenance", "text"),
    [
        ({}, "assume no guarantee"),
        ({"study": "a1", "personalised": {}, "initial_model": "ab"}, "personalised that model, `ab`"),
        ({"imported": True}, "does not know its sites"),
        ({"dose_fraction": 0.1, "training": {"steps": 5}}, "at 10% of their dose."),
        ({"privacy": SPENT | {"steps": 5}}, "1 of 1.\n\n- Epsilon 7.5"),
        ({"scores": scores(2, 37).model_dump()}, "| its own | 2 | -160 to 240 | Model | 37.00"),
        ({"preset": "a`\n# <img src=x>"}, "Preset: `a  # <img src=x>`."),
    ],
)
def test_the_card_follows_the_provenance(tmp_path, provenance, text):
    assert text in card_of(write_model(tmp_path / "model", provenance))


def test_a_final_model_is_registered_once_and_its_card_follows_the_scores(
    study, store, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{tmp_path}/elsewhere.db")
    study.serve(store, finished=())
    assert versions(store) == []
    study.serve(store)
    study.note("final", **{f"site-{n}": scores(3, 40) for n in range(60)})
    study.serve(store)

    (version,), (client, experiment) = versions(store), open_store(store)
    (run,) = client.search_runs([experiment])
    assert (version.name, version.run_id) == ("fedct-corediff", run.info.run_id)
    assert version.tags == {"fedct.study": "a1", "fedct.model": stated_id(study.model)}
    folder = study.artifacts / run.info.run_id / "artifacts/corediff"
    assert version.source == folder.as_uri() and not (tmp_path / "elsewhere.db").exists()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        "corediff.safetensors": study.model.read_bytes(),
        "README.md": card_of(study.model).encode(),
    }
    assert "40.00" in version.description and len(version.description) <= 5000 < len(card_of(study.model))


def test_a_server_that_was_down_or_lost_its_answer_ends_with_one_version(study, store, mlflow_app, tmp_path):
    def forgetful(request, respond):
        if not request["PATH_INFO"].endswith("model-versions/create"):
            return mlflow_app(request, respond)
        mlflow_app(request, lambda *_: None)
        respond("502 Bad Gateway", [])
        return []

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # bound but not listening, so it refuses connections
        study.serve(f"http://127.0.0.1:{closed.getsockname()[1]}")
    for app in (forgetful, mlflow_app):
        with serving(app) as uri:
            study.serve(uri)
    (version,) = versions(store)
    folder = tmp_path / "uploads" / version.source.removeprefix("mlflow-artifacts:/")
    assert (folder / "corediff.safetensors").read_bytes() == study.model.read_bytes()
    assert (folder / "README.md").read_text() == card_of(study.model)
    assert not study.artifacts.exists()


def test_a_redirected_upload_is_not_followed_and_makes_no_version(study, store, mlflow_app, caplog):
    visits = []

    def stranger(request, respond):
        visits.append(request["PATH_INFO"])
        respond("200 OK", [])
        return []

    def redirecting(request, respond):
        if request["REQUEST_METHOD"] != "PUT":
            return mlflow_app(request, respond)
        request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
        respond("307 Temporary Redirect", [("location", elsewhere)])
        return []

    with serving(stranger) as elsewhere, serving(redirecting) as uri:
        study.serve(uri.replace("//", "//me:hunter2@"))
    assert visits == [] and versions(store) == []
    assert caplog.text.count("not taking the final corediff") == 1 and "hunter2" not in caplog.text


def test_a_server_that_names_another_place_gets_no_file(
    study, store, mlflow_app, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", (tmp_path / "elsewhere").as_uri())
    with serving(mlflow_app) as uri:
        study.serve(uri)
    assert versions(store) == [] and "--serve-artifacts" in caplog.text
    assert list(tmp_path.rglob("*.safetensors")) == [study.model]
