"""Import a model for given input shapes.

Each node becomes one `call` with the node as its source. Integer arithmetic on shapes is folded
on the way, and float arithmetic never is, so that `narrow` still finds all of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats import Format
from narrowcast.formats.rounding import decode
from narrowcast.importer.source_graph import SourceGraph, SourceNode
from narrowcast.ir import Graph, Node, TensorType, constant, placeholder
from narrowcast.passes.inline import inline
from narrowcast.reference import interpret
from narrowcast.trace import Operation, Tracer, lift

_FOLD_LIMIT = 64


def bind(model: SourceGraph, types: Mapping[str, TensorType], outputs: Sequence[str]) -> Graph:
    """The graph from the inputs in `types`, in that order, to the values named in `outputs`."""
    inputs = {name: placeholder(*declared) for name, declared in types.items()}
    values = model.constants | inputs
    for node in _needed(model.nodes, outputs):
        results = _import_node(node, values)
        if any(node.outputs[len(results) :]):
            raise UnsupportedError(f"{node.source}: only {len(results)} outputs are supported")
        values.update(zip(node.outputs, map(_folded, results), strict=False))
    if unknown := [name for name in outputs if name not in values]:
        raise ArgumentError(f"expected names of values, such as {model.outputs}; got {unknown}")
    return Graph(tuple(inputs.values()), tuple(values[name] for name in outputs))


def _needed(nodes: Sequence[SourceNode], outputs: Sequence[str]) -> list[SourceNode]:
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(name for _, name in node.inputs)
            needed.append(node)
    return needed[::-1]


def _import_node(node: SourceNode, values: Mapping[str, Node]) -> list[Node]:
    operation, arguments = node.operation, dict(node.attributes)
    numbers = {}
    for parameter, name in node.inputs:
        value = values[name]
        takes_number = "float" in str(operation.parameters[parameter].annotation)
        if parameter in operation.sequences:
            arguments.setdefault(parameter, []).append(Tracer(value))
        elif parameter not in operation.operands:
            arguments[parameter] = _known_value(value, name, node)
        elif takes_number and value.op == "const" and not value.shape:
            numbers[parameter] = _known_value(value, name, node)
        else:
            arguments[parameter] = Tracer(value)
    form, operands = operation.bind((), arguments)
    form = form._replace(statics=(*form.statics, *numbers.items()))
    if operation.sizes:
        measure = Operation(operation.sizes, name=operation.name)
        measured = form._replace(operation=measure).record(list(map(lift, operands)), node.source)
        sizes = tuple(_known_value(measured.node, "sizes", node))
        form = form._replace(statics=(*form.statics, ("sizes", sizes)))
    operands = list(map(lift, operands))
    results = form.record(operands, node.source)
    return [x.node for x in (results if isinstance(results, tuple) else [results])]


def _known_value(value: Node, name: str, reader: SourceNode) -> Any:
    """A value that an operator needs now, found by running the graph so far."""
    graph = Graph((), (value,))
    if value.op != "const" and any(node.op == "input" for node in graph.nodes):
        raise UnsupportedError(
            f"{reader.source}: expected {name!r} to follow from constants and shapes; "
            "it depends on the values of the inputs"
        )
    data = value["value"].data if value.op == "const" else interpret(inline(graph), [])[0]
    return decode(data, value.dtype).tolist()


def _folded(result: Node) -> Node:
    """A small integer result as a constant, if it depends on no input's values."""
    if isinstance(result.dtype, Format) or result.size > _FOLD_LIMIT:
        return result
    call = result.inputs[0]
    inner: Node = call["composite"].body.outputs[result["index"]]
    if inner.op == "const":
        return inner
    if all(operand.op == "const" for operand in call.inputs):
        return constant(interpret(inline(Graph((), (result,))), [])[0], result.dtype)
    return result
