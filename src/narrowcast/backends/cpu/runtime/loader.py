"""Link object files into this process."""

import ctypes
import itertools
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, cast

from llvmlite import binding

from narrowcast.backends.llvm import machine_code

_library_numbers = itertools.count()


class Library:
    """Machine code in this process. It is unloaded when the last reference to this goes."""

    def __init__(self, object_file: bytes, *symbols: str) -> None:
        # ORC raises on a missing symbol. The process supplies `fma` where the hardware lacks it.
        builder = binding.JITLibraryBuilder().add_object_img(object_file)
        builder.add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        with machine_code.lock:
            self._tracker = builder.link(_engine(), f"narrowcast{next(_library_numbers)}")
        weakref.finalize(self, _unload, self._tracker).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return int(self._tracker[symbol])

    def function(self, symbol: str, parameter_count: int) -> Callable[..., None]:
        """A function of words, which runs without the GIL and keeps its code loaded."""
        function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * parameter_count)(self[symbol])
        function.library = self
        return cast("Callable[..., None]", function)


def _unload(tracker: Any) -> None:
    with machine_code.lock:  # Left to itself, it would enter LLVM while another thread forks.
        tracker.close()


@cache
def _engine() -> Any:
    # JITLink gives an object one block of memory. The older linker maps each section on its own,
    # and ends the process if they happen to land more than 2 GB apart.
    return binding.create_lljit_compiler(use_jit_link=True)
