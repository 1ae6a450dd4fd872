"""Rewrite a program so that each source operation rounds as a recipe says.

An operation is traced again for narrow operands, so it is exactly what the user would get by
calling it on narrow arrays. Values stay narrow until a wide operation or an output reads them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from narrowcast.formats import FLOAT16, FLOAT32, FLOAT64, DType, Format, is_same_type, widens
from narrowcast.formats.rounding import decode, encode
from narrowcast.ir import (
    Composite,
    Graph,
    Node,
    Rewritten,
    Source,
    Trait,
    constant,
    make,
    replay,
    results,
    with_subgraphs,
)
from narrowcast.ir.traits import only_moves
from narrowcast.trace import Tracer
from narrowcast.trace.operation import inside_body, resized
from narrowcast.trace.values import overflows
from narrowcast.transforms.precision.engines import BYTES_SETTING
from narrowcast.transforms.precision.options import in_kernel, quantized
from narrowcast.transforms.precision.packing import with_packed
from narrowcast.transforms.precision.recipe import Edge, Kernel, Precision, Recipe
from narrowcast.transforms.precision.widen import (
    is_narrow,
    is_quantizer,
    wide_type,
    widen,
    widened_call,
)


def narrow(graph: Graph, recipe: Recipe) -> Graph:
    """Its inputs and outputs keep their types."""
    if recipe.widens:
        return widen(graph)
    constants = recipe.constant_values(graph)

    def rule(node: Node, inputs: list[Node]) -> Rewritten:
        kernel = recipe.kernels.get(node.source.id) if node.source else None
        if precision := recipe.precision_of(node):
            is_constant = [x in constants for x in node.inputs]
            kernel = kernel and kernel.of_call(node, positions_of(is_constant))
            return narrowed_call(node, inputs, precision, is_constant, kernel)
        if node.op == "call" and node.source:
            if only_moves(node["composite"]):
                return retraced(node, inputs)
            if node.source.id in recipe.kept and is_narrow(node) and not is_quantizer(node):
                if not kernel:
                    return widened_call(node, inputs)
                node = retraced(node, [_cast(x, wide_type(x.dtype), None) for x in node.inputs])
        if kernel and (kernel := kernel.of_call(node)):
            return kernel_call(node, inputs, kernel)
        restored = _in_types_of(node.inputs, inputs)
        return with_subgraphs(node, restored, lambda inner: narrow(inner, recipe))

    outputs = replay(graph, graph.inputs, rule)
    return Graph(graph.inputs, tuple(_in_types_of(graph.outputs, outputs)))


def positions_of(flags: Sequence[bool]) -> list[int]:
    return [at for at, flag in enumerate(flags) if flag]


def narrowed_call(
    call: Node,
    inputs: Sequence[Node],
    precision: Precision,
    is_constant: Sequence[bool],
    kernel: Kernel | None = None,
) -> tuple[Node, ...]:
    """The results of one source operation, given operands that may be narrow or wide."""
    original: Composite = call["composite"]
    source, edges = call.source, precision.edges(call, is_constant)
    if precision.packed and only_moves(original):
        lookup = _packed(retraced(call, inputs)["composite"], precision)
        return results(make("call", *inputs, composite=lookup, source=source))
    if precision.weights:  # Rounding the rows gives the same bits, and copies no table.
        rows = results(retraced(call, inputs))
        return tuple(_clamped(x, precision.weights, source) for x in rows)
    if original.role == "cast" and original.body.outputs[0].dtype in (FLOAT32, FLOAT64):
        if kernel and kernel.joined and kernel.is_open:
            return (inputs[0],)
        return (_read(inputs[0], precision.edge(0, is_constant=is_constant[0]), source),)
    operands = list(inputs)
    for at in original.indices:
        operands[at] = _cast(inputs[at], call.inputs[at].dtype, source)
    for at, edge in edges.items():  # An operation rounds a Python number itself, or uses it whole.
        x = inputs[at]
        operands[at] = _clamped_number(x, edge.fmt) if original.weak[at] else _read(x, edge, source)
    if kernel:
        for at in kernel.joined - {at for at, edge in edges.items() if edge.scale is not None}:
            operands[at] = inputs[at]
        operands = _inside(call, operands, kernel, precision.fmt)
    composite = in_kernel(_packed(_traced_in(call, operands, kernel), precision), precision, kernel)
    values = results(make("call", *operands, composite=composite, source=source))
    if original.role == "cast" or (kernel and kernel.is_open):
        return values
    return tuple(
        _cast(x, precision.fmt, source, precision.saturate) if isinstance(x.dtype, Format) else x
        for x in values
    )


def kernel_call(call: Node, inputs: Sequence[Node], kernel: Kernel) -> tuple[Node, ...]:
    """The results of an operation that is as the program has it, as an engine runs it."""
    original: Composite = call["composite"]
    rounded = _in_types_of(call.inputs, list(inputs))
    operands = [inputs[at] if at in kernel.joined else x for at, x in enumerate(rounded)]
    if original.role == "cast" and kernel.joined and not is_quantizer(call):
        values = widened_call(call, operands)
    else:
        floats = (x.dtype for x in call.inputs if isinstance(x.dtype, Format))
        fmt = kernel.products.factors or next(floats, FLOAT32)
        operands = _inside(call, operands, kernel, FLOAT16)
        composite = in_kernel(_traced_in(call, operands, kernel), Precision(fmt), kernel)
        values = results(make("call", *operands, composite=composite, source=call.source))
    return values if kernel.is_open else tuple(_in_types_of(original.body.outputs, list(values)))


def _inside(call: Node, operands: list[Node], kernel: Kernel, fmt: Format) -> list[Node]:
    """The operands in float32, if the kernel works in that. Codes of a few bits stay codes."""
    composite: Composite = call["composite"]
    if Trait.READS_FORMAT in composite.traits and kernel.joined:
        return _in_types_of(call.inputs, operands)
    if Trait.READS_FORMAT in composite.traits or not (kernel.joined or kernel.is_open):
        return operands
    return [
        _cast(x, wide_type(x.dtype), call.source)
        if isinstance(x.dtype, Format) and not is_weak and (x.dtype == fmt or x.dtype.bits >= 16)
        else x
        for x, is_weak in zip(operands, composite.weak, strict=True)
    ]


def _traced_in(call: Node, operands: Sequence[Node], kernel: Kernel | None) -> Composite:
    composite: Composite = retraced(call, operands)["composite"]
    form = composite.form
    if kernel and kernel.products.ignores_bytes and form and BYTES_SETTING in dict(form.statics):
        form = form._replace(statics=tuple(x for x in form.statics if x[0] != BYTES_SETTING))
        changed = make("call", *operands, composite=replace(composite, form=form))
        composite = resized(changed, [x.shape for x in operands])["composite"]
    return composite


def _packed(composite: Composite, precision: Precision) -> Composite:
    fmt = precision.packed
    return with_packed(composite, fmt, precision.packed_operands) if fmt else composite


def _read(x: Node, edge: Edge, source: Source | None) -> Node:
    if edge.lifts:
        x = make("maximum", x, _like(x, edge.fmt.smallest_positive), source=source)
    if edge.clamps and not widens(x.dtype, edge.fmt):
        x = _clamped(x, edge.fmt, source)
    else:
        x = _cast(x, edge.fmt, source, edge.saturates)
    if edge.scale is None:
        return x
    assert isinstance(edge.codes, Format)
    with inside_body():
        codes = quantized(Tracer(x), edge.scale, edge.codes).node
    return _cast(_times(_cast(codes, FLOAT32, source), edge.scale, source), edge.fmt, source)


def _times(x: Node, factor: float, source: Source | None) -> Node:
    return make("multiply", x, _like(x, factor), source=source)


def _like(x: Node, value: float) -> Node:
    scalar = constant(encode(np.array(float(value)), x.dtype), x.dtype)
    return make("broadcast", scalar, shape=x.shape)


def retraced(call: Node, operands: Sequence[Node]) -> Node:
    """The same call, on operands that may have other types."""
    composite, dtypes = call["composite"], tuple(operand.dtype for operand in operands)
    if dtypes != tuple(x.dtype for x in call.inputs):
        composite = composite.retrace(dtypes)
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
    is_infinite = make("equal", make("absolute", x), _like(x, math.inf))
    return make("select", is_infinite, _cast(x, fmt, source), saturated, source=source)


def _clamped_number(number: Node, fmt: Format) -> Node:
    if number.op != "const":
        return number
    value = decode(number["value"].data, number.dtype).item()
    if not overflows(value, fmt):
        return number
    return constant(encode(np.array(math.copysign(fmt.max, value)), number.dtype), number.dtype)
