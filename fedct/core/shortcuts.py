"""Faster ways to run a network on a GPU. None is used until it has agreed with the plain way."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

Forward = Callable[..., Tensor]

_AGREEMENT = 0.05  # relative; bfloat16 alone moves a gradient by about 1%


class Network(nn.Module):
    """The part of a method that takes its time. Its `forward` draws no random numbers and needs no hooks."""

    fused_forward: Forward
    """The same without gradients, with each convolution and its ReLU as one kernel."""


@dataclass(frozen=True)
class Shortcut:
    name: str
    after_batches: int  # of one kind, since every other size is tuned or compiled anew
    build: Callable[[Network], Forward]


def fused(after_batches: int) -> Shortcut:
    return Shortcut("fused convolutions", after_batches, lambda network: network.fused_forward)


def compiled(after_batches: int, backend: str = "inductor") -> Shortcut:
    def build(network: Network) -> Forward:
        log.info("Compiling the network for this long job. That can take minutes.")
        return torch.compile(network.forward, fullgraph=True, dynamic=False, backend=backend)

    return Shortcut("torch.compile", after_batches, build)


class Shortcuts:
    """Tries each shortcut in turn, once per kind of batch. The last one that has passed is used.

    It stands in for the network only within `run`, so private training, copies and exports never meet it.
    """

    def __init__(self, method: nn.Module, offered: Sequence[Shortcut]) -> None:
        self._network = next((part for part in method.modules() if isinstance(part, Network)), None)
        self._offered = list(offered) if self._network else []
        self._batches: Counter[Hashable] = Counter()
        self._proven: dict[Hashable, dict[Shortcut, Forward]] = defaultdict(dict)

    def run[T](self, kind: Hashable, compute: Callable[[], T], agree: Callable[[T, T], bool]) -> T:
        """`compute` may be called twice, and must then repeat itself. `agree` gets the plain result first."""
        due = [one for one in self._offered if one.after_batches <= self._batches[kind]]
        self._batches[kind] += 1
        if not due:
            return compute()
        shortcut, proven = due[-1], self._proven[kind]
        if shortcut not in proven:
            return self._try(shortcut, proven, compute, agree)
        try:
            return self._through(proven[shortcut], compute)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._drop(shortcut, failure_summary(error))
        return compute()

    def _try[T](
        self,
        shortcut: Shortcut,
        proven: dict[Shortcut, Forward],
        compute: Callable[[], T],
        agree: Callable[[T, T], bool],
    ) -> T:
        assert self._network
        plain = compute()
        try:
            forward = shortcut.build(self._network)
            agreed = agree(plain, self._through(forward, compute))
        except Exception as error:  # a missing compiler, Triton or kernel each raise a class of their own
            self._drop(shortcut, failure_summary(error))
            return plain
        if agreed:
            proven[shortcut] = forward
            log.debug("Using %s.", shortcut.name)
        else:
            self._drop(shortcut, "its result differs from the plain one")
        return plain

    def _through[T](self, forward: Forward, compute: Callable[[], T]) -> T:
        vars(self._network)["forward"] = forward
        try:
            return compute()
        finally:
            del vars(self._network)["forward"]

    def _drop(self, shortcut: Shortcut, reason: str) -> None:
        log.info("Going on without %s: %s.", shortcut.name, reason)
        self._offered.remove(shortcut)


def failure_summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(".: ")


def nearly_equal(plain: Sequence[Tensor | None], other: Sequence[Tensor | None]) -> bool:
    """Taken as one long vector each, and as near as training needs. NaN agrees with nothing."""
    if [one is None for one in plain] != [one is None for one in other]:
        return False
    a, b = (torch.cat([one.flatten().float() for one in side if one is not None]) for side in (plain, other))
    return bool((a - b).norm() <= _AGREEMENT * a.norm())
