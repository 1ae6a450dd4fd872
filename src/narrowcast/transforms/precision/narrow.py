"""Rewrite a program so that each assigned source operation works in its format.

An operation is traced again for narrow operands, so it is exactly what the user would get by
calling it on narrow arrays. Values stay narrow until a wide operation or an output reads them.
"""

import math

import numpy as np

from narrowcast.formats import FLOAT32, FLOAT64, DType, Format, is_same_type, widens
from narrowcast.formats.rounding import decode, encode
from narrowcast.ir import (
    Composite,
    Graph,
    Node,
    Rewritten,
    Source,
    constant,
    make,
    replay,
    results,
    with_subgraphs,
)
from narrowcast.ir.traits import rounds_number
from narrowcast.trace.values import overflows
from narrowcast.transforms.precision.assign import Assignment, Narrowing
from narrowcast.transforms.precision.options import with_options
from narrowcast.transforms.precision.widen import is_narrow, is_quantizer, widen, widened_call


def narrow(graph: Graph, assignment: Assignment, narrowing: Narrowing) -> Graph:
    """`graph` with the assigned operations narrowed. Its inputs and outputs keep their types."""
    if narrowing.widens:
        return widen(graph)
    constants = constant_values(graph, assignment)

    def rule(node: Node, inputs: list[Node]) -> Rewritten:
        if node.op == "call" and node.source:
            fmt = assignment.formats.get(node.source.id)
            if only_moves(node["composite"]):
                return _call(node, _retraced(node, inputs), inputs)
            if fmt and not (inputs and all(node["composite"].weak)):
                return narrowed_call(node, inputs, fmt)
            if node.source.id in assignment.kept and is_narrow(node) and not is_quantizer(node):
                return widened_call(node, inputs)
        restored = _in_types_of(node.inputs, inputs)
        return with_subgraphs(node, restored, lambda inner: narrow(inner, assignment, narrowing))

    def narrowed_call(call: Node, inputs: list[Node], fmt: Format) -> Rewritten:
        original: Composite = call["composite"]

        def rounded(x: Node, is_constant: bool = False) -> Node:
            if is_constant and not widens(x.dtype, fmt):
                return _clamped(x, fmt, call.source)
            return _cast(x, fmt, call.source, narrowing.saturate)

        outputs = original.body.outputs
        if original.role == "cast" and outputs[0].dtype in (FLOAT32, FLOAT64):
            return (rounded(inputs[0], call.inputs[0] in constants),)
        operands = []
        for at, (old, new) in enumerate(zip(call.inputs, inputs, strict=True)):
            if at in original.indices:
                new = _cast(new, old.dtype, call.source)
            elif original.weak[at]:  # The operation rounds it, or uses its exact value.
                new = _clamped_number(new, fmt) if rounds_number(original, at) else new
            elif isinstance(new.dtype, Format):
                new = rounded(new, old in constants)
            operands.append(new)
        composite = with_options(_retraced(call, operands), narrowing)
        values = results(_call(call, composite, operands))
        if original.role == "cast":
            return values
        return tuple(rounded(x) if isinstance(x.dtype, Format) else x for x in values)

    outputs = replay(graph, graph.inputs, rule)
    return Graph(graph.inputs, tuple(_in_types_of(graph.outputs, outputs)))


def only_moves(composite: Composite) -> bool:
    """A Python number among the data has to be rounded, so that is not only moving."""
    numbers = (weak for at, weak in enumerate(composite.weak) if at not in composite.indices)
    return composite.role == "move" and not any(numbers)


def constant_values(graph: Graph, assignment: Assignment) -> set[Node]:
    """The nodes whose elements come from constants, though inputs may choose among them."""
    constants: set[Node] = set()
    for node in graph.nodes:
        if node.op == "call" and node.source:
            composite = node["composite"]
            data = [x for at, x in enumerate(node.inputs) if at not in composite.indices]
            moves_constants = composite.role == "move" and data and constants.issuperset(data)
            if moves_constants or node.source.id in assignment.constants:
                constants.add(node)
        elif node.op == "const":
            if isinstance(node.dtype, Format):  # An integer may have come from a shape.
                constants.add(node)
        elif node.op == "result" and node.inputs[0] in constants:
            constants.add(node)
    return constants


def _retraced(call: Node, operands: list[Node]) -> Composite:
    composite: Composite = call["composite"]
    dtypes = tuple(operand.dtype for operand in operands)
    return composite if dtypes == tuple(x.dtype for x in call.inputs) else composite.retrace(dtypes)


def _call(call: Node, composite: Composite, operands: list[Node]) -> Node:
    return make("call", *operands, composite=composite, source=call.source)


def _in_types_of(originals: tuple[Node, ...], values: list[Node]) -> list[Node]:
    return [_cast(new, old.dtype, new.source) for old, new in zip(originals, values, strict=True)]


def _cast(x: Node, dtype: DType, source: Source | None, saturate: bool = False) -> Node:
    if is_same_type(x.dtype, dtype):
        return x
    return make("cast", x, dtype=dtype, source=source, **({"saturate": True} if saturate else {}))


def _clamped(x: Node, fmt: Format, source: Source | None) -> Node:
    """A constant in `fmt`, clamped if it would overflow. An Inf that `fmt` holds stays."""
    saturated = _cast(x, fmt, source, saturate=True)
    if not (fmt.has_inf and isinstance(x.dtype, Format) and x.dtype.has_inf):
        return saturated
    infinity = constant(encode(np.array(np.inf), x.dtype), x.dtype)
    is_infinite = make("equal", make("absolute", x), make("broadcast", infinity, shape=x.shape))
    return make("select", is_infinite, _cast(x, fmt, source), saturated, source=source)


def _clamped_number(number: Node, fmt: Format) -> Node:
    if number.op != "const":
        return number
    value = decode(number["value"].data, number.dtype).item()
    if not overflows(value, fmt):
        return number
    return constant(encode(np.array(math.copysign(fmt.max, value)), number.dtype), number.dtype)
