"""How many of the host's threads a call may use. No result depends on it."""

import os

from narrowcast.errors import ArgumentError

MOST_THREADS = 1024


def available_processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_thread_count = min(available_processors(), MOST_THREADS)


def thread_count() -> int:
    return _thread_count


def set_num_threads(count: int) -> None:
    """Use at most `count` threads for each call. No result depends on it."""
    global _thread_count
    if not hasattr(count, "__index__") or not 1 <= count <= MOST_THREADS:
        raise ArgumentError(f"expected a number of threads from 1 to {MOST_THREADS}; got {count!r}")
    _thread_count = int(count)
