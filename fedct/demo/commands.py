"""Run fedct's own commands as separate processes, as a coordinator and its sites would."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedct.errors import FedctError

_LOG_LINES = 12
_POLL_S = 0.1


class Commands:
    """Each command's log goes to `logs/NAME.log`. `close` ends those that still run."""

    def __init__(self, home: Path, logs: Path, at_once: int) -> None:
        logs.mkdir()
        self._logs = logs
        self._started: list[tuple[str, subprocess.Popen[bytes]]] = []
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # More threads than cores would spend their time waiting for each other.
        self._environment = os.environ | {
            "FEDCT_HOME": str(home),
            "OMP_NUM_THREADS": str(max(1, cores // at_once)),
        }

    def start(self, name: str, *words: object) -> subprocess.Popen[bytes]:
        with (self._logs / f"{name}.log").open("ab") as log, self._output(name).open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedct", *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                env=self._environment,
            )
        self._started.append((name, process))
        return process

    def run(self, words_by_name: Mapping[str, tuple[object, ...]]) -> dict[str, Any]:
        """Run commands side by side, and return what each reports."""
        processes = {name: self.start(name, *words, "--json") for name, words in words_by_name.items()}
        while any(process.poll() is None for process in processes.values()):  # one may be waiting for another
            time.sleep(_POLL_S)
            self.check()
        self.check()
        return {name: json.loads(self._output(name).read_bytes()) for name in processes}

    def _output(self, name: str) -> Path:
        return self._logs / f"{name}.out"

    def check(self) -> None:
        """Raise if any command has failed."""
        for name, process in self._started:
            if process.poll():
                lines = (self._logs / f"{name}.log").read_text(errors="replace").splitlines()[-_LOG_LINES:]
                raise FedctError("\n  ".join([f"The demo's {name} failed. Its log ends:", *lines]))

    def close(self) -> None:
        for _, process in self._started:
            process.terminate()
        for _, process in self._started:
            with process:  # waits for it
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    process.kill()
