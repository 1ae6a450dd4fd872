"""Where two repairs apply that cost less than keeping a node wide. The plan makes them.

A product that comes near overflow can work at a smaller scale: one factor is divided by a power of
two, and the result is multiplied back once it is wide. That changes no bits, apart from those of
values next to the subnormals.

A lookup table can be stored narrow though a wide node reads its rows. If that node is wide only for
the size of its results, it has no need of their last bits, and a table can be half of a model.
"""

from collections.abc import Container, Hashable, Set

from narrowcast.formats import Format
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.read.source_graph import SourceGraph
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.operations import SMALL, Operation, Program

SCALE = 4


def can_be_scaled(program: Program, operation: Operation, fmt: Format) -> bool:
    """Its own type must be a wider one, in which the scale is taken back."""
    is_product = operation.proto.op_type == "MatMul" and bool(program.floats(operation.results))
    return is_product and program.types.element(operation.results[0]) != fmt


def scalable_ids(program: Program, fmt: Format, wide: Set[int]) -> set[int]:
    """Those of the `wide` operations that can be scaled, and whose results only wide ones read."""
    read_narrow = {name for scope in program.main.nested() for name in scope.body.outputs}
    for operation in program.operations:
        # A cast that is kept only moves data, and another product may itself be scaled.
        is_wide = operation.id in wide and operation.role == "compute"
        if not operation.reads_only_shape and (not is_wide or operation.proto.op_type == "MatMul"):
            read_narrow.update(operation.node.inputs)
    return {
        x.id
        for x in program.operations
        if x.id in wide and can_be_scaled(program, x, fmt) and read_narrow.isdisjoint(x.results)
    }


def read_exactly(source: SourceGraph, rounding: Container[int], exact: Set[int]) -> set[Hashable]:
    """The values that reach an output, a position or an `exact` operation with no `rounding`."""
    values = set(source.outline.outputs)
    for step in reversed(source.outline.steps):
        id_ = step.source.id if step.source else -1
        if id_ in exact or (id_ not in rounding and not values.isdisjoint(step.results)):
            values.update(step.data)
        values.update(step.positions)
    return values


def lookup_tables(
    program: Program, constants: Constants, fmt: Format, exact: Container[Hashable]
) -> set[Name]:
    """The weights that only `Gather` reads, that need not be `exact`, and that `fmt` can hold."""
    lookups = {x for x in program.operations if x.proto.op_type == "Gather"}
    tables = {x.node.inputs[0] for x in lookups} & program.literals.keys()
    tables.difference_update(
        *(x.node.inputs for x in program.operations if x not in lookups and not x.reads_only_shape),
        *(scope.body.outputs for scope in program.main.nested()),
        program.settings,
    )
    return {
        name
        for name in program.floats(list(tables))
        if name not in exact
        and program.literals[name].size > SMALL
        and fmt.smallest_normal <= constants.extremes(name).largest <= fmt.max
    }
