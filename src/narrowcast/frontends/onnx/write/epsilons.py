"""Find the tiny constants that keep a value away from zero, and so must not round to it.

One is an epsilon if it is added to a value, is its floor or stands in for it, and the result goes
on to be a divisor, or under a root or a logarithm. Any other tiny constant rounds like the rest.
"""

from narrowcast.formats import Format
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph, ProtoNode

_SUMS = ("Add", "Sum")


def epsilons_of(
    original: ProtoGraph, constants: Constants, operation: ProtoNode, fmt: Format
) -> frozenset[int]:
    """The inputs of a node that are epsilons, and are too small for `fmt`."""
    places = range(len(operation.node.inputs))
    return frozenset(at for at in places if _is_epsilon(original, constants, operation, at, fmt))


def _is_epsilon(
    original: ProtoGraph, constants: Constants, operation: ProtoNode, at: int, fmt: Format
) -> bool:
    op, name = operation.proto.op_type, operation.node.inputs[at]
    if op not in (*_SUMS, "Max", "Where") and (op, at) != ("Clip", 1):
        return False
    if name not in constants.tables or not original.floats([name]):
        return False
    found = constants.extremes(name)
    is_tiny = 0 < found.least <= found.largest < fmt.smallest_positive and not found.has_infinity
    return is_tiny and must_not_be_zero(original, constants, operation)


def is_added_epsilon(original: ProtoGraph, constants: Constants, operation: ProtoNode) -> bool:
    """Whether a constant that a node reads is an epsilon, of any size, that it adds to a value."""
    return operation.proto.op_type in _SUMS and must_not_be_zero(original, constants, operation)


def must_not_be_zero(original: ProtoGraph, constants: Constants, operation: ProtoNode) -> bool:
    """Whether a node's result reaches one that has a pole or a cusp at zero."""
    pending, seen = [operation], {operation}
    while pending:
        writer = pending.pop()
        for reader in original.readers(writer):
            if _guarded_input(constants, reader) in writer.results:
                return True
            if reader not in seen and _hands_on(constants, reader):
                seen.add(reader)
                pending.append(reader)
    return False


def _guarded_input(constants: Constants, operation: ProtoNode) -> Name | None:
    match operation.proto.op_type, operation.node.inputs:
        case ("Sqrt" | "Reciprocal" | "Log", [x]) | ("Div", [_, x]):
            return x
        case "Pow", [x, exponent] if exponent in constants.origins:
            return x if (constants.value(exponent) < 1).any() else None
    return None


def _hands_on(constants: Constants, operation: ProtoNode) -> bool:
    op = operation.proto.op_type
    scales = op == "Mul" and not constants.origins.keys().isdisjoint(operation.data)
    return scales or op in _SUMS or operation.role in ("move", "cast")
