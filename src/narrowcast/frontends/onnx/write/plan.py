"""Choose the type in which each node works and each value is stored.

The assignment settles that for the nodes that compute. A node that only moves data leaves a
choice, since moving and rounding commute: it works narrow if its data already is, or if all its
readers would round its results anyway. So a pass backward, from readers to writers, carries the
rounding of a table up to its initialiser.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Set
from enum import Enum, auto

from narrowcast.errors import ArgumentError
from narrowcast.formats import BFLOAT16, FLOAT32, FLOAT64, Format
from narrowcast.frontends.onnx.read.nodes import ABSENT, Name
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.epsilons import is_epsilon
from narrowcast.frontends.onnx.write.legality import Legality, is_quantized
from narrowcast.frontends.onnx.write.operations import SMALL, Operation, Program
from narrowcast.frontends.onnx.write.repairs import can_be_scaled, lookup_tables
from narrowcast.frontends.onnx.write.units import absorbing_casts
from narrowcast.trace.values import overflows
from narrowcast.transforms.precision.assign import Narrowing, assign

BFLOAT16_OPSET = 13
FLOAT8_OPSET = 19

_PRODUCTS = {
    *("MatMul", "Gemm", "Einsum", "FusedMatMul", "GroupedMatMul"),
    *("Conv", "ConvTranspose", "DeformConv", "CausalConvWithState"),
}
"""Their first two inputs are their factors. Attention and recurrent nodes have products inside
them, where no node can be put."""


class Form(Enum):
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
    SCALED = auto()
    """Rounded, at a part of its size, as a scaled product gives it."""
    ANY = auto()
    """However it is stored, since only its shape is read."""


class Plan:
    def __init__(
        self,
        program: Program,
        narrowing: Narrowing,
        engine: str | None,
        scaled: Set[int] = frozenset(),
        exact: Container[Hashable] | None = None,
    ) -> None:
        self.program, self.fmt = program, narrowing.fmt
        self.operands = narrowing.operands if isinstance(narrowing.operands, Format) else None
        assignment = assign(program.source.outline, narrowing)
        self.constants = Constants(program)
        self._legality = Legality(program, self.fmt, engine)
        self.narrowed = {
            operation
            for operation in program.operations
            if operation.id in assignment.formats
            and operation.role in ("compute", "cast")
            and program.has_floats(operation)
        }
        self.opset = self._oldest_opset()
        casts = (x for x in program.operations if x.role == "cast")
        self._coding_casts = {x for x in casts if is_quantized(program, x)} - self.narrowed
        self.shielded = absorbing_casts(program, self.fmt, self.opset) | self._coding_casts
        """The nodes that must not directly follow a cast, which an engine would merge into them."""
        lacks_format = self._legality.engines.lacking("QuantizeLinear", self.fmt, self.opset)
        self.dequantized = FLOAT32 if lacks_format else self.fmt
        """The type from which operands are quantized, and to which they come back."""
        self._scaled = self._scaled_products(scaled)
        self.wanted: dict[Name, set[Form]] = defaultdict(set)
        self.takes: dict[Operation, list[Form]] = {}
        """For each node that is written, the form of each input."""
        self.gives: dict[Operation, Form] = {}
        """For each node that is written, the form of its float results."""
        self._narrow: set[Name] = set()
        """The values that have been rounded, and so lose nothing in `fmt`."""
        if exact is not None:
            self._narrow = lookup_tables(program, self.constants, self.fmt, exact)
        self._partly_narrow = set(self.constants.tables)
        """The values of which some elements are rounded already, or can be stored so."""
        for operation in program.operations:
            self._follow(operation)
        for name in program.main.body.outputs:
            self._want(name, Form.DECLARED)
        for operation in reversed(program.operations):
            self._choose(operation)

    @property
    def calibrated(self) -> list[str]:
        """The operands whose scales come from samples."""
        quantized = (name for name, forms in self.wanted.items() if Form.QUANTIZED in forms)
        return [str(name) for name in quantized if not self.is_fixed(name)][::-1]

    @property
    def quantized_ids(self) -> set[int]:
        return {x.id for x, forms in self.takes.items() if Form.QUANTIZED in forms}

    def is_fixed(self, name: Name) -> bool:
        """Whether a value is a constant that no caller can change."""
        origins = self.constants.origins.get(name)
        return origins is not None and origins.isdisjoint(self.program.defaults)

    def rounding_of(self, name: Name) -> Form:
        """How a narrowed node takes a value."""
        dtype = self.program.types.element(name)
        if not isinstance(dtype, Format) or dtype == self.fmt:
            return Form.DECLARED
        is_table = name in self.constants.tables
        clamps = is_table and overflows(self.constants.extremes(name).largest, self.fmt)
        return Form.CLAMPED if clamps else Form.ROUNDED

    def form_of(self, name: Name, form: Form) -> Form:
        """`form`, or the plainer one that comes to the same for this value."""
        if form in (Form.DECLARED, Form.SCALED):
            return form
        rounding = self.rounding_of(name)
        if form == Form.LIFTED and rounding != Form.DECLARED:
            return form
        return form if rounding == Form.CLAMPED else rounding

    def _is_copy(self, operation: Operation) -> bool:
        """Whether a cast has nothing left to do once it has taken its input."""
        source, result = map(self.program.types.element, (operation.data[0], *operation.results))
        is_rounding = operation in self.narrowed and result in (FLOAT32, FLOAT64)
        return isinstance(source, Format) and (is_rounding or source == result)

    def _widens(self, operation: Operation) -> bool:
        """Whether it casts from `fmt` to a wide type, which a narrow reader would only undo."""
        types = [self.program.types.element(x) for x in (*operation.data[:1], *operation.results)]
        return operation.role == "cast" and types in ([self.fmt, FLOAT32], [self.fmt, FLOAT64])

    def _oldest_opset(self) -> int:
        least = max(
            BFLOAT16_OPSET if self.narrowed and self.fmt == BFLOAT16 else 0,
            FLOAT8_OPSET if any(map(self._quantized, self.narrowed)) else 0,
        )
        computing = [x for x in self.program.computing if x in self.narrowed]
        return self._legality.oldest_opset(computing, least)

    def _scaled_products(self, ids: Set[int]) -> set[Operation]:
        scaled = {operation for operation in self.narrowed if operation.id in ids}
        for operation in scaled:
            if not can_be_scaled(self.program, operation, self.fmt):
                raise ArgumentError(
                    f"expected to scale a MatMul that is wider than {self.fmt}; got "
                    f"{operation.node.source}"
                )
        return scaled

    def _quantized(self, operation: Operation) -> list[Name]:
        """A product's factors, if each is a constant or a value that samples can be taken of."""
        op, inputs = operation.proto.op_type, operation.node.inputs
        if not self.operands or op not in _PRODUCTS or (op == "Einsum" and len(inputs) != 2):
            return []
        factors = list(inputs[:2])
        is_seen = all(isinstance(x, str) or x in self.constants.origins for x in factors)
        return factors if is_seen and self.program.floats(factors) == factors else []

    def _moves(self, operation: Operation) -> bool:
        if operation.role == "cast":
            is_copy = self._is_copy(operation) or self._widens(operation)
            return is_copy and operation not in self.narrowed
        return operation.role == "move" and operation.proto.op_type != "BitCast"

    def _follow(self, operation: Operation) -> None:
        results, data = self.program.floats(operation.results), self.program.float_data(operation)
        if operation in self._scaled:
            return
        if operation in self.narrowed:
            types = set(map(self.program.types.element, results))
            if operation.role != "cast" or types <= {FLOAT32, FLOAT64}:
                self._narrow.update(results)
                self._partly_narrow.update(results)
        elif self._widens(operation):
            self._narrow.update(results)
            self._partly_narrow.update(results)
        elif self._moves(operation) and data:
            self._narrow.update(results if self._narrow.issuperset(data) else ())
            self._partly_narrow.update(() if self._partly_narrow.isdisjoint(data) else results)

    def _choose(self, operation: Operation) -> None:
        wanted = {form for name in operation.results for form in self._asked_of_writer(name)}
        if not wanted or self._is_folded(operation, wanted):
            return
        if operation in self._scaled:
            form, self.gives[operation] = Form.CLAMPED, Form.SCALED
        elif operation in self.narrowed:
            form = Form.CLAMPED
            is_narrow = self._narrow.issuperset(self.program.floats(operation.results))
            self.gives[operation] = Form.ROUNDED if is_narrow else Form.DECLARED
        else:
            form = self._moving(operation) if self._moves(operation) else Form.DECLARED
            self.gives[operation] = form
        inputs = operation.node.inputs[: 1 if operation.role == "cast" else None]
        self.takes[operation] = [self._taking(operation, at, form) for at in range(len(inputs))]
        for name, taken in zip(inputs, self.takes[operation], strict=True):
            self._want(name, taken)
        for inner in operation.subgraphs.values():
            for name in inner.body.outputs:
                self._want(name, Form.DECLARED)

    def _asked_of_writer(self, name: Name) -> set[Form]:
        """A quantized weight is stored as such, whichever node would have computed it."""
        return self.wanted.get(name, set()) - {Form.QUANTIZED}

    def _is_folded(self, operation: Operation, wanted: set[Form]) -> bool:
        """A move is not, so that a weight and its transpose are stored once."""
        if self._moves(operation) or Form.DECLARED in wanted or wanted == {Form.ANY}:
            return False
        names = [name for name in operation.results if self._asked_of_writer(name)]
        return all(self.is_fixed(x) and self.constants.growth(x) <= 2 * SMALL for x in names)

    def _moving(self, operation: Operation) -> Form:
        data, results = self.program.float_data(operation), self.program.floats(operation.results)
        if operation.role != "cast" and self._legality.obstacle(operation, self.opset):
            return Form.DECLARED
        wanted = {form for name in results for form in self._asked_of_writer(name)} - {Form.ANY}
        if data and self._narrow.issuperset(data):
            return Form.ROUNDED
        if self._widens(operation):
            return Form.DECLARED if Form.DECLARED in wanted else Form.ROUNDED
        if (
            len(wanted) == 1
            and self._partly_narrow.issuperset(results)
            and self._commutes(operation)
        ):
            return wanted.pop()
        return Form.DECLARED

    def _commutes(self, operation: Operation) -> bool:
        """A node that also gives indices chooses by value, and a training Dropout scales."""
        if operation.proto.op_type == "Dropout":
            return not any(operation.node.inputs[2:])
        return operation.proto.op_type not in ("TopK", "Unique")

    def _taking(self, operation: Operation, at: int, form: Form) -> Form:
        name = operation.node.inputs[at]
        if operation.reads_only_shape:
            return Form.ANY
        is_plain_cast = operation.role == "cast" and operation not in self._coding_casts
        if is_plain_cast and name in self._narrow and not self._is_copy(operation):
            return self.rounding_of(name)  # Even if it is kept, it has no use for a widened input.
        if form == Form.DECLARED or at in operation.node.positions:
            return Form.DECLARED
        if at < 2 and operation in self.narrowed and self._quantized(operation):
            return Form.QUANTIZED
        if is_epsilon(self.program, self.constants, operation, at, self.fmt):
            form = Form.LIFTED
        return self.form_of(name, form)

    def _want(self, name: Name, form: Form) -> None:
        if name != ABSENT:
            self.wanted[name].add(form)
            if form == Form.QUANTIZED and not self.is_fixed(name):
                self.wanted[name].add(self.rounding_of(name))
