"""Applying the table of elementwise derivatives to a node's operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from narrowcast.formats import Format, kind, promote, wide
from narrowcast.ir import Composite, Node
from narrowcast.ops.core import broadcast, common_float, convert, exact_format
from narrowcast.ops.elementary import powers
from narrowcast.trace import Tracer
from narrowcast.transforms.autodiff.changes import Changes, total
from narrowcast.transforms.autodiff.rules import OPERATIONS, PRIMITIVES, Partials


def derivative_of(node: Node) -> Partials | None:
    """The rule of a call or of an elementwise primitive, if it has one."""
    if node.op != "call":
        return [PRIMITIVES[node.op][: len(node.inputs)]] if node.op in PRIMITIVES else None
    form = node["composite"].form
    return OPERATIONS[form.operation] if form and form.operation.own_derivative else None


class Jacobian:
    """The partial derivatives of an elementwise node, at its rounded operands."""

    def __init__(self, node: Node, derivative: Partials, operands: Sequence[Tracer]) -> None:
        self._derivative = derivative
        self._statics: dict[str, Any] = {}
        if node.op == "call":
            operands = _as_rounded(node["composite"], operands)
            self._statics = dict(node["composite"].form.statics)
        self._work = promote(*(x.dtype.wide for x in operands if isinstance(x.dtype, Format)))
        self._values = broadcast(
            *(convert(x, self._work) if kind(x.dtype) == "f" else x for x in operands)
        )

    def tangent(self, result: int, tangents: Changes) -> Tracer:
        return self._combine(self._derivative[result], tangents)

    def cotangent(self, position: int, cotangents: Changes) -> Tracer:
        """In the shape of the results, to which the operand was broadcast."""
        return self._combine([row[position] for row in self._derivative], cotangents)

    def _combine(self, partials: Sequence[Any], changes: Changes) -> Tracer:
        terms = []
        for multiply, g in zip(partials, changes, strict=True):
            if multiply and g is not None:
                g = convert(g, promote(self._work, wide(g.dtype)))
                g = broadcast(g, self._values[0])[0]
                terms.append(multiply(g, *self._values, **self._statics))
        return total(terms)


def _as_rounded(composite: Composite, operands: Sequence[Tracer]) -> list[Tracer]:
    """Python numbers take their partner's format before an operation sees them. Integers do not."""
    operands = [Tracer(x.node, weak) for x, weak in zip(operands, composite.weak, strict=True)]
    fmt = common_float(*(x for at, x in enumerate(operands) if at not in composite.indices))

    def entered(x: Tracer) -> Tracer:
        return convert(x, exact_format(fmt, x))

    if composite.form.operation is powers.traced_power:  # Whole exponents are not rounded.
        base, exponent = operands
        return [entered(base), convert(powers.exponent_value(exponent, fmt), fmt.wide)]
    return [x if at in composite.indices else entered(x) for at, x in enumerate(operands)]
