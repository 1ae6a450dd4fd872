"""Python's collector of cycles, which a compilation keeps waking for nothing.

Graphs are many small objects without cycles. Looking through them took a fifth of the time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from narrowcast.support import forking

_pauses: list[None] = []
"""An item for each thread that turned the collector off, and will turn it on again."""


@contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


def _resume() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


forking.in_child(_resume)
