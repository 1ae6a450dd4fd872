"""The processor's floating-point mode, which another library may have changed in this thread.

Compiled code sets its own. NumPy, Python's floats and its compiler use whichever they find, so
each way into narrowcast that leads to them is marked `@in_default_mode`. Invariant: our Python
arithmetic keeps subnormals and rounds to nearest, and the caller gets back the mode that it had.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from narrowcast.errors import UnsupportedError

P = ParamSpec("P")
R = TypeVar("R")

# From their bits, since Python reads a literal in the mode of the moment.
_SUBNORMAL, _SMALL = struct.unpack("2d", struct.pack("2Q", 1, 1 << 61))


def is_default_mode() -> bool:
    """Any other direction of rounding makes the difference large, and flushing makes the sum 0."""
    return bool(0.0 < (1.0 + _SMALL) - (1.0 - _SMALL) + _SUBNORMAL < _SMALL)


def in_default_mode(function: Callable[P, R]) -> Callable[P, R]:
    """Not for a generator, whose body runs after the call has returned."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_default_mode():
            return function(*args, **kwargs)
        with default_mode():
            return function(*args, **kwargs)

    return guarded


@contextmanager
def default_mode() -> Iterator[None]:
    if is_default_mode():
        yield
        return
    library, default = _c_library()
    saved = (ctypes.c_uint64 * 16)()  # Larger than any system's `fenv_t`.
    library.fegetenv(saved)
    try:
        library.fesetenv(default)
        if not is_default_mode():
            raise _refusal()
        yield
    finally:
        library.fesetenv(saved)


@functools.cache
def _c_library() -> tuple[ctypes.CDLL, object]:
    """The library with `fesetenv`, and its `FE_DFL_ENV`, which is a macro."""
    if sys.platform.startswith("linux"):
        return ctypes.CDLL(None), ctypes.c_void_p(-1)
    if sys.platform == "darwin":
        library = ctypes.CDLL(None)
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    raise _refusal()


def _refusal() -> UnsupportedError:
    return UnsupportedError(
        "expected the processor to keep subnormals and round to nearest; another library has "
        "changed that, and narrowcast cannot change it back on this system"
    )
