"""Find the tiny constants that keep a value away from zero, and so must not round to it.

One is an epsilon if it is added to a value, is its floor or stands in for it, and the result goes
on to be a divisor, or under a root or a logarithm. Any other tiny constant rounds like the rest.
"""

from narrowcast.formats import Format
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.operations import Operation, Program

_SUMS = ("Add", "Sum")


def is_epsilon(
    program: Program, constants: Constants, operation: Operation, at: int, fmt: Format
) -> bool:
    """Whether an input of a node is one, and is too small for `fmt`."""
    op, name = operation.proto.op_type, operation.node.inputs[at]
    if op not in (*_SUMS, "Max", "Where") and (op, at) != ("Clip", 1):
        return False
    if name not in constants.tables or not program.floats([name]):
        return False
    found = constants.extremes(name)
    is_tiny = 0 < found.least <= found.largest < fmt.smallest_positive and not found.has_infinity
    return is_tiny and must_not_be_zero(program, constants, operation)


def must_not_be_zero(program: Program, constants: Constants, operation: Operation) -> bool:
    """Whether a node's result reaches one that has a pole or a cusp at zero."""
    pending, seen = [operation], {operation}
    while pending:
        writer = pending.pop()
        for reader in program.readers(writer):
            if _guarded_input(constants, reader) in writer.results:
                return True
            if reader not in seen and _hands_on(constants, reader):
                seen.add(reader)
                pending.append(reader)
    return False


def _guarded_input(constants: Constants, operation: Operation) -> Name | None:
    match operation.proto.op_type, operation.node.inputs:
        case ("Sqrt" | "Reciprocal" | "Log", [x]) | ("Div", [_, x]):
            return x
        case "Pow", [x, exponent] if exponent in constants.origins:
            return x if (constants.value(exponent) < 1).any() else None
    return None


def _hands_on(constants: Constants, operation: Operation) -> bool:
    op = operation.proto.op_type
    scales = op == "Mul" and not constants.origins.keys().isdisjoint(operation.data)
    return scales or op in _SUMS or operation.role in ("move", "cast")
