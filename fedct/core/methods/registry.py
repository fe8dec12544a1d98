"""Methods by name. Each is imported only when chosen, so that its dependencies cost the others nothing."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fedct.errors import InputError
from fedct.telemetry import switch_off_telemetry

if TYPE_CHECKING:
    from fedct.core.methods.method import Method


def _corediff() -> type[Method]:
    from fedct.core.methods.corediff.method import CoreDiff

    return CoreDiff


def _diffuce() -> type[Method]:
    switch_off_telemetry()  # the hub's client reads this on import
    from fedct.core.methods.diffuce.method import DiffuCE

    return DiffuCE


def _redcnn() -> type[Method]:
    from fedct.core.methods.redcnn import RedCnn

    return RedCnn


_METHODS: dict[str, Callable[[], type[Method]]] = {
    "corediff": _corediff,
    "diffuce": _diffuce,
    "redcnn": _redcnn,
}
METHOD_NAMES = tuple(_METHODS)
DEFAULT_METHOD = "corediff"
STUDY_METHODS = ("corediff", "diffuce")  # unless a study names others; RED-CNN is only the baseline


def method_class(name: str) -> type[Method]:
    if name not in _METHODS:
        raise InputError(f"This version of fedct has no method {name!r}. It has: {', '.join(METHOD_NAMES)}.")
    return _METHODS[name]()
