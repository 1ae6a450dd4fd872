"""Find the written-out layers that engines fuse, and so must be narrow or wide as a whole.

Exporters spell each of them in several ways, so they are found by their outline. A norm or an
activation is a function of one value: a side branch, around a root or a squashing function, that
joins that value again. Attention is whatever lies between the two products around a softmax.
No node is in two units.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from typing import NamedTuple

from narrowcast.formats import FLOAT16, FLOAT32, Format
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph, ProtoNode

ATTENTION = "attention block"

_NORMS = ("layer norm", "RMS norm")
_COPIES = {"Identity", "Cast", "CastLike", "Dropout"}
_ARITHMETIC = {*_COPIES, "Add", "Sub", "Mul", "Div", "Pow", "Reciprocal"}
_MEANS = {"ReduceMean", "ReduceSum"}
_PRODUCTS = {"MatMul", "FusedMatMul", "Einsum"}
_AROUND_SOFTMAX = {*_ARITHMETIC, "Where", "IsNaN", "Max", "Clip", "Tanh", "Reshape"}
_STANDARD_LAYER_NORM = 17
_FARTHEST_PRODUCT = 10
"""How many nodes from its softmax a product of attention may be."""


class Unit(NamedTuple):
    kind: str
    operations: list[ProtoNode]
    fusion: str
    """Its row in the table of engines, if some engine fuses it only in certain types."""


def find_units(original: ProtoGraph) -> list[Unit]:
    finder, units, taken = _Finder(original), [], set[ProtoNode]()
    for seed in original.operations:
        for kind, operations in finder.around(seed):
            if seed not in taken:  # One unit's last bias may look like the next one's first.
                ordered = sorted(operations - taken, key=lambda x: x.id)
                units.append(Unit(kind, ordered, finder.fusion(kind, ordered)))
                taken |= operations
    return units


def absorbing_casts(original: ProtoGraph, fmt: Format, opset: int) -> set[ProtoNode]:
    """The nodes of the units that must not directly follow a cast.

    onnxruntime takes a cast before one of them into its fusion. The fused norm then has two types,
    and fails to load unless they are f16 and float32 and it is not the standard operator. A GELU by
    tanh is left unfused.
    """
    found = set[ProtoNode]()
    for kind, operations, _ in find_units(original):
        types = {original.types.element(name) for x in operations for name in x.results}
        is_standard = kind == "layer norm" and opset >= _STANDARD_LAYER_NORM
        can_mix = fmt == FLOAT16 and types == {FLOAT32} and not is_standard
        if (kind in _NORMS and not can_mix) or (kind == "GELU" and _has(operations, {"Tanh"})):
            found.update(x for x in operations if x.role == "compute")
    return found


class _Finder:
    def __init__(self, original: ProtoGraph) -> None:
        self._original, self._constants = original, Constants(original)

    def around(self, seed: ProtoNode) -> Iterator[tuple[str, set[ProtoNode]]]:
        match seed.proto.op_type:
            case "Sqrt" | "Pow" if _has(norm := self._function(seed, _MEANS), _MEANS):
                norm |= self._centring(norm) | self._following(norm, "Mul")
                if _has(norm, {"Sub"}):
                    yield "layer norm", norm | self._of_constant(self._following(norm, "Add"))
                else:
                    yield "RMS norm", norm
            case "Erf" | "Tanh" if _has(gelu := self._function(seed), {"Add"}):
                halving = self._of_constant(self._following(gelu, "Mul"))
                yield "GELU", self._bias(gelu) | gelu | halving
            case "Sigmoid" if silu := self._function(seed):
                yield "SiLU", silu
            case "Softmax":
                before, after = (
                    self._to_product(seed, self._before),
                    self._to_product(seed, self._after),
                )
                if before and after:
                    yield ATTENTION, before | after

    def fusion(self, kind: str, operations: list[ProtoNode]) -> str:
        divisions = (x for x in operations if x.proto.op_type == "Div")
        inverts = any(x.data[0] in self._constants.origins for x in divisions)
        return "fused inverse root" if inverts and kind in _NORMS else f"fused {kind}"

    def _function(self, seed: ProtoNode, allowed: Set[str] = frozenset()) -> set[ProtoNode]:
        """The nodes of a function of one value, whose side branch has `seed`."""
        join = self._next(seed)
        while join and join.proto.op_type in _ARITHMETIC and len(self._varying(join)) == 1:
            join = self._next(join)
        if not (join and join.proto.op_type in ("Mul", "Div")):
            return set()
        found = self._cone(join, {*_ARITHMETIC, *allowed, seed.proto.op_type})
        return found if seed in found else set()

    def _cone(self, end: ProtoNode, allowed: Set[str]) -> set[ProtoNode]:
        """`end` and the nodes before it, back to the first value that all of them come from."""
        found, frontier = {end}, self._varying(end)
        while len(frontier) > 1:
            writers = filter(None, map(self._original.writers.get, frontier))
            latest = max(writers, key=lambda x: x.id, default=None)
            if latest is None or latest.proto.op_type not in allowed:
                return set()
            found.add(latest)
            frontier = frontier.difference(latest.results) | self._varying(latest)
        return found

    def _centring(self, norm: set[ProtoNode]) -> set[ProtoNode]:
        """The nodes that take the mean from a norm's input."""
        found, first = set[ProtoNode](), self._source(norm)
        while first and first.proto.op_type in _COPIES:
            found.add(first)
            first = self._source({first})
        if not (first and first.proto.op_type == "Sub"):
            return set()
        cone = self._cone(first, _ARITHMETIC | _MEANS)
        return found | cone if _has(cone, _MEANS) else set()

    def _bias(self, unit: set[ProtoNode]) -> set[ProtoNode]:
        """The node that adds a constant to the unit's input, if nothing else reads the sum."""
        add = self._source(unit)
        is_bias = add and add.proto.op_type == "Add" and len(self._varying(add)) == 1
        return {add} if add and is_bias and unit.issuperset(self._after(add)) else set()

    def _following(self, unit: set[ProtoNode], op: str) -> set[ProtoNode]:
        """The next node if it is an `op`, and any copies before it."""
        found, following = set[ProtoNode](), self._next(max(unit, key=lambda x: x.id))
        while following and following.proto.op_type in _COPIES:
            found.add(following)
            following = self._next(following)
        return {*found, following} if following and following.proto.op_type == op else set()

    def _of_constant(self, operations: set[ProtoNode]) -> set[ProtoNode]:
        return operations if any(map(self._has_constant, operations)) else set()

    def _to_product(
        self, start: ProtoNode, step: Callable[[ProtoNode], list[ProtoNode]], distance: int = 0
    ) -> set[ProtoNode]:
        """The nodes on every way from `start` to a product of two values that both vary."""
        if start.proto.op_type in _PRODUCTS:
            return set() if self._has_constant(start) else {start}
        if distance > _FARTHEST_PRODUCT or (
            distance and start.proto.op_type not in _AROUND_SOFTMAX
        ):
            return set()
        found = set[ProtoNode]().union(
            *(self._to_product(x, step, distance + 1) for x in step(start))
        )
        return found and found | {start}

    def _before(self, operation: ProtoNode) -> list[ProtoNode]:
        writers = filter(None, map(self._original.writers.get, self._varying(operation)))
        return [x for x in writers if self._next(x) is operation]

    def _after(self, operation: ProtoNode) -> list[ProtoNode]:
        return self._original.readers(operation)

    def _next(self, operation: ProtoNode) -> ProtoNode | None:
        """The only node that reads its results."""
        readers = self._after(operation)
        return readers[0] if len(readers) == 1 else None

    def _source(self, unit: set[ProtoNode]) -> ProtoNode | None:
        """The node that gives a function of one value that value."""
        inputs = self._varying(min(unit, key=lambda x: x.id))
        return self._original.writers.get(inputs.pop()) if inputs else None

    def _varying(self, operation: ProtoNode) -> set[Name]:
        return set(self._original.float_data(operation)) - self._constants.origins.keys()

    def _has_constant(self, operation: ProtoNode) -> bool:
        return not self._constants.origins.keys().isdisjoint(operation.data)


def _has(operations: Iterable[ProtoNode], ops: Set[str]) -> bool:
    return any(operation.proto.op_type in ops for operation in operations)
