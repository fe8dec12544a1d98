"""What the processes of a team exchange. The leader and its helpers call each function here together."""

import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedct.core.gradients import Gradient
from fedct.core.slices import SlicePairs
from fedct.errors import InputError

_TIMEOUT = timedelta(minutes=5)


@dataclass(frozen=True)
class Member:
    rank: int  # 0 leads
    devices: tuple[torch.device, ...]
    store: Path  # where the members meet, in a folder that only this user can open

    @property
    def device(self) -> torch.device:
        return self.devices[self.rank]

    def rows(self, batch: SlicePairs) -> range:
        count = len(batch.degraded_hu)
        each = -(-count // len(self.devices))
        return range(count)[self.rank * each : (self.rank + 1) * each]

    @contextmanager
    def joined(self) -> Iterator[None]:
        backend, size = "nccl" if self.device.type == "cuda" else "gloo", len(self.devices)
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
        if not (loopback and dist.is_available() and dist.is_backend_available(backend)):
            raise InputError(
                f"Several devices need torch with {backend}, and a loopback interface. Name one."
            )
        if dist.is_initialized():
            raise InputError("This process already uses torch.distributed. Name one device.")
        # Left alone, both libraries listen on the hospital's network, and patients' slices pass through them.
        os.environ.pop("NCCL_COMM_ID", None)
        os.environ.update(
            GLOO_SOCKET_IFNAME=loopback,
            NCCL_SOCKET_IFNAME=f"={loopback}",
            NCCL_NET="Socket",
            NCCL_IB_DISABLE="1",
            NCCL_RAS_ENABLE="0",
        )
        if backend == "nccl":
            torch.cuda.set_device(self.device)
        store = dist.FileStore(str(self.store), size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=size, timeout=_TIMEOUT)
        try:
            yield
        finally:
            if backend == "nccl" and dist.group.WORLD:
                dist.group.WORLD.abort()  # an orderly end would wait for members that may have gone
            dist.destroy_process_group()


@dataclass(frozen=True)
class Begin:
    """Build this method. Its weights follow."""

    method: str
    settings: dict[str, Any]
    stage: str
    steps: int


@dataclass(frozen=True)
class Step:
    """Compute a part of a gradient. The stage's weights and the batch follow."""

    objective: int
    kind: type[SlicePairs]
    layout: dict[str, tuple[torch.Size, torch.dtype]]
    seed: int
    step: int

    @classmethod
    def of(cls, objective: int, batch: SlicePairs, seed: int, step: int) -> Step:
        layout = {name: (value.shape, value.dtype) for name, value in vars(batch).items()}
        return cls(objective, type(batch), layout, seed, step)

    def empty_batch(self, device: torch.device) -> SlicePairs:
        parts = {
            name: torch.empty(shape, dtype=kind, device=device) for name, (shape, kind) in self.layout.items()
        }
        return self.kind(**parts)


@torch.no_grad()
def share_weights(weights: Iterable[Tensor]) -> None:
    """Overwrite the helpers' with the leader's, in one message."""
    weights = list(weights)
    flat = torch.cat([value.flatten() for value in weights])
    dist.broadcast(flat, 0)
    if dist.get_rank():
        _scatter(flat, weights)


def share_batch(batch: SlicePairs) -> None:
    """Fill the helpers' empty batches."""
    for value in vars(batch).values():
        dist.broadcast(value.contiguous(), 0)


@torch.no_grad()
def summed(part: Gradient, parameters: Sequence[Tensor]) -> Gradient:
    """At the leader, the sum of all members' parts, with zeros where none has a value. It overwrites `part`."""
    # Fused Adam walks memory in order, so a gradient needs its parameter's strides.
    values = [torch.zeros_like(p) if v is None else v for p, v in zip(parameters, part.values, strict=True)]
    flat = torch.cat([value.flatten() for value in (part.loss, *values)])
    dist.reduce(flat, 0)
    _scatter(flat, [part.loss, *values])
    return Gradient(part.loss, values)


def _scatter(flat: Tensor, into: Sequence[Tensor]) -> None:
    for value, piece in zip(into, flat.split([value.numel() for value in into]), strict=True):
        value.copy_(piece.view(value.shape))
