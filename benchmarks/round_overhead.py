"""Seconds per round beyond training, for 20 MB and three sites: python benchmarks/round_overhead.py

fedct runs its real commands, with TLS, checks, checkpoints and MLflow; only the training steps are skipped.
Stock Flower runs FedAvg on as many weights, in memory and without TLS, with a ClientApp that imports torch.
Each figure is the time from one round's end to the next one's, so start-up and the first round are left out.
"""

import argparse
import itertools
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import yaml

from fedct.config import build_method, load_recipe
from fedct.federation.roster import invite_site
from fedct.federation.server_folder import ServerFolder
from fedct.federation.study import Event
from fedct.telemetry import switch_off_telemetry
from fedct.workflows.phantoms import write_phantom_site

SITES = ("a", "b", "c")
MODEL_BYTES = 20e6
TIMEOUT_S = 900

IDLE_SITE = """
from fedct.cli.main import main
from fedct.core.training import Trainer

Trainer.run = lambda *_: iter([0.0])
main()
"""
STOCK_MANIFEST = """
[project]
name = "stock"
version = "1.0.0"
dependencies = []

[tool.flwr.app]
publisher = "fedct"
components = { serverapp = "stock_server:app", clientapp = "stock_client:app" }
"""
STOCK_CLIENT = """
import torch
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.train()
def train(task, context):
    content = RecordDict({"arrays": task.content["arrays"], "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=task)
"""
STOCK_SERVER = """
import time
import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()

def note(number, arrays):
    if number:
        with open({ends!r}, "a") as file:
            print(time.time(), file=file)

@app.main()
def main(grid, context):
    weights = ArrayRecord([np.random.default_rng(0).random({values}, dtype=np.float32)])
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes={sites}, min_available_nodes={sites})
    if len(strategy.start(grid, weights, {rounds}, evaluate_fn=note).train_metrics_clientapp) < {rounds}:
        open({ends!r}, "w").close()  # a round without replies must not count as a quick one
"""


class Processes(ExitStack):
    """Each gets a process group, so that closing also ends the children that Flower starts."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.log = folder, folder / "log.txt"

    def start(self, *words):
        environment = os.environ | {
            "FEDCT_HOME": str(self.folder),
            "FLWR_HOME": str(self.folder),
            "OMP_NUM_THREADS": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        with self.log.open("a") as log:
            process = subprocess.Popen(
                list(map(str, words)), env=environment, stdout=log, stderr=log, start_new_session=True
            )
        self.enter_context(process)
        self.callback(self._kill, process.pid)
        return process

    def require(self, condition):
        if not condition:
            sys.exit(f"The run failed. Its log ends:\n{self.log.read_text()[-3000:]}")

    @staticmethod
    def _kill(group):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def large_model():
    """The narrowest widening of the `paper` preset that reaches the size, and its number of weights."""
    width, values = 63, 0
    while 4 * values < MODEL_BYTES:
        width += 1
        recipe = load_recipe("corediff", "paper", {"model": {"width": width}})
        values = sum(tensor.numel() for tensor in build_method("corediff", recipe.model).parameters())
    return {"width": width}, values


def run_fedct(processes, model, rounds):
    folder, address = processes.folder, f"127.0.0.1:{free_port()}"
    study = {"methods": ["corediff"], "preset": "paper", "recipes": {"corediff": {"model": model}}}
    study |= {"rounds": rounds, "score_every": rounds, "min_sites": len(SITES), "address": address}
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    write_phantom_site(folder / "scans", patients=2, slices=1)
    start = ("server", "start", "--config", folder / "study.yaml", "--exit-when-done")
    server = processes.start(sys.executable, "-m", "fedct", *start)
    sites = []
    for site in SITES:
        invite_site(site, folder / site, address=address, home=folder)
        join = ("client", "join", "--site", site, "--invite", folder / site, "--data", folder / "scans")
        sites.append(processes.start(sys.executable, "-c", IDLE_SITE, *join))
    processes.require(not any(process.wait(TIMEOUT_S) for process in (*sites, server)))
    events = Event.read_journal(ServerFolder.under(folder).current_study().history)
    return [event.time_s for event in events if event.kind == "round" and event.sites == SITES]


def run_stock(processes, values, rounds):
    folder, port = processes.folder, free_port()
    app, ends = folder / "stock", folder / "ends.txt"
    app.mkdir()
    ends.touch()
    (app / "pyproject.toml").write_text(STOCK_MANIFEST)
    (app / "stock_client.py").write_text(STOCK_CLIENT)
    (app / "stock_server.py").write_text(
        STOCK_SERVER.format(ends=str(ends), values=values, sites=len(SITES), rounds=rounds)
    )
    (folder / "config.toml").write_text(f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    local = ("--insecure", "--host", "127.0.0.1", "--port")
    link = processes.start("flower-superlink", *local, port, "--disable-runtime-dependency-installation")
    while True:
        processes.require(link.poll() is None)
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.2)
    for _ in SITES:
        processes.start("flower-supernode", *local, free_port(), "--superlink", f"127.0.0.1:{port}")
    processes.start("flwr", "run", app, "here", "--stream").wait(TIMEOUT_S)
    return list(map(float, ends.read_text().split()))


def measure(name, run, size, rounds):
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        ends_s = run(processes, size, rounds + 1)
        processes.require(len(ends_s) == rounds + 1)
    rounds_s = [end_s - start_s for start_s, end_s in itertools.pairwise(ends_s)]
    median_s = statistics.median(rounds_s)
    print(f"{name}: median {median_s:.2f} s, {min(rounds_s):.2f} to {max(rounds_s):.2f} s in {rounds} rounds")
    return median_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="rounds to time")
    parser.add_argument("--skip-stock", action="store_true", help="time fedct alone")
    arguments = parser.parse_args()
    switch_off_telemetry()
    model, values = large_model()
    print(f"{4 * values / 1e6:.1f} MB each way, {len(SITES)} sites, {os.cpu_count()} cores")
    ours_s = measure("fedct", run_fedct, model, arguments.rounds)
    if not arguments.skip_stock:
        print(f"ratio: {measure('stock Flower', run_stock, values, arguments.rounds) / ours_s:.1f}x")
