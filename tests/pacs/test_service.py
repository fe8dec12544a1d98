import io
import shutil
import socket
import stat
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, evt

from fedct.dicom.read_series import find_series
from fedct.errors import FedctError, InputError
from fedct.pacs import receiver, service, spool
from fedct.pacs.settings import AllowList, PacsSettings
from fedct.workflows.denoise import denoise
from fedct.workflows.simulate import simulate
from tests.dicom.ct_files import only_series, write_ct, write_stack
from tests.pacs.nodes import Nodes, free_port, listens, needs_dcmtk, needs_orthanc, storescu, until


@pytest.fixture
def nodes(tmp_path):
    yield (nodes := Nodes(tmp_path))
    nodes.close()


@contextmanager
def serving(model, destination_port, **settings):
    port, stop = free_port(), threading.Event()
    settings = PacsSettings(port, f"PACS@127.0.0.1:{destination_port}", **{"wait_s": 0.2} | settings)
    thread = threading.Thread(target=service.serve, args=(settings, stop), kwargs={"model": model})
    thread.start()
    try:
        until(lambda: listens(port) or not thread.is_alive())
        yield port
    finally:
        stop.set()
        thread.join()


def connect(port):
    node = AE("SCANNER")
    node.add_requested_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian)
    return node.associate("127.0.0.1", port)


def files(folder, pattern="*"):
    return sorted(folder.glob(pattern))


@needs_dcmtk
@needs_orthanc
def test_a_series_sent_to_orthanc_comes_back_once_as_a_second_series_of_its_study(
    nodes, phantom_site, trained_model, tmp_path
):
    simulate(phantom_site / "phantom-7-0", tmp_path / "low", 0.1)
    denoise(tmp_path / "low", tmp_path / "expected", model=trained_model)
    archive_port, port = free_port(), free_port()
    nodes.fedct(
        port, f"ORTHANC@127.0.0.1:{archive_port}", trained_model, "--allow", "ORTHANC@127.0.0.1", "--wait", 2
    )
    with nodes.orthanc(archive_port, port) as orthanc:
        assert storescu(archive_port, files(tmp_path / "low")) == 0
        until(lambda: "that fedct has denoised" in nodes.log() and "Forwarded 6" in nodes.log())
        (study,) = orthanc.get("/studies?expand").json()
        instances = [orthanc.get(f"/series/{one}").json()["Instances"] for one in study["Series"]]
        assert list(map(len, instances)) == [6, 6]
        for name in (name for series in instances for name in series):
            content = orthanc.get(f"/instances/{name}/file").content
            if "FEDCT_RESTORED" in pydicom.dcmread(io.BytesIO(content)).ImageType:
                (tmp_path / "back").mkdir(exist_ok=True)
                (tmp_path / "back" / name).write_bytes(content)
    back, expected, low = (only_series(tmp_path / name).volume().hu for name in ("back", "expected", "low"))
    np.testing.assert_allclose(back, expected, atol=1)
    assert np.nanstd(back - low) > 5 and nodes.log().count("Denoised ") == 1


@needs_dcmtk
def test_nothing_acknowledged_is_lost_to_a_kill_or_to_a_destination_that_is_down(
    nodes, identity_model, tmp_path, home
):
    paths = write_stack(tmp_path / "in", range(10))
    port, destination_port = free_port(), free_port()
    options = (port, f"PACS@127.0.0.1:{destination_port}", identity_model, "--wait", 0.2)
    process, association = nodes.fedct(*options), connect(port)
    assert [association.send_c_store(path).Status for path in paths[:6]] == [0] * 6
    process.kill(), process.wait(), association.abort()

    process = nodes.fedct(*options)
    until(lambda: "Cannot forward" in nodes.log())
    process.kill(), process.wait()
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home / "pacs").rglob("*"))

    nodes.fedct(*options)
    received = nodes.storescp(destination_port)
    until(lambda: "Forwarded 6" in nodes.log())
    assert only_series(received).volume().hu[:, 0, 0].tolist() == list(range(6))
    # The sender starts again, a little before where it was cut off.
    assert storescu(port, paths[4:]) == 0
    until(lambda: nodes.log().count("Forwarded 6") == 2)
    assert len(files(received)) == 10
    assert only_series(received).volume().hu[:, 0, 0].tolist() == list(range(10))


@needs_dcmtk
def test_a_mixed_study_is_taken_whole_and_only_its_ct_comes_back(nodes, identity_model, tmp_path, home):
    for path in write_stack(tmp_path / "in", range(3)):
        dataset = pydicom.dcmread(path)
        dataset.compress(uid.RLELossless)
        dataset.save_as(path)
    write_ct(
        tmp_path / "in" / "scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesInstanceUID="1.7"
    )
    write_ct(tmp_path / "in" / "shot", SOPClassUID=uid.SecondaryCaptureImageStorage, SeriesInstanceUID="1.8")
    write_ct(tmp_path / "in" / "no-hu", RescaleSlope=None, SeriesInstanceUID="1.9")
    received = nodes.storescp(destination_port := free_port(), "+xi")
    with serving(identity_model, destination_port, keep_days=0) as port:
        assert storescu(port, files(tmp_path / "in"), "-xr") == 0
        until(lambda: len(files(received)) == 3 and len(files(home, "pacs/*/*/*/*.dcm")) == 1)
    assert only_series(received).volume().hu[:, 0, 0].tolist() == [0, 1, 2]
    (kept,) = files(home, "pacs/FEDCT/failed/*/*.dcm")
    assert pydicom.dcmread(kept).SeriesInstanceUID == "1.9"


def test_a_result_waits_until_the_destination_takes_it(identity_model, tmp_path, home):
    answers, stored = [0xA700, 0, 0xA700, 0xB000, 0x0111], []
    archive = AE("PACS")
    archive.add_supported_context(uid.CTImageStorage)
    handler = (evt.EVT_C_STORE, lambda event: stored.append(event.dataset.InstanceNumber) or answers.pop(0))
    server = archive.start_server(("127.0.0.1", 0), block=False, evt_handlers=[handler])
    with serving(identity_model, server.server_address[1]) as port:
        association = connect(port)
        for path in write_stack(tmp_path / "in", range(3)):
            association.send_c_store(path)
        association.release()
        until(lambda: not answers and not files(home, "pacs/*/outgoing/*"))
    server.shutdown()
    assert stored == [1, 1, 2, 2, 3] and len(files(home, "pacs/*/done/*/*.dcm")) == 3


def test_what_cannot_be_stored_is_not_acknowledged(identity_model, tmp_path, monkeypatch, home):
    with serving(identity_model, free_port()) as port:
        association = connect(port)
        assert association.send_c_store(write_ct(tmp_path / "a", SeriesInstanceUID=None)).Status == 0xC000
        monkeypatch.setattr(spool, "_LEAST_FREE_BYTES", shutil.disk_usage(home).total)
        assert association.send_c_store(write_ct(tmp_path / "b")).Status == 0xA700
        monkeypatch.undo()
        monkeypatch.setattr(receiver, "_MAX_INSTANCE_BYTES", 2**20)
        association.dimse_timeout = 5
        assert "Status" not in association.send_c_store(
            write_ct(tmp_path / "c", np.zeros((2000, 2000), np.int16))
        )
    assert not files(home, "pacs/*/*/*/*.dcm")


def test_a_series_that_keeps_killing_the_service_is_set_aside(home):
    (job := (queue := spool.Spool("FEDCT")).folder / "working" / "a").mkdir()
    assert [queue.count_attempt(job) for _ in range(5)] == [1, 2, 3, 4, 5]
    service._work(job, queue, None)
    assert files(queue.failed) == [queue.failed / "a"]


@needs_dcmtk
def test_only_allowed_callers_with_a_certificate_get_in_and_results_leave_over_tls(
    nodes, identity_model, tmp_path
):
    for name in ("ours", "stranger"):
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        output = ("-keyout", f"{name}.key", "-out", f"{name}.pem")
        subprocess.run(["openssl", *request.split(), *output], cwd=tmp_path, check=True, capture_output=True)
    cert, key = tmp_path / "ours.pem", tmp_path / "ours.key"
    trusted = ("+tls", key, cert, "+cf", cert)
    stranger = ("+tls", tmp_path / "stranger.key", tmp_path / "stranger.pem", "+cf", cert)
    received, paths = (
        nodes.storescp(destination_port := free_port(), *trusted),
        write_stack(tmp_path / "in", [0, 1]),
    )
    tls = {"tls_cert": cert, "tls_key": key, "tls_ca": cert, "forward_ca": cert}
    with (
        serving(identity_model, destination_port, allow=("CT1@127.0.0.1",), **tls) as port,
        socket.create_connection(("127.0.0.1", port)),  # a silent caller blocks nobody
    ):
        for options in (("-aet", "CT1"), ("-aet", "CT1", *stranger), ("-aet", "CT2", *trusted)):
            assert storescu(port, paths[:1], *options) != 0
        assert storescu(port, paths[1:], "-aet", "CT1", *trusted) == 0
        until(lambda: not files(tmp_path, "home/pacs/*/outgoing/*") and files(received))
    assert [series.volume().hu[:, 0, 0].tolist() for series in find_series(received).series] == [[1]]


def test_results_reach_an_archive_whose_authority_states_no_key_usage(nodes, identity_model, tmp_path):
    for request in (
        "-subj /CN=hospital -keyout ca.key -out ca.pem",
        "-subj /CN=archive -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1",
    ):
        command = f"openssl req -x509 -newkey rsa:2048 -nodes {request}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ("+tls", tmp_path / "key.pem", tmp_path / "cert.pem", "--ignore-peer-cert")
    received = nodes.storescp(destination_port := free_port(), *tls)
    with serving(identity_model, destination_port, forward_ca=tmp_path / "ca.pem") as port:
        assert storescu(port, write_stack(tmp_path / "in", [7])) == 0
        until(lambda: not files(tmp_path, "home/pacs/*/outgoing/*") and files(received))
    assert find_series(received).series[0].volume().hu[:, 0, 0].tolist() == [7]


def test_the_allow_list_checks_title_and_address():
    allowed = AllowList(
        PacsSettings(104, "", host="0.0.0.0", allow=("CT1@192.0.2.7", "*@198.51.100.0/24", "PACS"))
    )
    callers = [
        ("CT1", "192.0.2.7"),
        ("CT1 ", "::ffff:192.0.2.7"),
        ("ANY", "198.51.100.9"),
        ("PACS", "192.0.2.1"),
    ]
    assert all(allowed.admits(*caller) for caller in callers)
    assert not any(allowed.admits(*caller) for caller in [("CT1", "192.0.2.8"), ("CT2", "192.0.2.7")])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"host": "0.0.0.0"}, "--allow"),
        ({"host": ""}, "--allow"),
        ({"allow": ("*",)}, "Cannot allow"),
        ({"forward": "127.0.0.1:104"}, "AET@HOST:PORT"),
        ({"title": "A TITLE THAT IS TOO LONG"}, "16 plain"),
        ({"tls_cert": "a.pem"}, "--tls-key"),
        ({"tls_cert": "a.pem", "tls_key": "a.key"}, "Expected PEM"),
        ({"port": 70000}, "between 1 and 65535"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused_before_listening(identity_model, changes, message):
    with pytest.raises(InputError, match=message):
        settings = PacsSettings(**{"port": free_port(), "forward": "PACS@127.0.0.1:1"} | changes)
        service.serve(settings, model=identity_model)


def test_a_second_service_on_one_spool_or_port_is_refused(identity_model):
    with serving(identity_model, destination_port := free_port()) as port:
        for changes, message in (
            ({"port": free_port()}, "running already"),
            ({"title": "B"}, "Cannot listen"),
        ):
            settings = PacsSettings(**{"port": port, "forward": f"P@127.0.0.1:{destination_port}"} | changes)
            with pytest.raises(FedctError, match=message):
                service.serve(settings, model=identity_model)
