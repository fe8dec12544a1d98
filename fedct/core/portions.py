"""Running out of a GPU's memory means fewer slices at once."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from fedct.errors import FedctError

log = logging.getLogger(__name__)


class TooLargeError(FedctError, MemoryError):
    """No smaller batch would help."""


@contextmanager
def must_fit(what: str, device: torch.device, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise _too_large(what, device, advice) from None


class Portions:
    """Finds out how many slices of each kind fit at once, and remembers it."""

    def __init__(self, device: torch.device, advice: str) -> None:
        self._device, self._advice = device, advice
        self._most: dict[Hashable, int] = {}

    def fitted[T](self, shape: torch.Size, compute: Callable[[int], T]) -> T:
        """For a batch (B, C, H, W), call `compute` with the slices to take at once, halved until they fit."""
        size = min(shape[0], self._most.get(shape[1:], shape[0]))
        while True:
            try:
                return compute(size)
            except torch.OutOfMemoryError:
                pass  # inside this clause, the traceback still holds the tensors that filled the memory
            if size == 1:
                raise _too_large(f"One image of {shape[2]} x {shape[3]} pixels", self._device, self._advice)
            size = self._most[shape[1:]] = (size + 1) // 2
            log.info("%s is out of memory, so it goes on with %d slice(s) at a time.", self._device, size)


def _too_large(what: str, device: torch.device, advice: str) -> TooLargeError:
    return TooLargeError(
        f"{what} does not fit into the free memory of {device}. Stop other programs that use it, {advice}."
    )
