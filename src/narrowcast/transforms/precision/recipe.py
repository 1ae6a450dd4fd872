"""The recipe: how each source operation of a program rounds.

The compiler, the experiments, the size report and every writer read a recipe, and decide nothing
about rounding themselves. So what a trial measures is what a written file computes.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from narrowcast.formats import Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.units import MatrixUnit
from narrowcast.formats.weights import WeightFormat
from narrowcast.ir import Graph, Node
from narrowcast.ir.traits import only_moves, product_work, rounded_operands
from narrowcast.transforms.precision.packing import weight_uses


class Edge(NamedTuple):
    """How an operation reads one operand."""

    fmt: Format
    clamps: bool
    """Whether a finite value stays finite, as a constant does."""
    saturates: bool
    """Whether a value that is not clamped becomes finite, even if it is Inf."""
    lifts: bool
    """Whether a positive value stays positive."""
    codes: Format | BlockFormat | None
    """What a factor of a product is quantized to, once it is in `fmt`."""
    scale: float | None
    """The size of one unit of `codes`, if it is fixed and not found anew for each input."""


@dataclass(frozen=True)
class Precision:
    """How one source operation rounds."""

    fmt: Format
    """Of its operands and its results."""
    operands: Format | BlockFormat | None = None
    """What the factors of its products are quantized to."""
    accumulate: Format | MatrixUnit | None = None
    """A unit is for its products alone, whose factors it reads in `operands` or else in `fmt`."""
    saturate: bool = False
    scales: tuple[float, float] | None = None
    """Fixed scales for its first two operands, which are then the only ones that are quantized."""
    epsilons: frozenset[int] = frozenset()
    """The operands that keep a value away from zero, and so must not round to it."""
    weights: Format | None = None
    """The format in which a lookup's table is stored. Otherwise moving data never rounds."""
    clamps: bool = True
    """Whether a constant that would overflow is clamped."""
    packed: WeightFormat | None = None
    """The format in which its weights are stored: a product's fixed factor, or a lookup's table."""
    packed_operands: frozenset[int] = frozenset()
    """Which operands those are. `Recipe.precision_of` finds them, for one call."""

    def edge(self, at: int, *, is_constant: bool, is_factor: bool = False) -> Edge:
        scale = self.scales[at] if self.scales and at < 2 else None
        is_quantized = scale is not None if self.scales else is_factor
        codes = self.operands if is_quantized else None
        return Edge(
            self.fmt, is_constant and self.clamps, self.saturate, at in self.epsilons, codes, scale
        )

    def edges(self, call: Node, is_constant: Sequence[bool]) -> dict[int, Edge]:
        """For each operand that a call rounds, by its position."""
        return {
            at: self.edge(at, is_constant=is_constant[at], is_factor=len(call.inputs[at].shape) > 1)
            for at in rounded_operands(call)
        }


@dataclass(frozen=True)
class Recipe:
    precisions: Mapping[int, Precision] = field(default_factory=dict)
    """By source id. Any other operation is as the program has it."""
    constants: frozenset[int] = frozenset()
    """The source operations that depend on no input, and are folded wide."""
    kept: frozenset[int] = frozenset()
    """Those that were asked to be wide, even if the program has them narrow."""
    widens: bool = False
    """Whether all that the program has narrow becomes wide instead."""
    fixed: frozenset[Hashable] = frozenset()
    """What is the same for every sample: source ids, and the inputs that are a module's own."""
    wide: frozenset[int] = frozenset()
    """The operations that the program itself has wide, and whose precision is only for weights."""

    def precision_of(self, node: Node) -> Precision | None:
        """None if a call only moves data, or only works on Python's numbers."""
        if node.op != "call" or not node.source:
            return None
        precision, composite = self.precisions.get(node.source.id), node["composite"]
        if precision is None or (node.inputs and all(composite.weak)):
            return None
        if precision.packed:
            fixed = frozenset(at for at, x in enumerate(node.inputs) if self._is_fixed(x))
            found = frozenset(use.operand for use in weight_uses(composite, fixed).values())
            if not found and node.source.id in self.wide:
                return None
            packed = precision.packed if found else None
            precision = replace(precision, packed=packed, packed_operands=found)
        if only_moves(composite):
            return precision if precision.weights or precision.packed else None
        has_unit = isinstance(precision.accumulate, MatrixUnit)
        if not (precision.operands or has_unit) or product_work(composite):
            return precision
        accumulate = None if has_unit else precision.accumulate
        return replace(precision, operands=None, scales=None, accumulate=accumulate)

    def packs(self, node: Node) -> bool:
        """Whether a call reads a weight that is stored in a format of its own."""
        precision = self.precisions.get(node.source.id) if node.source else None
        precision = self.precision_of(node) if precision and precision.packed else None
        return bool(precision and precision.packed)

    def _is_fixed(self, x: Node) -> bool:
        while x.op in ("result", "cast") and not x.source:
            x = x.inputs[0]
        return x.op == "const" or (x.source.id if x.source else x) in self.fixed

    def constant_values(self, graph: Graph) -> set[Node]:
        """The nodes whose elements come from constants, though inputs may choose among them."""
        constants: set[Node] = set()
        for node in graph.nodes:
            if node.op == "call" and node.source:
                composite = node["composite"]
                data = [x for at, x in enumerate(node.inputs) if at not in composite.indices]
                moves_constants = composite.role == "move" and data and constants.issuperset(data)
                if (moves_constants and not self.packs(node)) or node.source.id in self.constants:
                    constants.add(node)
            elif node.op == "const":
                if isinstance(node.dtype, Format):  # An integer may have come from a shape.
                    constants.add(node)
            elif node.op in ("result", "cast") and not node.source and node.inputs[0] in constants:
                constants.add(node)
        return constants
