"""The process on each further device of a team. It reads no scan and writes no result."""

import logging
import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from fedct.config import build_method
from fedct.core.gradients import Gradients
from fedct.core.hardware import keep_freed_memory
from fedct.errors import FedctError
from fedct.workflows.team_exchange import Begin, Member, Step, share_batch, share_weights, summed


def serve(line: Connection) -> None:
    """Answer each order before the collective that follows it, so that the leader learns of a failure first."""
    member: Member = line.recv()
    logging.basicConfig(format=f"{member.device}: %(message)s")
    logging.getLogger("fedct").setLevel(logging.INFO)
    keep_freed_memory()
    torch.zeros(1, device=member.device)  # a device that does not work fails here, before anyone waits for it
    line.send(None)
    with member.joined():
        own, begun = None, None
        while True:
            order: Begin | Step = line.recv()
            try:
                if isinstance(order, Step):
                    assert own
                    _step(order, own, member, line)
                    continue
                if order != begun:  # otherwise what was compiled lasts from round to round
                    own = None  # frees the last model first
                    own, begun = _build(order, member.device), order
                assert own
                line.send(None)
                share_weights(own.method.learned_state().values())
            except FedctError as error:
                line.send(error)


def _build(order: Begin, device: torch.device) -> Gradients:
    method = build_method(order.method, order.settings).train()
    (stage,) = (stage for stage in method.stages() if stage.name == order.stage)
    return Gradients(method, stage, device, order.steps)


def _step(order: Step, own: Gradients, member: Member, line: Connection) -> None:
    batch, rng = order.empty_batch(own.device), torch.Generator(own.device).manual_seed(order.seed)
    share_weights(own.stage.parameters().values())
    share_batch(batch)
    part = own.of(order.objective, batch, rng, order.step, member.rows(batch))
    line.send([value is not None for value in part.values])
    summed(part, list(own.stage.objectives[order.objective].parameters.values()))


def _end_with_leader() -> None:
    """Only the leader holds the other end of standard input, which closes even if that is killed."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_leader, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
