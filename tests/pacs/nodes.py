"""Real DICOM nodes on loopback: fedct's service, Orthanc, and dcmtk's tools."""

import json
import shutil
import socket
import subprocess
import sys
import time

import httpx
import pytest

ORTHANC = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
# pynetdicom installs programs of the same names beside the interpreter.
DCMTK = (found := shutil.which("dcmdump")) and found.removesuffix("dcmdump")
needs_dcmtk = pytest.mark.skipif(not DCMTK, reason="needs dcmtk")
needs_orthanc = pytest.mark.skipif(not ORTHANC, reason="needs Orthanc")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def storescu(port, paths, *options):
    command = [f"{DCMTK}storescu", *options, "127.0.0.1", str(port), *paths]
    return subprocess.run(command, capture_output=True, timeout=60).returncode


class Nodes:
    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, name, *command):
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes.append(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log))
        return self.processes[-1]

    def log(self, name="fedct"):
        return (self.folder / f"{name}.log").read_text()

    def fedct(self, port, forward, model, *options):
        words = ("pacs", "serve", "--port", port, "--forward", forward, "--model", model, *options)
        process = self.start("fedct", sys.executable, "-m", "fedct", *words)
        until(lambda: listens(port) or process.poll() is not None)
        assert process.poll() is None, self.log()
        return process

    def storescp(self, port, *options):
        (received := self.folder / "received").mkdir(exist_ok=True)
        self.start("storescp", f"{DCMTK}storescp", *options, "-od", received, port)
        return received

    def orthanc(self, port, fedct_port):
        """It sends every CT image that it gets on to fedct, fedct's own included."""
        (route := self.folder / "route.lua").write_text(
            "function OnStoredInstance(id, tags, metadata) SendToModality(id, 'fedct') end"
        )
        settings = {
            "StorageDirectory": str(self.folder / "orthanc"),
            "IndexDirectory": str(self.folder / "orthanc"),
            "DicomPort": port,
            "HttpPort": (http_port := free_port()),
            "RemoteAccessAllowed": False,
            "DicomModalities": {"fedct": ["FEDCT", "127.0.0.1", fedct_port]},
            "LuaScripts": [str(route)],
        }
        (self.folder / "orthanc.json").write_text(json.dumps(settings))
        self.start("orthanc", ORTHANC, self.folder / "orthanc.json")
        until(lambda: listens(port) and listens(http_port))
        return httpx.Client(base_url=f"http://127.0.0.1:{http_port}", trust_env=False)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
