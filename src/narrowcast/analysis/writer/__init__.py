"""Write a narrowed model as an ONNX file.

The writer reads the same assignment of formats as the compiler, so the file, run as it is, gives
the bits of the narrowed model. `operations` and `element_types` read the model, `legality` says
what a file can hold, `plan` chooses each value's type, and `emission` writes the nodes.
"""

from collections.abc import Mapping

import onnx

from narrowcast.analysis.writer.assembly import assemble
from narrowcast.analysis.writer.legality import check_writable, unwritable_ids
from narrowcast.analysis.writer.operations import Program
from narrowcast.analysis.writer.plan import Plan
from narrowcast.api.model import Model
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats import Format
from narrowcast.passes.assign import Narrowing

__all__ = ["check_writable", "quantized_values", "unwritable", "write"]


def write(
    model: Model, narrowing: Narrowing, scales: Mapping[str, float] | None = None
) -> onnx.ModelProto:
    """`model` as `narrowing` narrows it, with all its weights inside.

    An initialiser that is also an input stays one only if it is small; a weight becomes a constant,
    so that it can be stored narrow. Nodes that no output needs, and `value_info`, are dropped.

    `scales` has the size of one unit of `narrowing.operands` for each of `quantized_values`. The
    compiler finds its scales anew for each input, so with `operands` the bits differ from its.
    """
    plan, scales = _plan(model, narrowing), scales or {}
    if missing := [name for name in plan.calibrated if name not in scales]:
        raise ArgumentError(f"expected a scale for each operand; got none for {missing[0]!r}")
    return assemble(plan, scales)


def unwritable(model: Model, fmt: Format) -> frozenset[int]:
    """The source operations that a file cannot have in `fmt`, and so must be kept."""
    return unwritable_ids(Program(model.source), fmt)


def quantized_values(model: Model, narrowing: Narrowing) -> list[str]:
    """The values that need a calibrated scale for `narrowing.operands`."""
    return _plan(model, narrowing).calibrated


def _plan(model: Model, narrowing: Narrowing) -> Plan:
    check_writable(narrowing)
    if model.narrowings:
        raise UnsupportedError("expected a model as it was loaded; got a narrowed one")
    return Plan(Program(model.source), narrowing)
