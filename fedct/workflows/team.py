"""Train on several devices of one machine, through torch.distributed.

This process keeps the data, the optimiser and all that is stored. For each step it broadcasts the weights and the
batch; a helper process on every other device computes the gradient of its rows; and the gradients are summed here.
Orders and answers go over a socket pair, so a helper that fails or waits for hours never sits in a collective.
"""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from fedct.core.gradients import Gradient, Gradients, Team
from fedct.core.slices import SlicePairs
from fedct.errors import FedctError
from fedct.workflows.team_exchange import Begin, Member, Step, share_batch, share_weights, summed

log = logging.getLogger(__name__)

# torch has one default process group, so a process has one team.
_current: ContextVar[Team | None] = ContextVar("team", default=None)


def current_team() -> Team | None:
    return _current.get()


@contextmanager
def training_on(devices: Sequence[torch.device], private: bool = False) -> Iterator[None]:
    """Within this, training on the first device spreads over all. The helpers start with it, and end here."""
    if private and len(devices) > 1:
        log.info("Private training stays on one device, %s.", devices[0])
    with ExitStack() as cleanup:
        if len(devices) > 1 and not private:
            cleanup.callback(_current.reset, _current.set(_Helpers(devices, cleanup)))
        yield


class _Helpers:
    def __init__(self, devices: Sequence[torch.device], cleanup: ExitStack) -> None:
        self._devices, self._cleanup = tuple(devices), cleanup
        self._lines: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._member: Member | None = None

    def begin(self, own: Gradients) -> None:
        self._member = self._member or self._start()
        self._tell(Begin(own.method.name, asdict(own.method.settings), own.stage.name, own.steps))
        self._answers()
        with _contact():
            share_weights(own.method.learned_state().values())

    def gradient(
        self, own: Gradients, objective: int, batch: SlicePairs, rng: torch.Generator, step: int
    ) -> Gradient:
        assert self._member, "begin comes first"
        self._tell(Step.of(objective, batch, rng.initial_seed(), step))
        with _contact():
            share_weights(own.stage.parameters().values())
            share_batch(batch)
        part = own.of(objective, batch, rng, step, self._member.rows(batch))
        reached = map(any, zip([value is not None for value in part.values], *self._answers(), strict=True))
        with _contact():
            total = summed(part, list(own.stage.objectives[objective].parameters.values()))
        return Gradient(
            total.loss, [v if used else None for v, used in zip(total.values, reached, strict=True)]
        )

    def _start(self) -> Member:
        log.info("Training on %s.", ", ".join(map(str, self._devices)))
        store = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fedct-team-"))) / "store"
        leader, *others = (Member(rank, self._devices, store) for rank in range(len(self._devices)))
        for member in others:
            line, far_end = Pipe()
            with far_end:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "fedct.workflows.team_helper", str(far_end.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[far_end.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # Ctrl-C is for this process, which then ends the helpers
                )
            self._processes.append(self._cleanup.enter_context(process))
            self._cleanup.callback(self._end)
            self._lines.append(self._cleanup.enter_context(line))
            with _contact():
                line.send(member)
        self._answers()
        with _contact():
            self._cleanup.enter_context(leader.joined())
        self._cleanup.callback(self._end)  # before the group is left, or they would report that as a fault
        return leader

    def _end(self) -> None:
        for process in self._processes:
            process.kill()  # a helper holds nothing that could be lost
            process.wait()

    def _tell(self, order: Begin | Step) -> None:
        with _contact():
            for line in self._lines:
                line.send(order)

    def _answers(self) -> list[Any]:
        with _contact():
            answers = [line.recv() for line in self._lines]
        for answer in answers:
            if isinstance(answer, FedctError):
                raise answer
        return answers


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (EOFError, OSError, RuntimeError) as error:
        raise FedctError(
            f"Training on several devices broke off ({str(error).strip()[:200] or 'a helper process ended'}). "
            "Check the devices and any lines above, or name one device."
        ) from None
