"""Run a command or a function in a fresh process, for its time and peak memory."""

import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

_PEAK_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float | None
    folder: Path  # where it ran, which was also its FEDCT_HOME
    found: Any = None  # what a function returned, as JSON holds it

    @property
    def home(self):
        """An environment in which a later run finds this one's cache."""
        return {"FEDCT_HOME": str(self.folder)}

    def per(self, count):
        return replace(self, seconds=self.seconds / count)


class Runner:
    """Each run gets an empty folder, and so a cold cache, unless `env` names another FEDCT_HOME."""

    def __init__(self, scratch):
        self.scratch = scratch

    def python(self, *words, env=(), exit_codes=(0,), given=b""):
        """From the process's start to its end."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {"FEDCT_HOME": str(folder), "PYTHONPATH": os.pathsep.join(paths)} | dict(env)
        words, log = [sys.executable, *map(str, words)], folder / "log.txt"
        (folder / "given").write_bytes(given)
        with log.open("w") as file:
            began_s = time.perf_counter()
            with subprocess.Popen(words, cwd=folder, env=env, stdout=file, stderr=file) as process:
                try:
                    _, status, usage = os.wait4(process.pid, 0)
                except BaseException:
                    process.terminate()
                    raise
            seconds = time.perf_counter() - began_s
        if (code := os.waitstatus_to_exitcode(status)) not in exit_codes:
            raise RuntimeError(f"{' '.join(words)} ended with {code}:\n{log.read_text()[-3000:]}")
        return Run(seconds, usage.ru_maxrss * _PEAK_UNIT_BYTES / 1e6, folder)

    def command(self, *words, **options):
        return self.python("-m", "fedct", *words, **options)

    def call(self, target, *arguments, env=(), **keywords):
        """`target` is "module:function". The time is the call's, or the "seconds" that it returns."""
        run = self.python("-m", __name__, target, env=env, given=pickle.dumps((arguments, keywords)))
        return replace(run, **json.loads((run.folder / "result.json").read_text()))


def _serve(target):
    module, name = target.split(":")
    function = getattr(importlib.import_module(module), name)
    arguments, keywords = pickle.loads(Path("given").read_bytes())
    began_s = time.perf_counter()
    found = function(*arguments, **keywords)
    seconds = time.perf_counter() - began_s
    result = {
        "seconds": found.get("seconds", seconds) if isinstance(found, dict) else seconds,
        "found": found,
    }
    text = json.dumps(result, skipkeys=True, default=lambda one: vars(one) if is_dataclass(one) else str(one))
    Path("result.json").write_text(text)


if __name__ == "__main__":
    _serve(sys.argv[1])
