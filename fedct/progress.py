"""How long work reports its progress, without knowing who draws it."""

from collections.abc import Callable, Iterable, Iterator

Progress = Callable[[str, int, int], None]
"""Called with a task's name, the units done and the units in all."""


def silent(task: str, done: int, total: int) -> None:
    """Report nothing."""


def tracked[T](items: Iterable[T], task: str, total: int, progress: Progress) -> Iterator[T]:
    """Pass the items on, counting each as done once the next is asked for."""
    progress(task, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(task, done, total)
