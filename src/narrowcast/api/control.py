"""Control flow that is compiled, called as in JAX."""

from collections.abc import Callable, Sequence
from typing import Any

from narrowcast.api.staging import Closure, leaves_like, staged, trace_closure
from narrowcast.errors import OperandTypeError, ShapeError
from narrowcast.formats import BOOL, DType, kind
from narrowcast.ir import TensorType, placeholder
from narrowcast.library import control
from narrowcast.library.core import common_type, convert, integer, reshaped
from narrowcast.trace import Tracer, lift, splice
from narrowcast.trace.context import user_line
from narrowcast.trace.tree import flatten, unflatten


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if `pred`, else `false_fun(*operands)`. Only one of them runs."""

    def traced(pred: Tracer, operands: Any) -> Any:
        leaves, structure = flatten(operands)
        first = trace_closure(lambda *values: true_fun(*unflatten(values, structure)), leaves)
        second = trace_closure(
            lambda *values: leaves_like(
                false_fun(*unflatten(values, structure)), first.structure, "false_fun's result"
            ),
            leaves,
        )
        dtypes = [
            _meet("cond", "both branches", *pair)
            for pair in zip(_results(first), _results(second), strict=True)
        ]

        def branch(closure: Closure) -> control.Branch:
            return lambda: list(map(convert, _call(closure, leaves), dtypes))

        outputs = control.cond(_flag("cond", pred), branch(first), branch(second))
        weak = map(bool.__and__, first.weak, second.weak)
        return unflatten(map(Tracer, (x.node for x in outputs), weak), first.structure)

    return staged(traced, pred, operands)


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

    def traced(init: Any, xs: Any) -> tuple[Any, Any]:
        (carried, carry_structure), (scanned, row_structure) = flatten(init), flatten(xs)
        trips, count = _trips(scanned, length), len(carried)

        def step(*values: Tracer) -> Any:
            pair = f(
                unflatten(values[:count], carry_structure), unflatten(values[count:], row_structure)
            )
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise OperandTypeError(
                    f"scan at {user_line()}: expected f to return (carry, y); got {pair!r}"
                )
            return leaves_like(pair[0], carry_structure, "the carry"), pair[1]

        rows = [Tracer(placeholder(x.dtype, x.shape[1:])) for x in scanned]
        body, carried = _settle("scan", step, carried, rows)

        def ordered(x: Tracer) -> Tracer:
            return control.flipped(x) if reverse else x

        results = control.loop(
            lift(True),
            lambda _, values, rows: [lift(True), *_next(body, values, rows)],
            carried,
            list(map(ordered, scanned)),
            trips,
        )
        final, stacked = unflatten(
            [*results[:count], *map(ordered, results[count:])], body.structure
        )
        return unflatten(_weak_like(final, carried), carry_structure), stacked

    result: tuple[Any, Any] = staged(traced, init, xs)
    return result


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Loop `value = body_fun(value)` while `cond_fun(value)`. Only forward mode passes through it."""

    def traced(init: Any) -> Any:
        carried, structure = flatten(init)

        def step(*values: Tracer) -> list[Any]:
            return leaves_like(
                body_fun(unflatten(values, structure)), structure, "the loop's value"
            )

        body, carried = _settle("while_loop", step, carried, [])
        test = trace_closure(
            lambda *values: _flag("while_loop", cond_fun(unflatten(values, structure))), carried
        )

        def trip(_: Tracer, values: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
            new = _next(body, values, rows)
            return [*_call(test, new), *new]

        final = control.loop(_call(test, carried)[0], trip, carried, [], None)
        return unflatten(_weak_like(final, carried), structure)

    return staged(traced, init_val)


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """Loop `value = body_fun(i, value)` for `i` from `lower` up to `upper`.

    Reverse mode passes through it if the bounds are not traced.
    """

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        return state[0] + 1, body_fun(*state)

    if not (isinstance(lower, Tracer) or isinstance(upper, Tracer)):
        start, stop = integer(lower, "a bound"), integer(upper, "a bound")
        trips = max(stop - start, 0)
        return scan(lambda state, _: (step(state), None), (start, init_val), length=trips)[0][1]
    if any(kind(bound.dtype) not in "iu" or bound.shape for bound in map(lift, (lower, upper))):
        raise OperandTypeError(
            f"fori_loop at {user_line()}: expected integer bounds; got {lower} and {upper}"
        )
    return while_loop(lambda state: state[0] < upper, step, (lower, init_val))[1]


def _settle(
    name: str, step: Callable[..., Any], carried: list[Tracer], rows: list[Tracer]
) -> tuple[Closure, list[Tracer]]:
    """Trace a loop's body. A Python number at the start takes the type that the body gives it."""
    while True:
        body = trace_closure(step, [*carried, *rows])
        settled = []
        for old, new in zip(carried, _results(body), strict=False):
            dtype = _meet(name, "the carried value before and after the body", old, new)
            settled.append(Tracer(convert(old, dtype).node, old.weak and new.weak))
        if [(x.dtype, x.weak) for x in settled] == [(x.dtype, x.weak) for x in carried]:
            return body, settled
        carried = settled


def _meet(name: str, what: str, first: Tracer, second: Tracer) -> DType:
    dtype = common_type(first, second)
    if first.shape != second.shape or any(x.dtype != dtype and not x.weak for x in (first, second)):
        raise OperandTypeError(
            f"{name} at {user_line()}: expected {what} to have one type; "
            f"got {TensorType(first.dtype, first.shape)} and {TensorType(second.dtype, second.shape)}"
        )
    return dtype


def _results(closure: Closure) -> list[Tracer]:
    return list(map(Tracer, closure.graph.outputs, closure.weak))


def _call(closure: Closure, arguments: Sequence[Tracer]) -> list[Tracer]:
    return splice(closure.graph, [x.node for x in (*arguments, *closure.captured)])


def _next(body: Closure, carried: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
    outputs = _call(body, [*carried, *rows])
    return [*map(convert, outputs, (x.dtype for x in carried)), *outputs[len(carried) :]]


def _weak_like(values: Sequence[Tracer], models: Sequence[Tracer]) -> list[Tracer]:
    return [Tracer(x.node, model.weak) for x, model in zip(values, models, strict=True)]


def _flag(name: str, value: Any) -> Tracer:
    flag = lift(value)
    if flag.size != 1:
        raise ShapeError(
            f"{name} at {user_line()}: expected one truth value; got shape {flag.shape}"
        )
    return convert(reshaped(flag, ()), BOOL)


def _trips(scanned: list[Tracer], length: int | None) -> int:
    lengths = {x.shape[0] if x.shape else -1 for x in scanned}
    lengths |= set() if length is None else {integer(length, "the length")}
    if len(lengths) != 1 or min(lengths) < 0:
        raise ShapeError(
            f"scan at {user_line()}: expected xs with one leading size, or a length; "
            f"got shapes {[x.shape for x in scanned]} and length={length}"
        )
    return lengths.pop()
