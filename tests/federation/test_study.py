"""One study, run with the commands that its users type, and then looked at from every side."""

import hashlib
import json
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pydicom
import pytest

from fedct.dicom.read_series import find_series
from fedct.federation.messages import Report
from fedct.federation.roster import invite_site
from fedct.federation.server_status import server_status
from fedct.federation.site_status import site_status
from fedct.storage.model_file import load_model
from fedct.tracking import open_store
from fedct.workflows.simulate import simulate
from tests.federation.machines import Machine, content_of, free_address, wait_for

ROUNDS = 3
SCORES = [f"{group}{name}" for group in ("", "input_") for name in ("psnr", "ssim", "rmse")]


def listening_ports(process):
    """What the kernel says, which also covers sockets that native code has opened."""
    proc = Path(f"/proc/{process.pid}")
    owned = {str(link.resolve().name) for link in (proc / "fd").iterdir()}
    rows = [line.split() for table in proc.glob("net/tcp*") for line in table.read_text().splitlines()[1:]]
    return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in owned]


@pytest.fixture(scope="module")
def study(tmp_path_factory, scans, marker):
    """mayo shares its scores, ucsf keeps the default minimum, and late comes after the last round."""
    folder, address = tmp_path_factory.mktemp("study"), free_address()
    with ExitStack() as stack:
        server = stack.enter_context(Machine(folder / "server"))
        mayo, ucsf, late = (stack.enter_context(Machine(folder / marker / n)) for n in ("m", "u", "l"))
        plan = ("--preset", "tiny", "--method", "corediff", "--rounds", ROUNDS, "--min-sites", 2)
        serving = server.start("server", "start", *plan, "--address", address)
        server.run("server", "invite", "mayo", "-o", mayo.folder / "invite", "--address", address)
        joining = ("client", "join", "--invite", "invite", "--data", scans, "--dose", 0.05, "--site")
        first = mayo.start(*joining, "mayo", "--min-patients", 1)
        wait_for(lambda: "mayo is online" in server.log or first.poll() or serving.poll())
        waiting = server_status(home=server.home)
        ports = sys.platform == "linux" and [listening_ports(process) for process in (serving, first)]
        invite_site("ucsf", ucsf.folder / "invite", home=server.home)
        ucsf.finish(ucsf.start(*joining, "ucsf"))
        mayo.finish(first)

        # A file where the models belong provokes an exception that quotes a marked path.
        invite_site("late", late.folder / "invite", home=server.home)
        (late.home / "sites/late").mkdir(mode=0o700, parents=True)
        (late.home / "sites/late/models").touch()
        failing = late.start(*joining, "late")

        split = json.loads((mayo.home / "sites/mayo/split.json").read_text())
        normal = next(series for series in find_series(scans).series if series.patient in split["training"])
        simulate(normal, mayo.folder / "low", 0.05)
        mayo.run("calibrate", "--ldct", sorted(mayo.folder.glob("low/*"))[1], "--ndct", normal.paths[1])
        late.finish(failing, exit_code=1)
        (late.home / "sites/late/models").unlink()
        again = late.start("client", "join", "--site", "late")
        withheld = mayo.run("client", "report", "--site", "mayo", "--min-patients", 2)
        late.finish(again)
        serving.send_signal(signal.SIGINT)
        server.finish(serving)
        journal_before = (server.home / "server/studies/001/history.jsonl").read_text()

        kept = mayo.run("client", "report", "--site", "mayo", "--min-patients", 1)
        outbox = site_status("mayo", home=mayo.home)["kept_reports"]
        serving = server.start("server", "start")
        wait_for(lambda: server.log.count("Staying up") == 2 or serving.poll())
        sent = mayo.run("client", "report", "--site", "mayo")
        serving.send_signal(signal.SIGINT)
        server.finish(serving)

        client, experiment = open_store(server.home / "server/mlflow.db")
        runs = {run.info.run_name: run for run in client.search_runs([experiment])}
        yield SimpleNamespace(
            address=address,
            server=server,
            sites={"mayo": mayo, "ucsf": ucsf, "late": late},
            waiting=waiting,
            ports=ports,
            reports=[report["reports"]["corediff"] for report in (withheld, kept, sent)],
            outbox=outbox,
            journal_before=journal_before,
            patient_keys=[*split["training"], *split["held_out"]],
            runs=runs,
            history=lambda run, name: sorted(
                (one.step, one.value)
                for one in client.get_metric_history(runs[run].info.run_id, f"corediff/{name}")
            ),
        )


def test_the_server_waits_for_its_quorum_and_then_completes(study):
    assert (study.waiting["state"], study.waiting["round"], study.waiting["model"]) == ("waiting", 0, None)
    status = study.server.run("server", "status")
    assert (status["state"], status["round"], status["running"]) == ("complete", ROUNDS, False)
    assert {name: site["rounds"] for name, site in status["sites"].items()} == {
        "mayo": 3,
        "ucsf": 3,
        "late": 0,
    }
    text = study.server.finish(study.server.start("server", "status"))
    assert f"{study.reports[-1]['calibrated_psnr']:.2f}" in text


def test_every_site_holds_the_final_model_even_one_that_came_late(study):
    final = load_model(Path(server_status(home=study.server.home)["model"]))
    for name, site in study.sites.items():
        status = site_status(name, home=site.home)
        assert load_model(Path(status["model"])).id == final.id and status["epsilon"] is None


def test_mlflow_has_a_run_for_the_study_and_a_child_for_each_site(study):
    parents = {name: run.data.tags.get("mlflow.parentRunId") for name, run in study.runs.items()}
    assert parents == {"study 001": None} | dict.fromkeys(study.sites, study.runs["study 001"].info.run_id)
    assert {run.info.status for run in study.runs.values()} == {"FINISHED"}
    assert study.runs["study 001"].data.params["corediff.preset"] == "tiny"


def test_each_round_is_scored_once_beside_the_input_and_the_model_gains(study):
    for name in SCORES:
        assert [step for step, _ in study.history("mayo", name)] == list(range(ROUNDS + 1))
    assert {count for _, count in study.history("mayo", "patients")} == {1}
    assert study.history("mayo", "psnr")[-1][1] > study.history("mayo", "input_psnr")[-1][1] + 0.5


def test_scores_below_the_sites_minimum_are_withheld(study):
    assert study.runs["ucsf"].data.metrics == {} and study.runs["ucsf"].data.tags["scores"] == "withheld"
    assert site_status("ucsf", home=study.sites["ucsf"].home)["sent"]["with_scores"] == 0
    assert study.reports[0]["status"] == "withheld" and '"kind":"calibrated"' not in study.journal_before


def test_a_report_is_kept_while_the_server_is_down_and_then_lands_in_the_sites_run(study):
    _, kept, sent = study.reports
    assert (kept["status"], study.outbox, sent["status"]) == ("kept", ["corediff"], "sent")
    for name in ("calibrated_psnr", "calibrated_ssim", "calibrated_rmse", "uncalibrated_psnr"):
        assert study.history("mayo", name) == [(ROUNDS, sent[name])]
    assert study.history("mayo", "report_patients") == [(ROUNDS, 1)]
    assert sent["uncalibrated_psnr"] == pytest.approx(study.history("mayo", "psnr")[-1][1], abs=0.01)


def test_the_site_logs_all_that_left_it(study):
    status = study.sites["mayo"].run("client", "status", "--site", "mayo")
    assert status["sent"]["messages"] == {
        "greeting": 2,
        "enrolment": 1,
        "update": ROUNDS,
        "receipt": 1,
        "report": 1,
    }
    assert status["kept_reports"] == []
    log = Path(status["sent"]["log"]).read_text()
    lines = [json.loads(line) for line in log.splitlines()]
    report = Report.model_validate(lines[-1]["fields"]).encode()
    assert (lines[-1]["sha256"], lines[-1]["size_bytes"]) == (hashlib.sha256(report).hexdigest(), len(report))
    updates = [line for line in lines if line["kind"] == "update"]
    assert [line["fields"]["update"]["round"] for line in updates] == [1, 2, 3]
    assert all(0 < line["size_bytes"] - 2 * line["weights"] < 1000 for line in updates)  # 16 bits each
    assert json.loads((study.sites["mayo"].folder / "invite").read_text())["token"] not in log


def test_no_identifier_reaches_the_coordinator_even_in_an_exception(study, scans, marker):
    assert marker in study.sites["late"].log.split("Error:")[1].splitlines()[0]
    assert "late sent the error code failed" in study.server.log
    datasets = [pydicom.dcmread(path) for path in scans.rglob("*.dcm")]
    uids = {
        uid for one in datasets for uid in (one.StudyInstanceUID, one.SeriesInstanceUID, one.SOPInstanceUID)
    }
    files = content_of(study.server.folder)
    for name, site in study.sites.items():  # the fields of every message
        files |= {(path := site.home / f"sites/{name}/sent.jsonl"): path.read_bytes()}
    assert {"log.txt", "mlflow.db", "history.jsonl"} <= {path.name for path in files}
    for text in (marker, *uids, *study.patient_keys):
        assert [path for path, content in files.items() if text.encode() in content] == []


def test_the_sites_key_is_made_at_the_site_and_stays_there(study):
    mayo = study.sites["mayo"]
    key = json.loads((mayo.home / "sites/mayo/membership.json").read_text())["private_key"]
    invitation = (mayo.folder / "invite").read_bytes()
    at_the_server = b"".join(content_of(study.server.folder).values())
    assert b"PRIVATE KEY" not in invitation and key.splitlines()[1].encode() not in at_the_server
    assert json.loads(invitation)["token"].encode() not in at_the_server


def test_state_is_readable_by_its_owner_alone(study):
    mayo = study.sites["mayo"]
    for folder in (study.server.home / "server", mayo.home / "sites/mayo"):
        paths = [folder, mayo.folder / "invite", *content_of(folder)]
        assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_sites_call_the_server_alone_and_the_server_calls_nobody(study):
    assert study.address in study.server.addresses("bind")
    assert study.server.addresses("connect") == study.server.addresses("getaddrinfo") == set()
    for site in study.sites.values():
        assert site.addresses("bind") == set()
        assert site.addresses("connect") | site.addresses("getaddrinfo") == {study.address}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_server_opens_one_port_and_a_site_none(study):
    assert study.ports == [[int(study.address.split(":")[1])], []]


def test_the_ui_opens_on_the_study_and_is_read_only(study):
    ui = study.server.start("ui", "--port", 0)
    entrance, run = ui.stdout.readline().strip(), study.runs["study 001"].info
    with httpx.Client(base_url=entrance.removesuffix("/study"), trust_env=False, timeout=60) as page:
        assert run.run_id in page.get(entrance).text and "MLflow" in page.get("/").text
        api = "/ajax-api/2.0/mlflow/runs"
        found = page.post(f"{api}/search", json={"experiment_ids": [run.experiment_id]})
        assert len(found.json()["runs"]) == 4
        assert page.post(f"{api}/delete", json={"run_id": run.run_id}).status_code == 403
        # Told "forbidden", the page would show no report, where it otherwise asks for the file itself.
        assert page.post("/ajax-api/2.0/mlflow/artifacts/presigned-download-url").status_code == 501
        assert page.get("/ajax-api/3.0/mlflow/assistant/config").status_code == 404
    ui.send_signal(signal.SIGINT)
    study.server.finish(ui)
    assert "Warning" not in study.server.log
