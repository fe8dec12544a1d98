"""Stand-ins for the computers of a study, on loopback unless a test gives them a network."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedct.config import build_method
from fedct.federation.certificates import new_key
from fedct.federation.envelope import Envelope
from fedct.federation.fleet_connection import Endpoint, persist
from fedct.federation.messages import Enrolment, Reply, Task, Training, Update
from fedct.federation.weights import layout_digest

PATIENCE_S = 180  # ends a test that hangs; it asserts nothing about speed


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_for(condition):
    give_up_s = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < give_up_s, "it never happened"
        time.sleep(0.02)
    return result


def content_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Machine(ExitStack):
    """Runs real fedct processes with a home of their own, and kills them when it is closed."""

    def __init__(self, folder, wrapper=(), hosts=(), environment=None):
        """`wrapper` goes before each command. `hosts` are the addresses beyond loopback that it may use."""
        super().__init__()
        self._wrapper, self._environment = (
            wrapper,
            {"FEDCT_TEST_HOSTS": " ".join(hosts), **(environment or {})},
        )
        folder.mkdir(parents=True)
        self.folder, self.home = folder, folder / "home"
        self._log, self._network = folder / "log.txt", folder / "network.jsonl"
        self._network.touch()

    def start(self, *words):
        environment = (
            os.environ
            | self._environment
            | {
                "FEDCT_HOME": str(self.home),
                "FEDCT_TEST_NETWORK_LOG": str(self._network),
                "PYTHONPATH": str(Path(__file__).with_name("audit")),
                "OMP_NUM_THREADS": "1",
            }
        )
        with self._log.open("a") as log:
            process = subprocess.Popen(
                [*self._wrapper, sys.executable, "-P", "-m", "fedct", *map(str, words)],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                # A shell's background job ignores Ctrl+C, and would pass that on.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def finish(self, process, exit_code=0):
        printed = process.communicate(timeout=PATIENCE_S)[0]
        assert process.returncode == exit_code and "Traceback" not in self.log, self.log
        return printed

    def run(self, *words):
        return json.loads(self.finish(self.start(*words, "--json")))

    @property
    def log(self):
        return self._log.read_text()

    def addresses(self, event):
        """Where its processes have bound or connected a socket. Port 0 is urllib3's probe for IPv6."""
        noted = [json.loads(line) for line in self._network.read_text().splitlines()]
        return {f"{to[0]}:{to[1]}" for name, to in noted if name == f"socket.{event}" and to[1] != 0}


class ScriptedSite:
    """Speaks the real protocol, but a test decides what it answers and when."""

    def __init__(self, invitation):
        self.endpoint = Endpoint(invitation.address, invitation.authority, new_key())
        persist(lambda: self.endpoint.post(Enrolment(site=invitation.site, token=invitation.token)))

    @contextmanager
    def online(self):
        with ExitStack() as stack:
            self._connection = persist(lambda: stack.enter_context(self.endpoint.connect()))
            yield self

    def answer(self, change=lambda values: 0 * values, slices=1, **claims):
        """Answer the next task with a change, and return the task with the weights that it brought."""
        seen = []

        def handle(envelope):
            task = Task.decode(envelope.record, "the task")
            seen.append((task, envelope.values))
            if not isinstance(task.work, Training):
                return Envelope(Reply().encode())
            layout = layout_digest(build_method(task.recipe["method"], task.recipe["model"]).learned_state())
            fields = {"study": task.study, "round": task.work.round, "layout_sha256": layout} | claims
            if change is None:
                return Envelope(Reply(failure="budget_spent").encode())
            return Envelope(
                Reply(update=Update(training_slices=slices, **fields)).encode(), change(envelope.values)
            )

        wait_for(lambda: self._connection.answer_next(handle) or seen)
        return seen[0]


def by(step):
    """A change that moves every weight alike."""
    return lambda values: 0 * values + step
