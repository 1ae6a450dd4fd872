"""Import a node that has a registered operator, as one `call` with the node as its source.

Integer arithmetic on shapes is folded on the way, and float arithmetic never is, so that `narrow`
still finds all of it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.errors import UnsupportedError
from narrowcast.formats import Format
from narrowcast.frontends.onnx.read.binding import Binder, evaluated, tensor
from narrowcast.frontends.onnx.read.nodes import ABSENT, Name, SourceNode, SourceValue, numbers
from narrowcast.frontends.onnx.read.registry import Operator, Structural
from narrowcast.ir import Node, Source
from narrowcast.ir.sizes import has_sizes
from narrowcast.trace import Form, Tracer, lift
from narrowcast.transforms.size_values import is_size_tensor, size_tensor, values_of

FOLD_LIMIT = 64
"""Integer results of up to this many elements may be shapes, and are folded."""


def operator_node(
    operator: Operator | Structural,
    source: Source,
    inputs: tuple[Name, ...],
    outputs: tuple[Name, ...],
    attributes: Mapping[str, Any],
) -> SourceNode:
    if isinstance(operator, Structural):
        direct = partial(_structure, operator)
        return SourceNode(source, direct, inputs, outputs, attributes, operator.positions)
    source, parameters = source._replace(traits=operator.traits), list(operator.positional)
    if parameters and parameters[-1] in operator.sequences:
        parameters += parameters[-1:] * len(inputs)
    if any(inputs[len(parameters) :]):
        raise UnsupportedError(f"{source}: expected {parameters}; got {len(inputs)} inputs")
    facts = {"output_count": len(outputs), "node_name": source.name}
    arguments = {name: fact for name, fact in facts.items() if name in operator.parameters}
    for name, value in attributes.items():
        if isinstance(value, Node):
            value = Tracer(value) if name in operator.operands else numbers(value)
        arguments[name] = value
    is_data = operator.operands - operator.indices
    positions = frozenset(at for at, name in enumerate(parameters) if name not in is_data)
    indices = frozenset(at for at, name in enumerate(parameters) if name in operator.indices)
    run = partial(_call, operator, parameters)
    return SourceNode(source, run, inputs, outputs, arguments, positions, indices)


def _structure(
    operator: Structural, binder: Binder, node: SourceNode
) -> Sequence[SourceValue] | None:
    return operator.function(binder, *binder.read(node.inputs), **node.attributes)


def _call(
    operator: Operator, parameters: list[str], binder: Binder, node: SourceNode
) -> Sequence[SourceValue]:
    values = binder.read(node.inputs)
    if operator.name == "Identity" and not isinstance(values[0], Node):
        return values
    triples = zip(parameters, node.inputs, values, strict=False)
    given = [(parameter, tensor(value)) for parameter, name, value in triples if name != ABSENT]
    arguments, scalars, statics = dict(node.attributes), {}, {}
    if "input_types" in operator.parameters:
        arguments["input_types"] = [x.dtype if isinstance(x, Node) else None for x in values]
    for parameter, value in given:
        if parameter in operator.sequences:
            arguments.setdefault(parameter, []).append(Tracer(value))
        elif parameter not in operator.operands:
            statics[parameter] = value
        elif parameter in operator.numbers and not value.shape and is_size_tensor(value):
            scalars[parameter] = numbers(evaluated(value))
        else:
            arguments[parameter] = Tracer(value)
    arguments.update(zip(statics, binder.sizes(*statics.values()), strict=True))
    # A Dropout that is not training reads no counters, so that its model needs no seed.
    if node.counters and np.any(arguments.get("training_mode", True)):
        arguments["counters"] = [Tracer(tensor(x)) for x in binder.read(node.counters)]
    form, operands = operator.bind((), arguments)
    form, operands = _with(form, **scalars), list(map(lift, operands))
    if operator.sizes:
        measure = form._replace(operation=operator.sizes)
        (sizes,) = binder.sizes(binder.posed(lambda: measure.record(operands, node.source).node))
        form = _with(form, sizes=tuple(sizes))
    return recorded(form, operands, node.source)


def _with(form: Form, **statics: Any) -> Form:
    return form._replace(statics=(*form.statics, *statics.items())) if statics else form


def recorded(form: Form, operands: Sequence[Tracer], source: Source) -> list[Node]:
    results = form.record(operands, source)
    return [_folded(lift(x).node) for x in (results if isinstance(results, tuple) else [results])]


def _folded(result: Node) -> Node:
    """A small integer result as a constant or as sizes, if it depends on no input's values."""
    if isinstance(result.dtype, Format) or has_sizes(result.shape) or result.size > FOLD_LIMIT:
        return result
    if result.op != "result" or result.inputs[0].op != "call":
        return result  # Inside a function there are no calls, and shapes are found on demand.
    call = result.inputs[0]
    inner: Node = call["composite"].body.outputs[result["index"]]
    if is_size_tensor(inner):
        return inner if inner.op == "const" else size_tensor(values_of(inner), inner.dtype)
    if all(map(is_size_tensor, call.inputs)):
        return size_tensor(values_of(result), result.dtype)
    return result
