"""CUDA graphs. A training step is a thousand small kernels, which a GPU runs faster than Python can launch them."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from fedct.core.shortcuts import failure_summary, nearly_equal

log = logging.getLogger(__name__)

WARM_UP_CALLS = 3  # cuDNN tunes itself in these, which it cannot do while a graph is recorded
_DEVICES = {"cuda"}


class Replay:
    """On a GPU, records a function's kernels once for each kind of call, and from then on launches them as one.

    Only kernels are repeated. So the function must change nothing and look at no tensor's values, and whatever
    else decides what it does must be part of `kind`. A recording is used once it has agreed with the function.
    """

    def __init__(self, after_calls: int = WARM_UP_CALLS) -> None:
        self._after_calls, self._dropped = after_calls, False
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, tuple[list[int], _Recording]] = {}

    def run[Results: Sequence[Tensor | None]](
        self,
        kind: Hashable,
        function: Callable[..., Results],
        inputs: Sequence[Tensor] = (),
        *,
        state: Iterable[Tensor] = (),
        rng: torch.Generator | None = None,
    ) -> Results:
        """`function(*inputs)`. `state` is every other tensor that it reads and that might move in memory."""
        device = rng.device if rng else inputs[0].device
        if self._dropped or device.type not in _DEVICES:
            return function(*inputs)
        kind, addresses = (kind, rng, *(one.shape for one in inputs)), [one.data_ptr() for one in state]
        if kind in self._recordings and self._recordings[kind][0] == addresses:
            return self._recordings[kind][1](inputs)
        self._recordings.pop(kind, None)
        before, plain = rng.get_state() if rng else torch.empty(0), function(*inputs)
        self._calls[kind] += 1
        if self._calls[kind] > self._after_calls:
            try:
                recording = _Recording(function, inputs, rng, device)
                if rng:
                    rng.set_state(before)
                if not nearly_equal(plain, recording(inputs)):
                    raise ValueError("its result differs from the plain one")
                self._recordings[kind] = addresses, recording
            except Exception as error:  # also for want of memory, which a graph shares with nothing
                log.info("Going on without a CUDA graph: %s.", failure_summary(error))
                self._dropped = True
                self.release()
        return plain

    def release(self) -> None:
        """A recording keeps to itself all the memory that it ever needs. The next call records anew."""
        self._recordings.clear()


class _Recording[Results: Sequence[Tensor | None]]:
    def __init__(
        self,
        function: Callable[..., Results],
        inputs: Sequence[Tensor],
        rng: torch.Generator | None,
        device: torch.device,
    ) -> None:
        # Leaving the current stream puts it back, which torch omits if recording fails.
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
            self._graph, self._inputs = torch.cuda.CUDAGraph(), [one.clone() for one in inputs]
            if rng:
                self._graph.register_generator_state(rng)
            stream = _stream(torch.cuda.current_device())
            with (
                _own_cublas_workspace(),
                torch.cuda.graph(
                    self._graph, stream=stream, capture_error_mode="thread_local"
                ),  # NCCL has threads
            ):
                self._results = function(*self._inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> Results:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._graph.replay()
        # The next replay overwrites the graph's own.
        return cast(Results, [None if one is None else one.clone() for one in self._results])


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Otherwise a graph would borrow that of an earlier one, which frees it when it goes."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@functools.cache
def _stream(device_index: int) -> torch.cuda.Stream:
    """torch's own stays on the first GPU that it met."""
    return torch.cuda.Stream(device_index)
