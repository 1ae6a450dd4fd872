"""Python bools among a function's arguments. They are not traced, since `is True` cannot be."""

import itertools
from collections.abc import Sequence
from typing import Any

from narrowcast.api.surroundings.walk import Walk
from narrowcast.errors import TraceError
from narrowcast.trace import Tracer
from narrowcast.trace.context import user_line
from narrowcast.trace.tree import flatten

MOST_FLAGS = 6
"""An argument with more bools is data, which would need a program for each of their patterns."""


def flags_among(
    arguments: Sequence[Any], function: Any, statics: Sequence[Any]
) -> tuple[tuple[int, bool], ...]:
    """Each bool that the function gets as it is, by its position among all the leaves."""
    flags, positions = [], itertools.count()
    for argument in arguments:
        numbered = [(next(positions), leaf) for leaf in flatten(argument)[0]]
        bools = [(at, leaf) for at, leaf in numbered if type(leaf) is bool]
        if len(bools) <= MOST_FLAGS or Walk(function, statics).tests_bools_by_identity:
            flags += bools
    return tuple(flags)


def require_traceable(leaves: Sequence[Any], function: Any, statics: Sequence[Any]) -> None:
    """An exported function takes each bool as a parameter, so there they are all traced."""
    if bool in map(type, leaves) and Walk(function, statics).tests_bools_by_identity:
        raise TraceError(
            f"lower at {user_line()}: a bool argument becomes a parameter, and the function has "
            "`is True` or `is False`, which cannot see its value. Name the argument in "
            "static_argnames, or pass np.bool_(flag) and write nc.cond(flag, ...)"
        )


def with_flags(tracers: Sequence[Tracer], given: Sequence[Any]) -> list[Any]:
    """The tracers of the leaves `given`, with each bool back in the place of its own."""
    return [x if type(x) is bool else tracer for tracer, x in zip(tracers, given, strict=True)]
