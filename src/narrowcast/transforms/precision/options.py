"""What a precision changes inside an operation's body: its sums, its factors and its overflow."""

from dataclasses import replace
from functools import lru_cache

from narrowcast.formats import Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.units import MatrixUnit
from narrowcast.ir import (
    ARITHMETIC,
    Composite,
    Graph,
    Node,
    make,
    math_mode,
    replay,
    rewrite,
    with_subgraphs,
)
from narrowcast.ir.contraction import windows_of, written_out
from narrowcast.ops.blocks import round_to_blocks
from narrowcast.ops.casts import cast
from narrowcast.ops.core import convert, format_of, primitive, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isfinite
from narrowcast.ops.gradients import stop_gradient
from narrowcast.ops.reducing.products import contract
from narrowcast.ops.reducing.reductions import max_
from narrowcast.trace import Tracer
from narrowcast.trace.operation import inside_body
from narrowcast.transforms.precision.recipe import Precision


def with_options(composite: Composite, precision: Precision) -> Composite:
    """Operands with fixed scales have been quantized already, as they were read."""
    operands = None if precision.scales else precision.operands
    if not (precision.accumulate or precision.saturate or operands):
        return composite
    return _rewritten(
        composite, Precision(precision.fmt, operands, precision.accumulate, precision.saturate)
    )


def quantized(x: Tracer, scale: Tracer | float, fmt: Format) -> Tracer:
    """The codes of a tensor, whose values are `scale` times them. Writers store weights by it."""
    return cast(widen(x) / scale, fmt, saturate=True)


@lru_cache(maxsize=2048)
def _rewritten(composite: Composite, precision: Precision) -> Composite:
    def apply(graph: Graph) -> Graph:
        return rewrite(graph, rule)

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op == "call":
            return make("call", *inputs, composite=_rewritten(node["composite"], precision))
        if precision.operands and windows_of(node):
            return replay(written_out(node), inputs, rule)[0]
        is_sum = node.op == "dot" or node.attributes.get("combine") == "add"
        if is_sum and isinstance(node.dtype, Format):
            with inside_body(), math_mode(node.mode):
                add_up = _product if node.op == "dot" else _sum
                return convert(add_up(node, list(map(Tracer, inputs)), precision), node.dtype).node
        if precision.saturate and node.dtype == precision.fmt and node.op in (*ARITHMETIC, "cast"):
            return make(node.op, *inputs, **{**node.attributes, "saturate": True})
        return with_subgraphs(node, inputs, apply)

    return replace(composite, body=apply(composite.body))


def _sum(node: Node, operands: list[Tracer], precision: Precision) -> Tracer:
    accumulator = precision.accumulate if isinstance(precision.accumulate, Format) else node.dtype
    if node.op == "scatter":  # It adds in the type of its operands.
        x, indices, updates = operands
        x, updates = convert(x, accumulator), convert(updates, accumulator)
        return primitive("scatter", x, indices, updates, **node.attributes)
    return primitive(node.op, *operands, **{**node.attributes, "accumulator": accumulator})


def _product(node: Node, operands: list[Tracer], precision: Precision) -> Tracer:
    (a, b, *initial), fmt = operands, precision.operands
    adding = precision.accumulate or node.attributes.get("unit") or node.dtype
    prologue = {"prologue": node["prologue"]} if "prologue" in node.attributes else {}
    if fmt is None or not (a.size and b.size):
        if isinstance(precision.accumulate, MatrixUnit):  # Attention's weights are wide till now.
            a, b = (_in_format(x, precision) for x in (a, b))
        return contract(adding, a, b, *initial, **prologue)
    if isinstance(fmt, BlockFormat):  # Blocks lie along the axis that is summed.
        return contract(adding, round_to_blocks(a, fmt, -1), round_to_blocks(b, fmt, -2), *initial)
    (a, a_scale), (b, b_scale) = _scaled(a, fmt), _scaled(b, fmt)
    total: Tracer = widen(contract(adding, a, b)) * (a_scale * b_scale)
    return total + widen(initial[0]) if initial else total


def _in_format(x: Tracer, precision: Precision) -> Tracer:
    if precision.saturate and not precision.fmt.holds(format_of(x)):
        return cast(x, precision.fmt, saturate=True)
    return convert(x, precision.fmt)


def _scaled(x: Tracer, fmt: Format) -> tuple[Tracer, Tracer]:
    """`x` in `fmt`, under the one scale that makes its largest magnitude the format's."""
    x = widen(x)
    peak = max_(abs(stop_gradient(x)))
    # An Inf makes the scale NaN, so that an overflow upstream is not clamped out of sight.
    scale = where(isfinite(peak), where(peak / fmt.max > 0, peak / fmt.max, 1), float("nan"))
    return quantized(x, scale, fmt), scale
