"""Write a narrowed model as an ONNX model.

The writer reads the same assignment of formats as the compiler, so the file, run as it is, gives
the bits of the narrowed model, unless an epsilon had to be kept from zero. `operations` and
`element_types` read the model, `legality` says what a file can hold and `engines` take, `plan`
chooses each value's type, `emission` writes the nodes, and `storage` the weights.
"""

from collections.abc import Container, Hashable, Mapping, Set

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats import Format
from narrowcast.frontends.onnx.model import Model
from narrowcast.frontends.onnx.write.assembly import assemble
from narrowcast.frontends.onnx.write.engines import ENGINES, check_name
from narrowcast.frontends.onnx.write.legality import Legality, check_writable
from narrowcast.frontends.onnx.write.operations import Program
from narrowcast.frontends.onnx.write.plan import Plan
from narrowcast.frontends.onnx.write.repairs import SCALE, read_exactly, scalable_ids
from narrowcast.frontends.onnx.write.storage import temporary_storage
from narrowcast.frontends.onnx.write.units import find_units
from narrowcast.frontends.onnx.write.widening import Widener, has_halves
from narrowcast.transforms.precision.assign import Narrowing

__all__ = [
    "ENGINES",
    "SCALE",
    "check_writable",
    "computing_ids",
    "quantized_ids",
    "quantized_values",
    "read_exactly",
    "scalable",
    "units",
    "unwritable",
    "widened",
    "write",
]


def write(
    model: Model,
    narrowing: Narrowing,
    *,
    engine: str | None = None,
    scales: Mapping[str, float] | None = None,
    scaled: Set[int] = frozenset(),
    exact: Container[Hashable] | None = None,
) -> Model:
    """`model` as `narrowing` narrows it, for `engine`, or for all that have the format.

    `scales` has the size of one unit of `narrowing.operands` for each of `quantized_values`. The
    compiler finds its scales anew for each input, so with `operands` the bits differ from its.

    `scaled` has the source ids of the MatMuls that work at `1 / SCALE` of their size, if they are
    narrow. Given `exact`, every table that only `Gather` reads and that is not among those values
    is stored narrow, whatever reads its rows.
    """
    check_writable(narrowing, engine)
    plan, scales = Plan(_program(model), narrowing, engine, scaled, exact), scales or {}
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


def unwritable(model: Model, fmt: Format, engine: str | None = None) -> dict[int, str]:
    """The source operations that must be kept out of `fmt`, each with the reason.

    ONNX or an engine lacks it in `fmt`, or its unit would not be fused if it were narrow.
    """
    check_name(engine)
    program = _program(model)
    return Legality(program, fmt, engine).unwritable(find_units(program))


def units(model: Model) -> list[frozenset[int]]:
    """The source operations of each norm, activation and attention block that is written out.

    An engine fuses one only if it has a single type. They are disjoint, and may include casts.
    """
    return [frozenset(x.id for x in unit.operations) for unit in find_units(_program(model))]


def scalable(model: Model, narrowing: Narrowing, wide: Set[int]) -> set[int]:
    """The MatMuls among the `wide` operations that could be `scaled` instead, if they fit then."""
    if narrowing.operands:  # A runtime looks for its dequantized operands right beside it.
        return set()
    return scalable_ids(_program(model), narrowing.fmt, wide)


def computing_ids(model: Model) -> set[int]:
    """The source operations that compute with floats, and do not just move or cast them."""
    return {operation.id for operation in _program(model).computing}


def quantized_values(model: Model, narrowing: Narrowing, engine: str | None = None) -> list[str]:
    """The values that need a calibrated scale for `narrowing.operands`."""
    return Plan(_program(model), narrowing, engine).calibrated


def quantized_ids(model: Model, narrowing: Narrowing, engine: str | None = None) -> set[int]:
    """The products whose factors the file has in `narrowing.operands`."""
    return Plan(_program(model), narrowing, engine).quantized_ids


def _program(model: Model) -> Program:
    if model.narrowings:
        raise UnsupportedError("expected a model as it was loaded; got a narrowed one")
    return Program(model.source)
