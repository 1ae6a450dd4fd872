"""Choose the type in which each node works and each value is stored.

The recipe settles that for the nodes that compute. A node that only moves data leaves a
choice, since moving and rounding commute: it works narrow if its data already is, or if all its
readers would round its results anyway. So a pass backward, from readers to writers, carries the
rounding of a table up to its initialiser.
"""

from collections import defaultdict
from enum import Enum, auto

from narrowcast.errors import ArgumentError
from narrowcast.formats import BFLOAT16, FLOAT32, FLOAT64, Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.frontends.onnx.read.nodes import ABSENT, Name
from narrowcast.frontends.onnx.write.blocks import summed_axes
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.legality import Legality, is_quantized
from narrowcast.frontends.onnx.write.proto_graph import SMALL, ProtoGraph, ProtoNode
from narrowcast.frontends.onnx.write.units import absorbing_casts
from narrowcast.trace.values import overflows
from narrowcast.transforms.precision.recipe import Edge, Precision, Recipe

BFLOAT16_OPSET = 13
FLOAT8_OPSET = 19


_SUMMING = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention"}


def has_sums(operation: ProtoNode) -> bool:
    """Whether it is a product that casts can surround: one with a single result."""
    return operation.proto.op_type in _SUMMING and len(operation.outputs) == 1


class ValueForm(Enum):
    """How a node takes or gives a value."""

    DECLARED = auto()
    """In the type that it has in the original model."""
    ROUNDED = auto()
    CLAMPED = auto()
    """Rounded as a constant is. Only for values where that makes a difference."""
    LIFTED = auto()
    """Rounded as an epsilon is: never to zero."""
    QUANTIZED = auto()
    """Rounded to the operands' format, and back."""
    ANY = auto()
    """However it is stored, since only its shape is read."""


class ValueForms:
    def __init__(
        self, original: ProtoGraph, constants: Constants, legality: Legality, recipe: Recipe
    ) -> None:
        self.original, self.constants, self.fmt = original, constants, legality.fmt
        self._legality = legality
        precisions = {
            x: found for x in original.operations if (found := recipe.precisions.get(x.id))
        }
        self.narrowed = {
            operation: self._checked(operation, precision)
            for operation, precision in precisions.items()
            if operation.role in ("compute", "cast") and original.has_floats(operation)
        }
        self.blocked = {
            operation: precision.operands
            for operation, precision in self.narrowed.items()
            if isinstance(precision.operands, BlockFormat) and operation.role == "compute"
        }
        """The products whose factors are in blocks. They work in float32, which holds those."""
        self.summed_wide = {
            operation
            for operation, precision in self.narrowed.items()
            if legality.sums_narrow and precision.accumulate == FLOAT32 and has_sums(operation)
        }
        """The products that read and give narrow values, but stand between casts to float32."""
        self.opset = self._oldest_opset()
        casts = (x for x in original.operations if x.role == "cast")
        self._coding_casts = {x for x in casts if is_quantized(original, x)} - self.narrowed.keys()
        self.shielded = absorbing_casts(original, self.fmt, self.opset) | self._coding_casts
        """The nodes that must not directly follow a cast, which an engine would merge into them."""
        lacks_format = self._legality.engines.lacking("QuantizeLinear", self.fmt, self.opset)
        self.dequantized = FLOAT32 if lacks_format else self.fmt
        """The type from which operands are quantized, and to which they come back."""
        self.codings: dict[Name, Edge] = {}
        """How each value that is wanted `QUANTIZED` is, unless in blocks."""
        self.wanted: dict[Name, set[ValueForm]] = defaultdict(set)
        self.takes: dict[ProtoNode, list[ValueForm]] = {}
        """For each node that is written, the form of each input."""
        self.gives: dict[ProtoNode, ValueForm] = {}
        """For each node that is written, the form of its float results."""
        self._narrow = {x.node.inputs[0] for x, each in precisions.items() if each.weights}
        """The values that have been rounded, and so lose nothing in `fmt`."""
        self._partly_narrow = set(self.constants.tables)
        """The values of which some elements are rounded already, or can be stored so."""
        for operation in original.operations:
            self._follow(operation)
        for name in original.main.body.outputs:
            self._want(name, ValueForm.DECLARED)
        for operation in reversed(original.operations):
            self._choose(operation)

    def rounding_of(self, name: Name) -> ValueForm:
        """How a narrowed node takes a value."""
        dtype = self.original.types.element(name)
        if not isinstance(dtype, Format) or dtype == self.fmt:
            return ValueForm.DECLARED
        is_table = name in self.constants.tables
        clamps = is_table and overflows(self.constants.extremes(name).largest, self.fmt)
        return ValueForm.CLAMPED if clamps else ValueForm.ROUNDED

    def form_of(self, name: Name, form: ValueForm) -> ValueForm:
        """`form`, or the plainer one that comes to the same for this value."""
        if form == ValueForm.DECLARED:
            return form
        rounding = self.rounding_of(name)
        if form == ValueForm.LIFTED and rounding != ValueForm.DECLARED:
            return form
        return form if rounding == ValueForm.CLAMPED else rounding

    def _is_copy(self, operation: ProtoNode) -> bool:
        """Whether a cast has nothing left to do once it has taken its input."""
        source, result = map(self.original.types.element, (operation.data[0], *operation.results))
        is_rounding = operation in self.narrowed and result in (FLOAT32, FLOAT64)
        return isinstance(source, Format) and (is_rounding or source == result)

    def _widens(self, operation: ProtoNode) -> bool:
        """Whether it casts from `fmt` to a wide type, which a narrow reader would only undo."""
        types = [self.original.types.element(x) for x in (*operation.data[:1], *operation.results)]
        return operation.role == "cast" and types in ([self.fmt, FLOAT32], [self.fmt, FLOAT64])

    def _oldest_opset(self) -> int:
        least = max(
            BFLOAT16_OPSET if self.narrowed and self.fmt == BFLOAT16 else 0,
            FLOAT8_OPSET if any(each.scales for each in self.narrowed.values()) else 0,
        )
        computing = [x for x in self.original.computing if x in self.narrowed]
        return self._legality.oldest_opset(computing, least)

    def _checked(self, operation: ProtoNode, precision: Precision) -> Precision:
        source = operation.node.source
        if precision.fmt != self.fmt:
            raise ArgumentError(
                f"expected one format, {self.fmt}; got {precision.fmt} for {source}"
            )
        if isinstance(precision.operands, BlockFormat):
            if operation.role == "compute" and not summed_axes(operation):
                raise ArgumentError(f"expected a matrix product for blocks; got {source}")
        elif precision.operands and not precision.scales and operation.role == "compute":
            raise ArgumentError(f"expected a scale for each operand of {source}; got none")
        return precision

    def _moves(self, operation: ProtoNode) -> bool:
        if operation.role == "cast":
            is_copy = self._is_copy(operation) or self._widens(operation)
            return is_copy and operation not in self.narrowed
        return operation.role == "move" and operation.proto.op_type != "BitCast"

    def _follow(self, operation: ProtoNode) -> None:
        results, data = self.original.floats(operation.results), self.original.float_data(operation)
        if operation in self.narrowed:
            types = set(map(self.original.types.element, results))
            if operation.role != "cast" or types <= {FLOAT32, FLOAT64}:
                self._narrow.update(results)
                self._partly_narrow.update(results)
        elif self._widens(operation):
            self._narrow.update(results)
            self._partly_narrow.update(results)
        elif self._moves(operation) and data:
            self._narrow.update(results if self._narrow.issuperset(data) else ())
            self._partly_narrow.update(() if self._partly_narrow.isdisjoint(data) else results)

    def _choose(self, operation: ProtoNode) -> None:
        wanted = {form for name in operation.results for form in self._asked_of_writer(name)}
        if not wanted or self._is_folded(operation, wanted):
            return
        if operation in self.narrowed:
            form = ValueForm.CLAMPED
            is_narrow = self._narrow.issuperset(self.original.floats(operation.results))
            self.gives[operation] = ValueForm.ROUNDED if is_narrow else ValueForm.DECLARED
        else:
            form = self._moving(operation) if self._moves(operation) else ValueForm.DECLARED
            self.gives[operation] = form
        inputs = operation.node.inputs[: 1 if operation.role == "cast" else None]
        self.takes[operation] = [self._taking(operation, at, form) for at in range(len(inputs))]
        for name, taken in zip(inputs, self.takes[operation], strict=True):
            self._want(name, taken)
        for inner in operation.subgraphs.values():
            for name in inner.body.outputs:
                self._want(name, ValueForm.DECLARED)

    def _asked_of_writer(self, name: Name) -> set[ValueForm]:
        """A quantized weight is stored as such, whichever node would have computed it."""
        return self.wanted.get(name, set()) - {ValueForm.QUANTIZED}

    def _is_folded(self, operation: ProtoNode, wanted: set[ValueForm]) -> bool:
        """A move is not, so that a weight and its transpose are stored once."""
        if self._moves(operation) or ValueForm.DECLARED in wanted or wanted == {ValueForm.ANY}:
            return False
        names = [name for name in operation.results if self._asked_of_writer(name)]
        return all(
            self.constants.is_fixed(x) and self.constants.growth(x) <= 2 * SMALL for x in names
        )

    def _moving(self, operation: ProtoNode) -> ValueForm:
        data, results = self.original.float_data(operation), self.original.floats(operation.results)
        if operation.role != "cast" and self._legality.obstacle(operation, self.opset):
            return ValueForm.DECLARED
        wanted = {form for name in results for form in self._asked_of_writer(name)} - {
            ValueForm.ANY
        }
        if data and self._narrow.issuperset(data):
            return ValueForm.ROUNDED
        if self._widens(operation):
            return ValueForm.DECLARED if ValueForm.DECLARED in wanted else ValueForm.ROUNDED
        if (
            len(wanted) == 1
            and self._partly_narrow.issuperset(results)
            and self._commutes(operation)
        ):
            return wanted.pop()
        return ValueForm.DECLARED

    def _commutes(self, operation: ProtoNode) -> bool:
        """A node that also gives indices chooses by value, and a training Dropout scales."""
        if operation.proto.op_type == "Dropout":
            return not any(operation.node.inputs[2:])
        return operation.proto.op_type not in ("TopK", "Unique")

    def _taking(self, operation: ProtoNode, at: int, form: ValueForm) -> ValueForm:
        name = operation.node.inputs[at]
        if operation.reads_only_shape:
            return ValueForm.ANY
        is_plain_cast = operation.role == "cast" and operation not in self._coding_casts
        if is_plain_cast and name in self._narrow and not self._is_copy(operation):
            return self.rounding_of(name)  # Even if it is kept, it has no use for a widened input.
        if form == ValueForm.DECLARED or at in operation.node.positions:
            return ValueForm.DECLARED
        if operation in self.blocked and at < 2:
            return ValueForm.QUANTIZED
        if precision := self.narrowed.get(operation):
            edge = precision.edge(at, is_constant=name in self.constants.tables)
            if edge.codes:
                self.codings[name] = edge
                return ValueForm.QUANTIZED
            form = ValueForm.LIFTED if edge.lifts else form
        return self.form_of(name, form)

    def _want(self, name: Name, form: ValueForm) -> None:
        if name != ABSENT:
            self.wanted[name].add(form)
            if form == ValueForm.QUANTIZED and not self.constants.is_fixed(name):
                self.wanted[name].add(self.rounding_of(name))
