"""Comparisons, choices, and operations on bools and bits."""

from __future__ import annotations

import numpy as np

from narrowcast.errors import UnsupportedError
from narrowcast.formats import BOOL, INT64, UINT64, Format, kind
from narrowcast.ir import Trait
from narrowcast.ops.core import (
    bitcast,
    broadcast,
    common_type,
    convert,
    primitive,
    require_kind,
    unify,
)
from narrowcast.ops.elementwise.arithmetic import at_least_int8
from narrowcast.trace import Tracer, operation


@operation(np.less, traits=Trait.COMPARISON)
def less(x: Tracer, y: Tracer) -> Tracer:
    return _compare("less", x, y, "down", "up")


@operation(np.less_equal, traits=Trait.COMPARISON)
def less_equal(x: Tracer, y: Tracer) -> Tracer:
    return _compare("less_equal", x, y, "up", "down")


@operation(np.greater, traits=Trait.COMPARISON)
def greater(x: Tracer, y: Tracer) -> Tracer:
    return less(y, x)


@operation(np.greater_equal, traits=Trait.COMPARISON)
def greater_equal(x: Tracer, y: Tracer) -> Tracer:
    return less_equal(y, x)


@operation(np.equal, traits=Trait.COMPARISON)
def equal(x: Tracer, y: Tracer) -> Tracer:
    if x.weak or y.weak:
        return less_equal(x, y) & less_equal(y, x)
    return _compare("equal", x, y, "up", "up")


@operation(np.not_equal, traits=Trait.COMPARISON)
def not_equal(x: Tracer, y: Tracer) -> Tracer:
    return ~equal(x, y)


def _compare(op: str, x: Tracer, y: Tracer, x_rounding: str, y_rounding: str) -> Tracer:
    """Compare, using a Python number's exact value.

    A float is below a number exactly when it is below that number rounded up, and so on. Each
    side names the direction in which it may be rounded without changing the answer.
    """
    dtype = common_type(x, y)
    if "f" not in (kind(x.dtype), kind(y.dtype)) and (x.weak or y.weak or kind(dtype) == "f"):
        return _compare_integers(op, x, y)
    if not isinstance(dtype, Format) or not (x.weak or y.weak):
        return primitive(op, *unify(x, y))
    sides = [
        primitive(
            "cast", side if side.weak else convert(side, dtype), dtype=dtype.wide, rounding=way
        )
        for side, way in [(x, x_rounding), (y, y_rounding)]
    ]
    return primitive(op, *broadcast(*sides))


def _compare_integers(op: str, x: Tracer, y: Tracer) -> Tracer:
    """Compare integers that may have no common integer type."""
    if UINT64 not in (x.dtype, y.dtype):
        return primitive(op, *unify(x, y, dtype=INT64))
    x, y = (side if side.dtype == UINT64 else convert(side, INT64) for side in broadcast(x, y))
    as_unsigned = primitive(op, bitcast(x, UINT64), bitcast(y, UINT64))
    if kind(x.dtype) == "i":
        return as_unsigned & (x >= 0) if op == "equal" else as_unsigned | (x < 0)
    return as_unsigned & (y >= 0) if kind(y.dtype) == "i" else as_unsigned


@operation(np.where, traits=Trait.CHOICE)
def where(condition: Tracer, x: Tracer | None = None, y: Tracer | None = None) -> Tracer:
    if x is None or y is None:
        raise UnsupportedError("expected a condition and two values to choose between")
    return primitive("select", *broadcast(convert(condition, BOOL), *unify(x, y)))


@operation(np.logical_and)
def logical_and(x: Tracer, y: Tracer) -> Tracer:
    return primitive("and", *unify(x, y, dtype=BOOL))


@operation(np.logical_or)
def logical_or(x: Tracer, y: Tracer) -> Tracer:
    return primitive("or", *unify(x, y, dtype=BOOL))


@operation(np.logical_xor)
def logical_xor(x: Tracer, y: Tracer) -> Tracer:
    return primitive("xor", *unify(x, y, dtype=BOOL))


@operation(np.logical_not)
def logical_not(x: Tracer) -> Tracer:
    return primitive("not", convert(x, BOOL))


@operation(np.bitwise_and)
def bitwise_and(x: Tracer, y: Tracer) -> Tracer:
    return _bitwise("and", x, y)


@operation(np.bitwise_or)
def bitwise_or(x: Tracer, y: Tracer) -> Tracer:
    return _bitwise("or", x, y)


@operation(np.bitwise_xor)
def bitwise_xor(x: Tracer, y: Tracer) -> Tracer:
    return _bitwise("xor", x, y)


@operation(np.invert)
def invert(x: Tracer) -> Tracer:
    return _bitwise("not", x)


@operation(np.left_shift)
def left_shift(x: Tracer, y: Tracer) -> Tracer:
    return _bitwise("shift_left", *unify(x, y, dtype=at_least_int8(common_type(x, y))))


@operation(np.right_shift)
def right_shift(x: Tracer, y: Tracer) -> Tracer:
    return _bitwise("shift_right", *unify(x, y, dtype=at_least_int8(common_type(x, y))))


def _bitwise(op: str, *operands: Tracer) -> Tracer:
    require_kind(common_type(*operands), "iub")
    return primitive(op, *unify(*operands))
