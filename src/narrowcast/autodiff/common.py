"""What forward and reverse mode share: the types of derivatives, and replaying nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from narrowcast.autodiff.rules import PRIMITIVES, Derivative
from narrowcast.errors import UnsupportedError
from narrowcast.formats import DType, Format, kind, promote, wide
from narrowcast.ir import BUNDLES, Composite, Node, placeholder, results
from narrowcast.library.core import broadcast, common_float, convert, full
from narrowcast.library.elementary import powers
from narrowcast.trace import Operation, Tracer
from narrowcast.trace.context import in_body
from narrowcast.trace.operation import new_source

Changes = Sequence[Tracer | None]
"""Tangents or cotangents. None is a zero that is never computed with, so it cannot make a NaN."""


def gradient_type(dtype: DType) -> DType:
    """The type in which the derivative of a value is kept until it is returned.

    It is the value's own for the results of source operations. Inside an operation, and in formats
    under 16 bits, it is wide.
    """
    is_rounded = isinstance(dtype, Format) and dtype.bits >= 16 and not in_body.get()
    return dtype if is_rounded else wide(dtype)


def zeros_like(x: Tracer | Node) -> Tracer:
    return full(x.shape, 0, wide(x.dtype))


def or_zeros(changes: Changes, values: Sequence[Tracer]) -> list[Tracer]:
    pairs = zip(changes, values, strict=True)
    return [zeros_like(x) if g is None else convert(g, wide(x.dtype)) for g, x in pairs]


def chosen(changes: Changes, values: Sequence[Tracer], wanted: Sequence[bool]) -> list[Tracer]:
    """The wanted changes, wide, with zeros for those that are absent."""
    triples = zip(changes, values, wanted, strict=True)
    return [or_zeros([g], [x])[0] for g, x, flag in triples if flag]


def spread(changes: Sequence[Tracer], present: Sequence[bool]) -> Changes:
    """The inverse of `chosen`."""
    remaining = iter(changes)
    return [next(remaining) if flag else None for flag in present]


def slot(value: Node) -> tuple[Node, int]:
    """The node that computes `value`, and which of its results that is."""
    return (value.inputs[0], value["index"]) if value.op == "result" else (value, 0)


class Step:
    """A node as a static argument. Calls of one composite are equal, and share their derivative."""

    def __init__(self, node: Node) -> None:
        # Cut off from its graph, so that the cache of traced operations keeps no weights alive.
        self.node = replace(node, inputs=tuple(placeholder(*x.type) for x in node.inputs))
        self._key = node.key(tuple(x.type for x in node.inputs))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._key == other._key

    def in_own_types(self, operands: Sequence[Tracer]) -> list[Tracer]:
        """`narrow` may have traced the derivative again, for narrow operands."""
        return [convert(x, old.dtype) for x, old in zip(operands, self.node.inputs, strict=True)]


def reapply(node: Node, operands: Sequence[Tracer]) -> list[Tracer]:
    """The results of `node` on other operands of the same types."""
    if node.op == "const":
        return [Tracer(node)]
    new = replace(node, inputs=tuple(operand.node for operand in operands))
    return [Tracer(x) for x in (results(new) if new.op in BUNDLES else [new])]


def record(operation: Operation[Any], origin: Node, *args: Any) -> Any:
    """Call `operation` as the derivative of `origin`, under that one's name and line."""
    form, operands = operation.bind(args, {})
    if in_body.get() or not origin.source:
        return form.record(operands)
    source = new_source(f"{operation.name} of {origin.source.op}")
    return form.record(operands, source._replace(name=origin.source.name))


def derivative_of(node: Node) -> Any:
    """The rule of a call or of an elementwise primitive, if it has one."""
    if node.op == "call":
        form = node["composite"].form
        return form and form.operation.derivative
    return [PRIMITIVES[node.op][: len(node.inputs)]] if node.op in PRIMITIVES else None


def partials(node: Node, operands: Sequence[Tracer]) -> Callable[[int, int, Tracer], Tracer]:
    """A function that multiplies by the derivative of one result by one operand.

    The operands are rounded as the operation rounds them, then widened and broadcast.
    """
    derivative: Derivative = derivative_of(node)
    statics = {}
    if node.op == "call":
        operands, statics = (
            _as_rounded(node["composite"], operands),
            dict(node["composite"].form.statics),
        )
    work = promote(*(x.dtype.wide for x in operands if isinstance(x.dtype, Format)))
    values = broadcast(*(convert(x, work) if kind(x.dtype) == "f" else x for x in operands))

    def multiply(result: int, position: int, g: Tracer) -> Tracer:
        rule = derivative[result][position]
        assert rule is not None
        g = convert(g, promote(work, wide(g.dtype)))
        return rule(broadcast(g, values[0])[0], *values, **statics)

    return multiply


def _as_rounded(composite: Composite, operands: Sequence[Tracer]) -> list[Tracer]:
    """Python numbers and integers take their partner's format before an operation sees them."""
    operands = [Tracer(x.node, weak) for x, weak in zip(operands, composite.weak, strict=True)]
    fmt = common_float(*(x for at, x in enumerate(operands) if at not in composite.indices))
    if composite.form.operation is powers.traced_power:
        return [
            convert(operands[0], fmt),
            convert(powers.exponent_value(operands[1], fmt), fmt.wide),
        ]
    return [x if at in composite.indices else convert(x, fmt) for at, x in enumerate(operands)]


def refuse_bits(node: Node, active: Sequence[bool]) -> None:
    """A float that is made from the bits of one being differentiated has no derivative to give."""
    pairs = zip(node.inputs, active, strict=True)
    if node.op == "bitcast" or any(flag and kind(x.dtype) != "f" for x, flag in pairs):
        raise UnsupportedError(
            "expected an operation with a derivative; got one that makes a float from the bits or "
            "integer codes of another. Use custom_vjp to give it one, or stop_gradient"
        )
