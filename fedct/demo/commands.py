"""Run fedct's own commands as separate processes, as a coordinator and its sites would."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedct.errors import FedctError

_LOG_LINES = 12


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

    def start(self, name: str, *words: object) -> "subprocess.Popen[bytes]":
        with (self._logs / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedct", *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment,
            )
        self._started.append((name, process))
        return process

    def run(self, words_by_name: Mapping[str, tuple[object, ...]]) -> dict[str, Any]:
        """Run commands side by side, and return what each reports."""
        processes = {name: self.start(name, *words, "--json") for name, words in words_by_name.items()}
        printed = {name: process.communicate()[0] for name, process in processes.items()}
        self.check()
        return {name: json.loads(text) for name, text in printed.items()}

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
            with process:  # closes its pipe and waits
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    process.kill()
