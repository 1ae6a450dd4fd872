"""The persistent thread pool, seen from Python. `backends.cpu.codegen.runner` has its protocol.

Threads and locks come from CPython's portable layer, whose functions work without the GIL, so
nothing here is particular to an operating system except the use of `os`.
"""

import ctypes
import os
import threading
from collections.abc import Callable

from narrowcast.backends.cpu.codegen.runner import SEAT_WORDS, Pool, Seat
from narrowcast.backends.cpu.runtime.loader import Library
from narrowcast.support.threads import MOST_THREADS

_WORD = ctypes.c_int64


def _python_function(name: str, *parameters: type) -> Callable[..., int]:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_size_t, *parameters)
    return prototype((name, ctypes.pythonapi))


def _python_address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


class ThreadPool:
    """Runs programs. Its workers start when first needed, and last as long as the process."""

    def __init__(self, runner: Library) -> None:
        self._serve = runner["serve"]
        self._run = runner.function("run", 3)
        # A worker may still be spinning while Python shuts down, so its code must never go.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner))
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        words = SEAT_WORDS * (MOST_THREADS + 1)
        block = _python_function("PyMem_RawCalloc", _WORD, _WORD)(words + 8, 8)  # Never freed.
        self._address = block + -block % 64
        self._words = (_WORD * words).from_address(self._address)
        self._words[Pool.ACQUIRE] = _python_address("PyThread_acquire_lock")
        self._words[Pool.RELEASE] = _python_address("PyThread_release_lock")
        self._threads_asked = 1
        self._growing = threading.Lock()

    def run(self, instructions: int, frame: int, threads: int) -> None:
        if threads > self._threads_asked:
            self._grow(threads)
        self._run(instructions, frame, self._address)

    def _grow(self, threads: int) -> None:
        with self._growing:
            for number in range(self._words[Pool.WORKERS] + 1, threads):
                seat = SEAT_WORDS * (number + 1)
                lock = _python_function("PyThread_allocate_lock")()
                _python_function("PyThread_acquire_lock", _WORD, ctypes.c_int)(lock, 1)
                self._words[seat + Seat.LOCK] = lock
                self._words[seat + Seat.POOL] = self._address
                self._words[seat + Seat.NUMBER] = number
                # If the system refuses a thread, its offers are withdrawn and its share is taken.
                start = _python_function("PyThread_start_new_thread", _WORD, _WORD)
                start(self._serve, self._address + 8 * seat)
                self._words[Pool.WORKERS] = number
            self._threads_asked = threads
