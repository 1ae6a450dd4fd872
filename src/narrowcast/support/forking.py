"""Locks that are safe to `fork` with.

A child has only the thread that forked. A lock that any other thread held would stay locked there
for ever, and what it guards would stay half changed.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable


def lock() -> threading.RLock:
    """A lock that `fork` waits for. It lasts as long as the process, so make it at import.

    Whoever holds it may go on to take only the locks that were made before it.
    """
    made = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=made.acquire, after_in_parent=made.release, after_in_child=made.release
        )
    return made


def in_child(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _unlock_cached_properties() -> None:
    """Before Python 3.12, each `cached_property` has a lock, which all instances share."""
    modules = [x for name, x in sys.modules.items() if name.startswith("narrowcast.")]
    for owner in {x for module in modules for x in vars(module).values() if isinstance(x, type)}:
        for member in vars(owner).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12):
    in_child(_unlock_cached_properties)

native = lock()
"""Held to use LLVM, which serves one thread at a time, and to import ml_dtypes on first use."""
