"""The seed of one call of a model, from which its random operators draw.

Invariant: two calls have the same seed only if somebody asked for that.
"""

import operator
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from narrowcast.errors import OperandTypeError, TraceError
from narrowcast.formats import UINT64, kind
from narrowcast.trace import Tracer, active_trace

_shared: ContextVar[int | None] = ContextVar("shared_seed", default=None)
shared_seed = _shared.get
"""The seed of the innermost `same_draws`, or None."""


@contextmanager
def same_draws(seed: int | None) -> Iterator[None]:
    """In this thread or task, every run of any model has this seed. None gives each its own."""
    token = _shared.set(seed)
    try:
        yield
    finally:
        _shared.reset(token)


def next_seed() -> Any:
    shared = shared_seed()
    return _as_seed(secrets.randbits(64) if shared is None else shared)


def seed_of_call(given: Any) -> Any:
    """`given` is the `seed` that the user passed, if any."""
    if given is not None:
        return _as_seed(given)
    if active_trace():  # Even in `same_draws`, since the program outlives the block.
        raise TraceError(
            "the model has random operators, and inside jit, grad or vmap it would repeat its "
            "draws. Write model(feeds, seed=n), where n is an argument that changes with each call"
        )
    return next_seed()


def _as_seed(value: Any) -> Any:
    if isinstance(value, Tracer) and kind(value.dtype) in "iu" and not value.shape:
        return value.astype(UINT64)
    try:
        return np.array(operator.index(value) % 2**64, np.uint64)
    except TypeError:
        raise OperandTypeError(f"expected one integer as the seed; got {value!r}") from None
