"""Timing a call that has already been compiled."""

import time
from collections.abc import Callable

from narrowcast.backends.registry import finish_queued_work


def best_seconds(call: Callable[[], object], budget: float = 0.25, most: int = 20) -> float:
    """The fastest of as many runs as fit in `budget` seconds: at least one, and at most `most`."""
    times: list[float] = []
    finish_queued_work()
    while sum(times) < budget and len(times) < most:
        start = time.perf_counter()
        call()
        finish_queued_work()
        times.append(time.perf_counter() - start)
    return min(times)
