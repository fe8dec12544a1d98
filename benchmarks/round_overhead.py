"""Seconds per round beyond training, and the server's memory: python benchmarks/round_overhead.py

fedct runs its real commands, with TLS, checks, checkpoints and MLflow; only the training steps are replaced by noise.
Stock Flower runs FedAvg on as many weights, in memory and without TLS, with a ClientApp that imports torch:
`speed.py rounds` sets the two side by side, and this command times fedct alone, at any size.
Each figure is the time from one round's end to the next one's, so start-up and the first round are left out.
With --threads the sites are threads that only speak the protocol, for sizes that one machine cannot hold otherwise.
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
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
import yaml

from fedct.config import build_method, load_recipe
from fedct.federation.certificates import new_key
from fedct.federation.envelope import Envelope
from fedct.federation.fleet_connection import Endpoint, persist
from fedct.federation.messages import Enrolment, Reply, Task, Training, Update
from fedct.federation.roster import invite_site
from fedct.federation.server_folder import ServerFolder
from fedct.federation.study import Event
from fedct.federation.weights import layout_digest
from fedct.telemetry import switch_off_telemetry
from fedct.workflows.phantoms import write_phantom_site

TIMEOUT_S = 1800

IDLE_SITE = """
import torch
from fedct.cli.main import main
from fedct.core.training import Trainer

def run(trainer, *_):  # Flower would not upload parts that it already has, so each update must differ
    for value in trainer._stage.parameters().values():
        value.data.add_(torch.rand_like(value), alpha=1e-6)
    yield 0.0

torch.seed()
Trainer.run = run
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
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.train()
def train(task, context):
    (values,) = task.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([values + 1e-6 * torch.rand(len(values)).numpy()])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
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


def large_model(megabytes):
    """The narrowest widening of the `paper` preset that reaches the size, and its tensors' shapes."""
    deeper = {"depths": [12] * 5} if megabytes > 250 else {}
    for width in range(8, 257):
        with torch.device("meta"):
            recipe = load_recipe("corediff", "paper", {"model": {"width": width} | deeper})
            tensors = build_method("corediff", recipe.model).learned_state()
        if 4e-6 * sum(map(torch.numel, tensors.values())) >= megabytes:
            break
    return {"width": width} | deeper, tensors


def thread_site(invitation, layout_sha256):
    endpoint, delivered = Endpoint(invitation.address, invitation.authority, new_key()), []

    def handle(envelope):
        task = Task.decode(envelope.record, "The task")
        if not isinstance(task.work, Training):
            delivered.append(task)
            return Envelope(Reply().encode())
        update = Update(
            study=task.study, round=task.work.round, layout_sha256=layout_sha256, training_slices=1
        )
        return Envelope(Reply(update=update).encode(), envelope.values.uniform_(0, 1e-6).bfloat16())

    def take_part():
        with endpoint.connect() as connection:
            while not delivered:
                connection.answer_next(handle)

    persist(lambda: endpoint.post(Enrolment(site=invitation.site, token=invitation.token)))
    persist(take_part)


def note_cpu(server, folder, rounds, cpu_s):
    """Its CPU time after the first round and the last. Unlike the clock, that hardly depends on other load."""
    history = ServerFolder.under(folder).path / "studies/001/history.jsonl"
    for wanted in (1, rounds):
        while not history.exists() or history.read_text().count('"kind":"round"') < wanted:
            time.sleep(0.05)
        ticks = Path(f"/proc/{server.pid}/stat").read_text().split()[13:15]
        cpu_s.append(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"))


def run_fedct(processes, sites, rounds, model, tensors, threads):
    folder, address = processes.folder, f"127.0.0.1:{free_port()}"
    study = {"methods": ["corediff"], "preset": "paper", "recipes": {"corediff": {"model": model}}}
    study |= {"rounds": rounds, "score_every": rounds, "min_sites": sites, "address": address}
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    server = processes.start(
        sys.executable, "-m", "fedct", "server", "start", "--config", folder / "study.yaml"
    )
    names = [f"site{number}" for number in range(sites)]
    invitations = [invite_site(name, folder / name, address=address, home=folder) for name in names]
    cpu_s = []
    threading.Thread(target=note_cpu, args=(server, folder, rounds, cpu_s), daemon=True).start()
    if threads:
        with ThreadPoolExecutor(sites) as pool:
            list(pool.map(thread_site, invitations, [layout_digest(tensors)] * sites))
    else:
        write_phantom_site(folder / "scans", patients=2, slices=1)
        join = (sys.executable, "-c", IDLE_SITE, "client", "join", "--data", folder / "scans")
        joined = [processes.start(*join, "--site", name, "--invite", folder / name) for name in names]
        processes.require(not any(process.wait(TIMEOUT_S) for process in joined))
    status = Path(f"/proc/{server.pid}/status").read_text()
    events = Event.read_journal(ServerFolder.under(folder).current_study().history)
    return {
        "ends_s": [event.time_s for event in events if event.kind == "round" and len(event.sites) == sites],
        "server_peak_mb": int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6,
        "server_cpu_s": (cpu_s[-1] - cpu_s[0]) / (rounds - 1) / sites,
    }


def run_stock(processes, sites, rounds, values):
    folder, port = processes.folder, free_port()
    app, ends = folder / "stock", folder / "ends.txt"
    app.mkdir()
    ends.touch()
    (app / "pyproject.toml").write_text(STOCK_MANIFEST)
    (app / "stock_client.py").write_text(STOCK_CLIENT)
    (app / "stock_server.py").write_text(
        STOCK_SERVER.format(ends=str(ends), values=values, sites=sites, rounds=rounds)
    )
    (folder / "config.toml").write_text(f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    local = ("--insecure", "--host", "127.0.0.1", "--port")
    link = processes.start("flower-superlink", *local, port, "--disable-runtime-dependency-installation")
    while True:
        processes.require(link.poll() is None)
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.2)
    for _ in range(sites):
        processes.start("flower-supernode", *local, free_port(), "--superlink", f"127.0.0.1:{port}")
    processes.start("flwr", "run", app, "here", "--stream").wait(TIMEOUT_S)
    return {"ends_s": list(map(float, ends.read_text().split()))}


def measure(run, sites, rounds, *details):
    switch_off_telemetry()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the study ends too
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        found = run(processes, sites, rounds + 1, *details)
        processes.require(len(found["ends_s"]) == rounds + 1)
    rounds_s = [end_s - start_s for start_s, end_s in itertools.pairwise(found["ends_s"])]
    return found | {"seconds": statistics.median(rounds_s), "rounds_s": rounds_s}


def time_fedct(sites, rounds, megabytes, threads=False):
    return measure(run_fedct, sites, rounds, *large_model(megabytes), threads)


def time_stock(sites, rounds, megabytes):
    _, tensors = large_model(megabytes)
    return measure(run_stock, sites, rounds, sum(map(torch.numel, tensors.values())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="rounds to time")
    parser.add_argument("--sites", type=int, nargs="+", default=[3])
    parser.add_argument("--megabytes", type=float, default=20, help="the model's size")
    parser.add_argument("--threads", action="store_true")
    arguments = parser.parse_args()
    for sites in arguments.sites:
        found = time_fedct(sites, arguments.rounds, arguments.megabytes, arguments.threads)
        print(
            f"{sites} sites, {os.cpu_count()} cores: median {found['seconds']:.2f} s a round, from "
            f"{min(found['rounds_s']):.2f} to {max(found['rounds_s']):.2f}. The server peaks at "
            f"{found['server_peak_mb']:.0f} MB, and takes {found['server_cpu_s']:.3f} CPU s a round and site.",
            flush=True,
        )
