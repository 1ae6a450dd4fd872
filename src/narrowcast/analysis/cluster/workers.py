"""Where samples and trials run: here, or on a Dask cluster. The two differ only in `Map`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str], None]
"""Is told a few words about each step."""


def silent(_: str) -> None:
    """The `Progress` that nobody watches."""


class Map(Protocol):
    def __call__(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Each item with its result, in order. Only a few are read ahead.

        Each process has one copy of `function`, which may keep what it has compiled between
        items, and nothing that changes a result. It is the same copy until another is mapped.
        """


def local_map(
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Result]]:
    return ((item, function(item)) for item in items)
