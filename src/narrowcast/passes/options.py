"""`narrow`'s options, applied inside the body of one narrowed operation."""

from dataclasses import replace
from functools import lru_cache

from narrowcast.formats import Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.ir import (
    ARITHMETIC,
    Composite,
    Graph,
    Node,
    Source,
    make,
    math_mode,
    rewrite,
    with_subgraphs,
)
from narrowcast.library.blocks import round_to_blocks
from narrowcast.library.casts import cast
from narrowcast.library.core import convert, primitive, widen
from narrowcast.library.gradients import stop_gradient
from narrowcast.library.logic import where
from narrowcast.library.reductions import max_
from narrowcast.library.specials import isfinite
from narrowcast.passes.assign import Narrowing
from narrowcast.trace import Tracer
from narrowcast.trace.operation import inside_body

_PRODUCT_WORDS = ("matmul", "gemm", "dot", "inner", "einsum", "conv", "attention")


def is_product(source: Source) -> bool:
    """Whether a user would call it a matrix product. A resize only happens to use one."""
    return any(word in source.op.lower() for word in _PRODUCT_WORDS)


def with_options(composite: Composite, source: Source, narrowing: Narrowing) -> Composite:
    operands = narrowing.operands if is_product(source) else None
    if not (narrowing.accumulate or narrowing.saturate or operands):
        return composite
    return _rewritten(
        composite, replace(narrowing, keep=(), kept_ids=frozenset(), operands=operands)
    )


@lru_cache(maxsize=2048)
def _rewritten(composite: Composite, narrowing: Narrowing) -> Composite:
    def apply(graph: Graph) -> Graph:
        return rewrite(graph, rule)

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op == "call":
            return make("call", *inputs, composite=_rewritten(node["composite"], narrowing))
        is_sum = node.op == "dot" or (
            node.op != "scatter" and node.attributes.get("combine") == "add"
        )
        if is_sum and isinstance(node.dtype, Format):
            with inside_body(), math_mode(node.mode):
                return convert(_sum(node, list(map(Tracer, inputs)), narrowing), node.dtype).node
        if narrowing.saturate and node.dtype == narrowing.fmt and node.op in (*ARITHMETIC, "cast"):
            return make(node.op, *inputs, **{**node.attributes, "saturate": True})
        return with_subgraphs(node, inputs, apply)

    return replace(composite, body=apply(composite.body))


def _sum(node: Node, operands: list[Tracer], narrowing: Narrowing) -> Tracer:
    attributes = {**node.attributes, "accumulator": narrowing.accumulate or node.dtype}
    fmt = narrowing.operands
    if node.op != "dot" or fmt is None or not all(x.size for x in operands):
        return primitive(node.op, *operands, **attributes)
    a, b = operands
    if isinstance(fmt, BlockFormat):  # Blocks lie along the axis that is summed.
        return primitive(
            "dot", round_to_blocks(a, fmt, -1), round_to_blocks(b, fmt, -2), **attributes
        )
    (a, a_scale), (b, b_scale) = _scaled(a, fmt), _scaled(b, fmt)
    return widen(primitive("dot", a, b, **attributes)) * (a_scale * b_scale)


def _scaled(x: Tracer, fmt: Format) -> tuple[Tracer, Tracer]:
    """`x` in `fmt`, under the one scale that makes its largest magnitude the format's."""
    x = widen(x)
    peak = max_(abs(stop_gradient(x)))
    # An Inf makes the scale NaN, so that an overflow upstream is not clamped out of sight.
    scale = where(isfinite(peak), where(peak / fmt.max > 0, peak / fmt.max, 1), float("nan"))
    return cast(x / scale, fmt, saturate=True), scale
