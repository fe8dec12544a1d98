"""CUDA graphs. A training step is a thousand small kernels, which a GPU runs faster than Python can launch them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

Results = TypeVar("Results", bound=Sequence[Tensor | None])

WARM_UP_CALLS = 3  # cuDNN tunes itself in these, which it cannot do while a graph is recorded
_DEVICES = {"cuda"}


@dataclass(frozen=True)
class _Recording(Generic[Results]):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    results: Results
    addresses: list[int]


class Replay:
    """On a GPU, records a function's kernels once for each kind of call, and from then on launches them as one.

    Only kernels are repeated. So the function must not look at a tensor's values, and whatever else changes
    what it does must be part of `kind`.
    """

    def __init__(self, after_calls: int = WARM_UP_CALLS) -> None:
        self._after_calls = after_calls
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}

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
        if device.type not in _DEVICES:
            return function(*inputs)
        kind = (kind, rng, *(one.shape for one in inputs))
        self._calls[kind] += 1
        try:
            if self._calls[kind] <= self._after_calls:
                return function(*inputs)
            with torch.cuda.device(device):
                return self._replayed(kind, function, inputs, [one.data_ptr() for one in state], rng)
        except torch.OutOfMemoryError:
            self._recordings.clear()  # each keeps all the memory that it ever needs
            raise

    def _replayed(
        self,
        kind: Hashable,
        function: Callable[..., Results],
        inputs: Sequence[Tensor],
        addresses: list[int],
        rng: torch.Generator | None,
    ) -> Results:
        if kind not in self._recordings or self._recordings[kind].addresses != addresses:
            self._recordings.pop(kind, None)  # frees its memory first
            self._recordings[kind] = _record(function, inputs, addresses, rng)
        recording = self._recordings[kind]
        for own, given in zip(recording.inputs, inputs, strict=True):
            own.copy_(given)
        recording.graph.replay()
        # The next replay overwrites the graph's own.
        return cast(Results, [None if one is None else one.clone() for one in recording.results])


def _record(
    function: Callable[..., Results],
    inputs: Sequence[Tensor],
    addresses: list[int],
    rng: torch.Generator | None,
) -> _Recording[Results]:
    graph, own = torch.cuda.CUDAGraph(), [one.clone() for one in inputs]
    if rng:
        graph.register_generator_state(rng)
    # torch's own stream for this stays on the first GPU that it met. Other threads, such as NCCL's, go on meanwhile.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        results = function(*own)
    return _Recording(graph, own, results, addresses)
