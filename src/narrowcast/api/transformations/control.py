"""Control flow that is compiled, called as in JAX."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.api.compiling.arguments import call_on_copies
from narrowcast.api.compiling.flags import with_flags
from narrowcast.api.surroundings.effects import traced_once
from narrowcast.api.transformations.staging import (
    Closure,
    called,
    leaves_like,
    lifted,
    staged,
    trace_closure,
    with_weakness,
)
from narrowcast.errors import OperandTypeError, ShapeError
from narrowcast.formats import BOOL, INT64, DType, kind
from narrowcast.ops import control
from narrowcast.ops.core import common_type, convert, reshaped
from narrowcast.ops.moving.shapes import flipped
from narrowcast.trace import Operation, Tracer, lift
from narrowcast.trace.tree import flatten, unflatten


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if `pred`, else `false_fun(*operands)`. Only one of them runs."""
    call = called("cond", true_fun, false_fun)
    given = flatten(operands)[0]

    def traced(pred: Any, operands: Any) -> Any:
        flag, (leaves, structure) = _flag(call, pred), flatten(operands)

        def result_of(function: Callable[..., Any], *values: Tracer) -> Any:
            return call_on_copies(function, *unflatten(with_flags(values, given), structure))

        first = trace_closure(partial(result_of, true_fun), leaves, call)

        def otherwise(*values: Tracer) -> list[Any]:
            result = result_of(false_fun, *values)
            return leaves_like(call, "the result of false_fun", result, first.structure)

        second = trace_closure(otherwise, leaves, call)
        dtypes = list(map(partial(_meet, call, "both branches"), first.results, second.results))

        def branch(closure: Closure) -> control.BranchBody:
            return lambda: list(map(_as_type, closure(leaves), dtypes))

        outputs = control.cond(flag, branch(first), branch(second))
        weak = list(map(operator.and_, first.weak, second.weak))
        return unflatten(with_weakness(outputs, weak), first.structure)

    with traced_once(call, true_fun, false_fun, repeats=False):
        return staged(call, traced, pred, operands)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Loop `carry, y = f(carry, x)` over the leading axis of `xs`.

    Returns the last carry and the stacked `y`s. `unroll` is a hint, and is ignored.
    """
    call = called("scan", f)

    def step(_: Tracer, carry: Any, x: Any) -> tuple[Any, Any]:
        pair = call_on_copies(partial(f, carry), x)  # What is carried is the loop's own.
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise OperandTypeError(f"{call}: expected f to return (carry, y); got {pair!r}")
        return pair[0], pair[1]

    def traced(init: Any, xs: Any) -> tuple[Any, Any]:
        trips = _trips(call, flatten(xs)[0], length)
        carry, ys = _counted(call, step, init, _flipped(xs) if reverse else xs, trips)
        return carry, _flipped(ys) if reverse else ys

    with traced_once(call, f):
        result: tuple[Any, Any] = staged(call, traced, init, xs)
    return result


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Loop `value = body_fun(value)` while `cond_fun(value)`. Reverse mode cannot pass through."""
    call = called("while_loop", cond_fun, body_fun)
    with traced_once(call, body_fun, cond_fun):
        return staged(call, partial(_while, call, cond_fun, body_fun), init_val)


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """Loop `value = body_fun(i, value)` for `i` from `lower` up to `upper`.

    Reverse mode passes through it if the bounds are not traced.
    """
    call = called("fori_loop", body_fun)
    start, stop = lifted(call, (lower, upper))
    dtype = common_type(start, stop)
    if kind(dtype) not in "iu" or start.shape or stop.shape:
        raise OperandTypeError(
            f"{call}: expected two integers as bounds; got {start.node.type} and {stop.node.type}"
        )
    if isinstance(lower, Tracer) or isinstance(upper, Tracer):

        def step(state: tuple[Tracer, Any]) -> tuple[Tracer, Any]:
            return _index(state[0], 1), body_fun(*state)

        first = _index(convert(start, INT64), 0), init_val
        loop = partial(_while, call, lambda state: state[0] < stop, step)
        with traced_once(call, body_fun):
            return staged(call, loop, first)[1]

    def traced(init: Any) -> Any:
        def step(trip: Tracer, value: Any, _: None) -> tuple[Any, None]:
            return body_fun(_index(trip, int(lower)), value), None

        return _counted(call, step, init, None, max(int(upper) - int(lower), 0))[0]

    with traced_once(call, body_fun):
        return staged(call, traced, init_val)


def _index(n: Tracer, offset: int) -> Tracer:
    """A Python integer, as `range` gives. It stays within the bounds, so it needs no check."""
    total: Any = np.add(n, offset)
    return Tracer(total.node, weak=True)


def _counted(
    call: str, step: Callable[[Tracer, Any, Any], tuple[Any, Any]], init: Any, xs: Any, trips: int
) -> tuple[Any, Any]:
    """Loop `carry, y = step(trip, carry, x)`."""
    (carried, carry_structure), (scanned, row_structure) = flatten(init), flatten(xs)
    count = len(carried)

    def flat(*values: Tracer) -> tuple[list[Any], Any]:
        carry = unflatten(values[:count], carry_structure)
        carry, y = step(values[count], carry, unflatten(values[count + 1 :], row_structure))
        return leaves_like(call, "the carried value", carry, carry_structure), y

    body, carried = _settle(call, flat, carried, [lift(0), *map(control.row_of, scanned)])

    def trip(number: Tracer, values: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        return [lift(True), *_next(body, values, [number, *rows])]

    results = control.loop(lift(True), trip, carried, scanned, trips)
    last, ys = unflatten(results, body.structure)
    return unflatten(with_weakness(last, [x.weak for x in carried]), carry_structure), ys


def _while(
    call: str, cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init: Any
) -> Any:
    carried, structure = flatten(init)

    def step(*values: Tracer) -> list[Any]:
        new = body_fun(unflatten(values, structure))
        return leaves_like(call, "the carried value", new, structure)

    body, carried = _settle(call, step, carried, [])
    test = trace_closure(
        lambda *values: _flag(call, call_on_copies(cond_fun, unflatten(values, structure))), carried
    )

    def trip(_: Tracer, values: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        new = _next(body, values, rows)
        return [*test(new), *new]

    last = control.loop(test(carried)[0], trip, carried, [], None)
    return unflatten(with_weakness(last, [x.weak for x in carried]), structure)


def _settle(
    call: str, step: Callable[..., Any], carried: list[Tracer], others: list[Tracer]
) -> tuple[Closure, list[Tracer]]:
    """Trace a loop's body. A Python number at the start takes the type that the body gives it."""
    while True:
        body = trace_closure(step, [*carried, *others], call)
        settled = []
        for old, new in zip(carried, body.results, strict=False):
            dtype = _meet(call, "the carried value before and after the body", old, new)
            is_kept = not old.weak or (new.weak and dtype == old.dtype)
            settled.append(old if is_kept else Tracer(_as_type(old, dtype).node, new.weak))
        if [(x.dtype, x.weak) for x in settled] == [(x.dtype, x.weak) for x in carried]:
            return body, settled
        carried = settled


def _next(body: Closure, carried: Sequence[Tracer], others: Sequence[Tracer]) -> list[Tracer]:
    outputs = body([*carried, *others])
    return [*map(_as_type, outputs, (x.dtype for x in carried)), *outputs[len(carried) :]]


def _meet(call: str, what: str, first: Tracer, second: Tracer) -> DType:
    """The one type of two values. Only a Python number may change to get it."""
    dtype = common_type(first, second)
    if first.shape != second.shape or any(x.dtype != dtype and not x.weak for x in (first, second)):
        raise OperandTypeError(
            f"{call}: expected {what} to have one type; "
            f"got {first.node.type} and {second.node.type}"
        )
    return dtype


_promote = Operation(convert, role="move", name="promotion")
"""As an operation, it complains of a Python number that is too large for the type."""


def _as_type(x: Tracer, dtype: DType) -> Tracer:
    return x if x.dtype == dtype else _promote(x, dtype)


def _flag(call: str, value: Any) -> Tracer:
    flags, structure = flatten(value)
    if structure is not None:
        raise OperandTypeError(f"{call}: expected one truth value; got {value!r}")
    (flag,) = lifted(call, flags)
    if flag.size != 1:
        raise ShapeError(f"{call}: expected one truth value; got shape {flag.shape}")
    return convert(reshaped(flag, ()), BOOL)


def _flipped(tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(map(flipped, leaves), structure)


def _trips(call: str, scanned: list[Tracer], length: int | None) -> int:
    lengths = {x.shape[0] if x.shape else -1 for x in scanned}
    if length is not None:
        lengths.add(operator.index(length) if hasattr(length, "__index__") else -1)
    if len(lengths) != 1 or min(lengths) < 0:
        raise ShapeError(
            f"{call}: expected xs with one leading size, or a length; "
            f"got shapes {[x.shape for x in scanned]} and length={length}"
        )
    return lengths.pop()
