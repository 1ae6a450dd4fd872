"""Python's operators on traced Python numbers.

They give Python's value, or stop the program with an error. An integer has 64 bits and never
wraps, and a bool counts as 0 or 1. A float may be an `np.float64`, so it follows IEEE 754.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, IntegerRangeError, OperandTypeError, UnsupportedError
from narrowcast.formats import BOOL, FLOAT64, INT64, UINT64, kind
from narrowcast.formats.dtypes import integer_limits
from narrowcast.ir import Trait
from narrowcast.ops.calls import type_of
from narrowcast.ops.core import convert, full, required
from narrowcast.ops.elementary.powers import not_negative, traced_power
from narrowcast.ops.elementwise.arithmetic import fma, minimum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.whole_numbers import ceil, floor, rint, round_
from narrowcast.trace import Operation, Tracer, implements
from narrowcast.trace.operand import dispatch, implementation
from narrowcast.trace.operation import traits_of
from narrowcast.trace.tracer import tracer_hooks

_DIVISIONS = (np.divide, np.floor_divide, np.remainder)
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_ON_INTEGERS = (
    *(np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.power),
    *(np.negative, np.positive, np.absolute, np.invert, np.left_shift, np.right_shift, *_BITWISE),
)

_TOO_LARGE = (
    "expected Python's integers to stay within 64 bits; got one that does not. Use a float, as in "
    "2.0 ** n, or np.uint64 to wrap, or name the argument in static_argnames"
)


class DivisionByZeroError(ArgumentError, ZeroDivisionError):
    """A Python number was divided by the integer 0."""


def operate(function: Any, *numbers: Any) -> Any:
    """What Python's operator gives, where NumPy's arrays would call `function`."""
    if function is np.divmod:
        return operate(np.floor_divide, *numbers), operate(np.remainder, *numbers)
    return Tracer(_result(function, numbers).node, weak=True)


def _result(function: Any, numbers: Sequence[Any]) -> Any:
    kinds = ["i" if type(x) is int else kind(type_of(x)[0]) for x in numbers]
    may_be_zero = isinstance(numbers[-1], Tracer) or not numbers[-1]
    if function is round:
        return _as_operation(_round, function)(*numbers)
    if function in _DIVISIONS and kinds[1] != "f" and may_be_zero:
        numbers = [numbers[0], _as_operation(_not_zero, function)(numbers[1])]
    is_logical = function in _BITWISE and kinds == ["b", "b"]
    if "f" in kinds or is_logical or function not in _ON_INTEGERS:
        return dispatch(function, *numbers)
    if function is np.invert and kinds == ["b"]:
        raise OperandTypeError(
            "expected an integer or an array after ~; got a Python bool, of which it makes -1 or "
            "-2. Write np.logical_not(x)"
        )
    if any(kind(type_of(x)[0]) == "f" for x in numbers):
        raise IntegerRangeError(_TOO_LARGE)
    if function is np.power and _is_written_negative(numbers[1]):
        return _as_operation(_reciprocal_power, function)(*numbers)
    return _as_operation(_on_integers, function)(numbers, function)


@cache
def _as_operation(body: Callable[..., Tracer], function: Any) -> Operation[Tracer]:
    """It has the name of the operator's function, for errors and reports."""
    return Operation(body, name=function.__name__, traits=traits_of(implementation(function)))


def _not_zero(n: Tracer) -> Tracer:
    message = "expected a Python integer other than 0 to divide by; got 0"
    return required(_as_integer(n), n != 0, DivisionByZeroError, message)


def _is_written_negative(exponent: Any) -> bool:
    """The sign of an exponent decides the type of a power, so it must show in the code."""
    if not isinstance(exponent, Tracer):
        return bool(exponent < 0)
    node = exponent.node
    return node.op == "result" and getattr(node.inputs[0].source, "op", "") == "negative"


def _reciprocal_power(base: Tracer, exponent: Tracer) -> Tracer:
    """One division of an exact power, so that 10**-3 is 0.001."""
    base, exponent = _as_integer(base), _as_integer(exponent)
    message = "expected an exponent of 0 or less after a minus sign; got more. Write 10.0 ** -n"
    count = required(-exponent, exponent <= 0, ArgumentError, message)
    base = _not_zero(where(count == 0, 1, base))
    return 1 / traced_power(convert(base, FLOAT64), convert(count, UINT64))


def _round(x: Tracer) -> Tracer:
    if kind(x.dtype) != "f":
        return _as_integer(x)
    return required(convert(rint(x), INT64), abs(x) < 2.0**63, IntegerRangeError, _TOO_LARGE)


@implements(round)
def round_to_places(x: Tracer, places: int) -> Tracer:
    if kind(x.dtype) != "f":
        rounded = _as_operation(_round_integer, round)(x, places)
    elif abs(places) <= 22:
        rounded = round_float(x, places)
    else:
        raise UnsupportedError(
            f"expected up to 22 places, since float64 lacks larger powers of ten; got {places}. "
            "Write np.round, or name the argument in static_argnames"
        )
    return Tracer(rounded.node, weak=True)


def _round_integer(n: Tracer, places: int) -> Tracer:
    n = _as_integer(n)
    rounded = round_(n, places)
    moved = abs(convert(rounded, FLOAT64) - convert(n, FLOAT64))
    fits = (rounded == 0) | (moved < 2.0**63)  # One that wraps is off by 2**64, less half a unit.
    return required(rounded, fits, IntegerRangeError, _TOO_LARGE)


@partial(Operation, name="round", own_derivative=True, traits=Trait.WHOLE)
def round_float(x: Tracer, places: int) -> Tracer:
    """Python rounds the exact value: 0.35 is below 0.35, although ten times it rounds to 3.5.

    So where scaling lands on a tie, its error decides. From 2**53 up, the nearest float is `x`.
    """
    value, power = convert(x, FLOAT64), float(10 ** abs(places))
    scaled = value * power if places >= 0 else value / power
    error = fma(value, power, -scaled) if places >= 0 else fma(-scaled, power, value)
    count = rint(scaled)
    is_false_tie = (abs(scaled - count) == 0.5) & (error != 0)
    count = where(is_false_tie, where(error > 0, ceil(scaled), floor(scaled)), count)
    rounded = count / power if places >= 0 else count * power
    return convert(where(abs(scaled) < 2.0**53, rounded, value), x.dtype)


def _on_integers(numbers: Sequence[Tracer], ufunc: Callable[..., Any]) -> Tracer:
    """It gives an int64, unless an operand from 2**63 up, such as a seed, makes it a uint64."""
    numbers = list(map(_as_integer, numbers))
    if ufunc is np.power:
        return _unwrapped(partial(_power, not_negative(numbers[1])), numbers[:1])
    if ufunc in (np.left_shift, np.right_shift):
        return _shifted(ufunc, *numbers)
    if ufunc is np.invert:
        return _unwrapped(lambda n: -n - 1, numbers)
    if ufunc not in (np.floor_divide, np.remainder, *_BITWISE):
        return _unwrapped(ufunc, numbers)
    first, second = (fitting(n, _common_type(numbers)) for n in numbers)
    result: Tracer = dispatch(ufunc, first, second)
    if ufunc is np.floor_divide:  # The one quotient that overflows is 2**63.
        fits = (first != -(2**63)) | (second != -1)
        return required(result, fits, IntegerRangeError, _TOO_LARGE)
    is_bounded = ufunc in (np.remainder, np.bitwise_and)
    return convert(result, numbers[1].dtype) if is_bounded else result


def _unwrapped(function: Callable[..., Any], numbers: Sequence[Tracer]) -> Tracer:
    """An integer that wraps is off by 2**64 or more, which the same work in float64 shows."""
    result = function(*(convert(n, _common_type(numbers)) for n in numbers))
    estimate = function(*(convert(n, FLOAT64) for n in numbers))
    fits = abs(convert(result, FLOAT64) - estimate) < 2.0**63
    return required(result, fits, IntegerRangeError, _TOO_LARGE)


def _power(exponent: Tracer, base: Tracer) -> Tracer:
    """Past 64, only the parity of an exponent matters to a power that fits."""
    exponent = where(exponent > 64, 64 + (exponent & 1), exponent)
    product = full((), 1, base.dtype)
    for bit in range(7):
        product, base = where((exponent & 1 << bit) == 0, product, product * base), base * base
    return product


def _shifted(ufunc: Callable[..., Any], n: Tracer, count: Tracer) -> Tracer:
    message = "expected a shift by 0 or more bits; got a negative count"
    count = convert(minimum(required(count, count >= 0, ArgumentError, message), 64), n.dtype)
    result: Tracer = ufunc(n, count)
    if ufunc is np.right_shift:
        return result
    return required(result, result >> count == n, IntegerRangeError, _TOO_LARGE)


def fitting(n: Tracer, dtype: np.dtype[Any], where: object = "") -> Tracer:
    """A Python integer in `dtype`, which must hold it."""
    lowest, highest = integer_limits(dtype)
    if n.dtype != dtype:
        message = f"{where}: expected a Python integer that {dtype} holds; got one outside it"
        fits = (n >= lowest) & (n <= highest)
        n = required(n, fits, IntegerRangeError, message.removeprefix(": "))
    return convert(n, dtype)


def _as_integer(n: Tracer) -> Tracer:
    return convert(n, INT64 if n.dtype == BOOL else n.dtype)


def _common_type(numbers: Sequence[Tracer]) -> np.dtype[Any]:
    return UINT64 if any(n.dtype == UINT64 for n in numbers) else INT64


tracer_hooks.python_operator, tracer_hooks.fitting = operate, fitting
