"""Calling operations from outside one, where an operand may be any array or number.

A call is recorded if any value that it involves is traced, and is otherwise run at once.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from narrowcast.formats import DType, kind
from narrowcast.ops.casts import astype
from narrowcast.ops.core import convert
from narrowcast.trace import Operand, Operation, Tracer, operation, stored
from narrowcast.trace.values import check_fits


def type_of(value: Any) -> tuple[DType, bool]:
    """The element type of any array or number, and whether it is weak."""
    if isinstance(value, Operand):
        return value.dtype, isinstance(value, Tracer) and value.weak
    return stored(value)[1:]


def leader_of(*values: Any) -> Operand:
    """The value that decides whether a call is recorded or run."""
    operands = [value for value in values if isinstance(value, Operand)]
    return next((value for value in operands if isinstance(value, Tracer)), operands[0])


def perform(leader: Any, function: Operation[Any], *args: Any, **kwargs: Any) -> Any:
    """Call an operation whose operands may all be NumPy's arrays and Python's numbers."""
    form, operands = function.bind(args, kwargs)
    return form.apply(leader_of(leader, *operands), operands)


def as_type(leader: Operand, value: Any, dtype: DType) -> Any:
    """`value` in `dtype`, rounded once. Python's integers must fit, as in NumPy."""
    own, weak = type_of(value)
    if weak:
        return perform(leader, _number, value, dtype)
    if isinstance(value, list | tuple | range) and kind(own) in "iu" and np.size(value):
        for extreme in (np.min(value), np.max(value)):
            check_fits(int(extreme), dtype, "a list")
    return value if own == dtype else perform(leader, astype, value, dtype)


@operation(role="move")
def _number(value: Tracer, dtype: DType) -> Tracer:
    # Not `convert`, which folds a literal and so would hide it from the check for overflow.
    return convert(Tracer(value.node), dtype)
