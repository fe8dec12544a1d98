"""The `fedct` command: its subcommands, logging and exit codes."""

import atexit
import gc
import importlib
import io
import logging
import signal
import sys
from contextlib import suppress
from typing import Any

import click

from fedct.cli.output import printable
from fedct.errors import FedctError

# Each lives in the module of its name, as `command`.
_COMMANDS = (
    "demo",
    "server",
    "client",
    "calibrate",
    "denoise",
    "simulate",
    "train",
    "evaluate",
    "compare",
    "qa",
    "data",
    "privacy",
    "model",
    "pacs",
    "ui",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f"fedct.cli.{name}").command if name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone
        except (FedctError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_code if isinstance(error, FedctError) else 1)


class _StandardError(logging.Handler):
    """Looks the stream up for each line, so that lines stay clear of a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a log on a full disk must not end a study
            print(*map(printable, self.format(record).split("\n")), sep="\n", file=sys.stderr, flush=True)


def _skip_last_collection() -> None:
    """It takes half a second over torch's objects. Triton needs it, or it prints a list of leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fedct")
def main() -> None:
    """Train CT restoration models across hospitals without sharing images. For research use only."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding, or none
    log = logging.getLogger("fedct")
    log.handlers = [_StandardError()]
    log.setLevel(logging.INFO)
    log.propagate = False
    atexit.register(_skip_last_collection)
    # Unwind on a polite kill too, so that drafts are removed and child processes end.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
