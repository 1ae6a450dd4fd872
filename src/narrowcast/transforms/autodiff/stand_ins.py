"""Stand-ins for the reductions and scatters that do not add.

Each is written in linear and elementwise primitives, and has the derivatives of its primitive, of
every order. None divides by an element, so a product has its derivative at zero too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from narrowcast.formats import INT64
from narrowcast.ir import Graph, Node
from narrowcast.ops.core import convert, full, positions, primitive, reshaped, widen
from narrowcast.ops.elementwise.arithmetic import clip
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import sliced
from narrowcast.ops.reducing.reductions import sum_
from narrowcast.trace import Tracer, trace_nested


def stand_in(node: Node, operands: Sequence[Tracer]) -> Graph | None:
    """A graph to differentiate instead of `node`, if it needs one."""
    combine = node.attributes.get("combine", "add")
    if combine == "add":
        return None
    function = _STAND_INS[node.op]
    return trace_nested(lambda *values: [function(combine, *map(widen, values))], operands)[0]


def _reduce(combine: str, x: Tracer) -> Tracer:
    if combine == "multiply":
        x = _joined(full((*x.shape[:-1], 1), 1, x.dtype), x)
        while half := x.shape[-1] // 2:
            products = sliced(x, -1, range(half)) * sliced(x, -1, range(half, 2 * half))
            x = _joined(products, sliced(x, -1, range(2 * half, x.shape[-1])))
        return reshaped(x, x.shape[:-1])
    extreme = primitive("reduce", x, combine=combine, accumulator=x.dtype)
    chosen = _attains(x, reshaped(extreme, (*extreme.shape, 1)))
    return sum_(where(chosen, x, 0), -1) / sum_(chosen, -1)


def _joined(first: Tracer, second: Tracer) -> Tracer:
    return primitive("concat", first, second, axis=first.ndim - 1)


def _attains(x: Tracer, extreme: Tracer) -> Tracer:
    result: Tracer = (x == extreme) | (x != x)
    return result


def _cumulative(combine: str, x: Tracer) -> Tracer:
    """Running totals by doubling the distance that each one covers."""
    length, distance = x.shape[-1], 1
    while distance < length:
        earlier, later = (
            sliced(x, -1, range(length - distance)),
            sliced(x, -1, range(distance, length)),
        )
        x = _joined(sliced(x, -1, range(distance)), primitive(combine, earlier, later))
        distance *= 2
    return x


def _scatter(combine: str, x: Tracer, indices: Tracer, updates: Tracer) -> Tracer:
    count, indices = indices.size, clip(indices, 0, x.shape[0] - 1)

    def take(table: Tracer, rows: Tracer) -> Tracer:
        return primitive("take", table, rows, axis=0)

    def scatter(combine: str, into: Tracer, rows: Tracer, at: Tracer = indices) -> Tracer:
        return primitive("scatter", into, at, rows, combine=combine)

    def per_row(flags: Tracer) -> Tracer:
        return reshaped(flags, (flags.size, *[1] * (x.ndim - 1)))

    if combine == "set":
        last = scatter("set", full(x.shape[:1], -1, INT64), positions(count))
        return where(per_row(last >= 0), take(updates, last), x)
    if combine == "multiply":  # Sorted by row, the updates of each row are a running product.
        order = primitive("sort", indices)
        indices, updates = take(indices, order), take(updates, order)
        for power in range(count.bit_length()):
            earlier = positions(count) - 2**power
            same_row = (earlier >= 0) & (take(indices, earlier) == indices)
            updates = updates * where(per_row(same_row), take(updates, earlier), 1)
        return x * scatter("set", full(x.shape, 1, x.dtype), updates, indices)
    extreme = scatter(combine, x, updates)
    old, new = _attains(x, extreme), _attains(updates, take(extreme, indices))
    ties = scatter("add", convert(old, x.dtype), convert(new, x.dtype))
    return scatter("add", where(old, x, 0), where(new, updates, 0)) / ties


_STAND_INS: dict[str, Callable[..., Tracer]] = {
    "reduce": _reduce,
    "cumulative": _cumulative,
    "scatter": _scatter,
}
