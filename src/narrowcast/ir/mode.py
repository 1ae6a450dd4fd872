"""The math mode: how much freedom the compiler has with reductions and products."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from narrowcast.errors import ArgumentError

MODES = ("pedantic", "default")

_mode = ContextVar("math_mode", default="default")


def current_mode() -> str:
    return _mode.get()


@contextmanager
def math_mode(mode: str) -> Iterator[None]:
    """Set the math mode of this thread or task.

    In `"pedantic"` mode, reductions and products follow the written order, so their bits are the
    same on every device. In `"default"` mode they are at least as precise, and the same from run
    to run. Elementwise operations round once in both.
    """
    if mode not in MODES:
        raise ArgumentError(f"math mode must be one of {', '.join(MODES)}; got {mode!r}")
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)
