"""CUDA graphs. A training step is a thousand small kernels, which a GPU runs faster than Python can launch them."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Results = TypeVar("Results", bound=Sequence[Tensor | None])

WARM_UP_CALLS = 3  # cuDNN tunes itself in these, which it cannot do while a graph is recorded
_DEVICES = {"cuda"}


class Replay:
    """On a GPU, records a function's kernels once for each kind of call, and from then on launches them as one.

    Only kernels are repeated. So the function must not look at a tensor's values, and whatever else changes
    what it does must be part of `kind`.
    """

    def __init__(self, after_calls: int = WARM_UP_CALLS) -> None:
        self._after_calls = after_calls
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}
        self._fits = True

    def run(
        self,
        kind: Hashable,
        function: Callable[..., Results],
        inputs: Sequence[Tensor] = (),
        *,
        state: Iterable[Tensor] = (),
        rng: torch.Generator | None = None,
    ) -> Results:
        """`function(*inputs)`. `state` is every other tensor that it uses and that might move in memory."""
        device = rng.device if rng else inputs[0].device
        kind = (kind, rng, *(one.shape for one in inputs))
        if device.type in _DEVICES and self._fits and self._calls[kind] >= self._after_calls:
            try:
                with torch.cuda.device(device):
                    addresses = [one.data_ptr() for one in state]
                    if kind in self._recordings and self._recordings[kind].addresses != addresses:
                        del self._recordings[kind]
                    if kind not in self._recordings:
                        self._recordings[kind] = _Recording.of(function, inputs, addresses, rng)
            except torch.OutOfMemoryError:  # nothing has run yet, and memory that is shared may still suffice
                log.info("Going on without a CUDA graph, which does not fit into the free memory.")
                self._fits = False
                self.release()
            else:
                return self._recordings[kind].replayed(inputs)
        results = function(*inputs)
        self._calls[kind] += 1
        return results

    def release(self) -> None:
        """A recording keeps to itself all the memory that it ever needs. The next call records anew."""
        self._recordings.clear()


@dataclass(frozen=True)
class _Recording(Generic[Results]):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    results: Results
    addresses: list[int]

    @staticmethod
    def of(
        function: Callable[..., Results],
        inputs: Sequence[Tensor],
        addresses: list[int],
        rng: torch.Generator | None,
    ) -> "_Recording[Results]":
        graph, own = torch.cuda.CUDAGraph(), [one.clone() for one in inputs]
        if rng:
            graph.register_generator_state(rng)
        # Other threads, such as NCCL's, go on meanwhile.
        with torch.cuda.graph(
            graph, stream=_stream(torch.cuda.current_device()), capture_error_mode="thread_local"
        ):
            return _Recording(graph, own, function(*own), addresses)

    def replayed(self, inputs: Sequence[Tensor]) -> Results:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        # The next replay overwrites the graph's own.
        return cast(Results, [None if one is None else one.clone() for one in self.results])


@functools.cache
def _stream(device_index: int) -> torch.cuda.Stream:
    """torch's own stays on the first GPU that it met, and each further one would keep a workspace for cuBLAS."""
    return torch.cuda.Stream(device_index)
