"""Write a narrowed model as an ONNX model.

The writer reads the same assignment of formats as the compiler, so the file, run as it is, gives
the bits of the narrowed model. `operations` and `element_types` read the model, `legality` says
what a file can hold, `plan` chooses each value's type, and `emission` writes the nodes.
"""

from collections.abc import Container, Hashable, Mapping, Set

from narrowcast.analysis.writer.assembly import assemble
from narrowcast.analysis.writer.legality import check_writable, unwritable_ids
from narrowcast.analysis.writer.operations import Program
from narrowcast.analysis.writer.plan import Plan
from narrowcast.analysis.writer.repairs import SCALE, read_exactly, scalable_ids
from narrowcast.analysis.writer.storage import temporary_storage
from narrowcast.analysis.writer.widening import Widener, has_halves
from narrowcast.api.model import Model
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats import Format
from narrowcast.passes.assign import Narrowing

__all__ = [
    "SCALE",
    "check_writable",
    "computing_ids",
    "quantized_ids",
    "quantized_values",
    "read_exactly",
    "scalable",
    "unwritable",
    "widened",
    "write",
]


def write(
    model: Model,
    narrowing: Narrowing,
    *,
    scales: Mapping[str, float] | None = None,
    scaled: Set[int] = frozenset(),
    exact: Container[Hashable] | None = None,
) -> Model:
    """`model` as `narrowing` narrows it. Nodes that no output needs, and `value_info`, are dropped.

    `scales` has the size of one unit of `narrowing.operands` for each of `quantized_values`. The
    compiler finds its scales anew for each input, so with `operands` the bits differ from its.

    `scaled` has the source ids of the MatMuls that work at `1 / SCALE` of their size, if they are
    narrow. Given `exact`, every table that only `Gather` reads and that is not among those values
    is stored narrow, whatever reads its rows.
    """
    check_writable(narrowing)
    plan, scales = Plan(_program(model), narrowing, scaled, exact), scales or {}
    if missing := [name for name in plan.calibrated if name not in scales]:
        raise ArgumentError(f"expected a scale for each operand; got none for {missing[0]!r}")
    with temporary_storage() as storage:
        return Model(storage.source(assemble(plan, scales, storage)), model.device)


def widened(model: Model) -> Model:
    """`model` with float32 for f16 and bf16, or itself if it has neither.

    Its nodes keep their names, but not their source ids. Its inputs and outputs keep their types,
    and so do `BitCast` and the operators that quantize.
    """
    if not has_halves(program := _program(model)):
        return model
    with temporary_storage() as storage:
        return Model(storage.source(Widener(program, storage).model()), model.device)


def unwritable(model: Model, fmt: Format) -> frozenset[int]:
    """The source operations that a file cannot have in `fmt`, and so must be kept."""
    return unwritable_ids(_program(model), fmt)


def scalable(model: Model, narrowing: Narrowing, wide: Set[int]) -> set[int]:
    """The MatMuls among the `wide` operations that could be `scaled` instead, if they fit then."""
    if narrowing.operands:  # A runtime looks for its dequantized operands right beside it.
        return set()
    return scalable_ids(_program(model), narrowing.fmt, wide)


def computing_ids(model: Model) -> set[int]:
    """The source operations that compute with floats, and do not just move or cast them."""
    program = _program(model)
    return {x.id for x in program.operations if x.role == "compute" and program.has_floats(x)}


def quantized_values(model: Model, narrowing: Narrowing) -> list[str]:
    """The values that need a calibrated scale for `narrowing.operands`."""
    return Plan(_program(model), narrowing).calibrated


def quantized_ids(model: Model, narrowing: Narrowing) -> set[int]:
    """The products whose factors the file has in `narrowing.operands`."""
    return Plan(_program(model), narrowing).quantized_ids


def _program(model: Model) -> Program:
    if model.narrowings:
        raise UnsupportedError("expected a model as it was loaded; got a narrowed one")
    return Program(model.source)
