"""Run one source operation by itself: wide, narrow, or wide with just one of the format's harms.

An operation has the same operand and result types in every version, float32 or wider, so any mix
of versions fits together. Each is compiled once for its types and a range of sizes, so layers and
samples share programs, and trying another mix compiles nothing. By rule 1 of the numerics, fusion
would not change a bit.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from narrowcast.analysis.measure.statistics import converted
from narrowcast.api.compiling.programs import Programs, Traced
from narrowcast.formats import FLOAT64, Format
from narrowcast.ir import (
    BUNDLES,
    Graph,
    Node,
    Outline,
    Rewritten,
    Shape,
    math_mode,
    placeholder,
    replay,
    results,
    subgraphs,
    with_subgraphs,
)
from narrowcast.ir.sizes import has_sizes
from narrowcast.ir.traits import computes, rounded_operands
from narrowcast.ops.casts import cast
from narrowcast.support.memory import release_pages
from narrowcast.trace import Stored, Tracer, tracing
from narrowcast.trace.operation import can_be_resized, inside_body, resized
from narrowcast.transforms.precision.grouping import Grouping
from narrowcast.transforms.precision.narrow import (
    kernel_call,
    narrowed_call,
    positions_of,
    retraced,
)
from narrowcast.transforms.precision.narrowing import Narrowing
from narrowcast.transforms.precision.recipe import Kernel, Precision, Products, Recipe
from narrowcast.transforms.precision.widen import (
    in_type,
    is_narrow,
    is_quantizer,
    wide_throughout,
    wide_type,
)
from narrowcast.transforms.trips import limited

Harm = Literal[
    "large constant", "small constant", "overflow", "underflow", "constants", "operands", "rounding"
]
"""`rounding` is the real narrow operation. The first four round only what is outside the range.
`constants` and `operands` round those, and leave the operation itself wide."""
Harms = frozenset[Harm]


class InKernel(NamedTuple):
    """What an operation suffers as an engine runs it."""

    harms: Harms | Precision
    kernel: Kernel


Trial = Mapping[int, Harms | Precision | InKernel]
"""What each source operation suffers, by its id: some harms of its own precision, or all of
another. The rest are wide."""
CompiledBody = Callable[[list[Stored]], list[Stored]]

WIDE: Harms = frozenset()
NARROW: Harms = frozenset(["rounding"])
RANGE: Harms = frozenset(["large constant", "small constant", "overflow", "underflow"])

CONTROL = ("cond", "loop")
PROGRAMS_KEPT = 1024
HUGE = 2**26
"""A weight of more elements is never copied but to round it for real."""


class OperationPrograms(Programs):
    """The programs of one model's operations, for all its samples."""

    def __init__(self) -> None:
        super().__init__(capacity=PROGRAMS_KEPT)
        self._first_shapes: dict[Hashable, Hashable] = {}

    def family_of(self, node: Node) -> Hashable:
        """Equal for a call in any sample, and for the calls that were like it when first seen.

        So layers of one width share their programs, and only what differs among samples varies.
        """
        if not (node.source and can_be_resized(node)):
            return identity(node)
        composite, shapes = node["composite"], tuple(x.shape for x in node.inputs)
        first = self._first_shapes.setdefault(node.source.id, shapes)
        dtypes = tuple(x.dtype for x in node.inputs)
        return composite.form, composite.weak, dtypes, _number_keys(node), first


class Versions:
    def __init__(
        self,
        narrowing: Narrowing | None,
        outline: Outline,
        programs: OperationPrograms,
        grouping: Grouping | None = None,
    ) -> None:
        """With no `narrowing`, an operation is as narrow as the program has it.

        `programs` may be shared with any other `Versions` of the same narrowing.
        """
        self.narrowing, self.programs = narrowing, programs
        recipe = (narrowing or Narrowing(FLOAT64)).recipe(outline)
        self.recipe = recipe if narrowing else Recipe(constants=recipe.constants)
        self.most_trips: int | None = None
        """After which a loop that decides its own end is stopped."""
        self.grouping = grouping

    def on_engine(self, trial: Trial, grouping: Grouping | None = None) -> Trial:
        """The trial as the engine runs it, if there is one. What it leaves wide may undo a fusion.

        A trial of single harms is no program that could be written. It has the fusions of the
        whole narrow program, and nothing else of the engine.
        """
        if not (grouping := grouping or self.grouping):
            return trial
        usual = self.recipe.precisions if self.narrowing else grouping.own
        given = {x: y.harms if isinstance(y, InKernel) else y for x, y in trial.items()}
        real = {x: y for x, y in given.items() if isinstance(y, Precision) or "rounding" in y}
        if len(real) < len(given):
            kernels = {
                x: kernel if x in real else replace(kernel, products=Products())
                for x, kernel in grouping.kernels(usual).items()
                if x in given
            }
        else:
            own = {x: y if isinstance(y, Precision) else usual.get(x) for x, y in real.items()}
            kernels = grouping.kernels({x: y for x, y in own.items() if y})
        return given | {x: InKernel(given.get(x, WIDE), kernel) for x, kernel in kernels.items()}

    def kernel_of(self, node: Node, is_constant: Sequence[bool], trial: Trial) -> Kernel | None:
        found = trial.get(node.source.id) if node.source else None
        if not isinstance(found, InKernel):
            return None
        is_narrowed = isinstance(found.harms, Precision) or self.recipe.precision_of(node)
        return found.kernel.of_call(node, positions_of(is_constant) if is_narrowed else ())

    def constants(self, graph: Graph) -> set[Node]:
        return self.recipe.constant_values(graph)

    def format_of(self, node: Node) -> Format | None:
        """The format that an operation rounds to, if it rounds."""
        rounds = computes(node) or self.recipe.packs(node)
        if not (node.source and rounds) or node.source.id in self.recipe.kept:
            return None
        if precision := self.recipe.precision_of(node):
            return precision.fmt
        if self.narrowing and is_quantizer(node):
            return None
        formats = [x.dtype for x in _results(node) if isinstance(x.dtype, Format)]
        if not formats and node.op == "call":  # A comparison is as narrow as what it reads.
            formats = [x.dtype for x in node.inputs if isinstance(x.dtype, Format)]
        return next((fmt for fmt in formats if fmt != fmt.wide), None)

    def run(
        self, node: Node, operands: Sequence[Stored], constants: set[Node], trial: Trial
    ) -> list[Stored]:
        harms = self._harms(node, trial)
        is_constant = constant_operands(node, constants)
        kernel = self.kernel_of(node, is_constant, trial)

        def traced(shapes: Sequence[Shape]) -> Traced:
            if not can_be_resized(node):
                shapes = [tuple(map(int, shape)) for shape in shapes]
            own = resized(node, shapes) if has_sizes(tuple(shapes)) else node
            inputs = list(map(placeholder, (x.dtype for x in operands), shapes))
            with tracing(), math_mode(node.mode):
                outputs = self._build(own, inputs, is_constant, trial, kernel)
                return self._limited(Graph(tuple(inputs), outputs))

        how = (is_constant, self.recipe.precision_of(node)) if harms else None
        trips = node.op in CONTROL and self.most_trips
        key = (self.programs.family_of(node), harms, how, kernel, node.mode, trips)
        return self.programs.for_sizes(key, operands, "cpu", traced, withholds=False)(operands)

    def compiled(self, graph: Graph, trial: Trial) -> CompiledBody:
        """A whole subgraph as one program, which is compiled when it is first called."""
        key = (graph, self._inner_harms(graph, trial), self.most_trips)

        def traced() -> Traced:
            with tracing():
                return self._limited(self._mixed(graph, trial))

        return lambda arguments: self.programs.get(key, arguments, "cpu", traced)(arguments)

    def _limited(self, graph: Graph) -> Traced:
        return Traced(limited(graph, self.most_trips) if self.most_trips else graph, None)

    def _harms(self, node: Node, trial: Trial) -> Hashable:
        if node.op in CONTROL:
            return tuple(self._inner_harms(graph, trial) for graph in subgraphs(node))
        return self._suffered(node, trial)

    def _inner_harms(self, graph: Graph, trial: Trial) -> Hashable:
        return tuple((self._harms(x, trial), self.kernel_of(x, (), trial)) for x in graph.nodes)

    def _suffered(self, node: Node, trial: Trial) -> Harms | Precision:
        found = trial.get(node.source.id) if node.source else None
        if not (node.source and (harms := found.harms if isinstance(found, InKernel) else found)):
            return WIDE
        if isinstance(harms, Precision):
            return Recipe({node.source.id: harms}).precision_of(node) or WIDE
        if "rounding" in harms and (precision := self.recipe.precision_of(node)):
            return precision
        return harms if self.format_of(node) else WIDE

    def _build(
        self,
        node: Node,
        operands: list[Node],
        is_constant: Sequence[bool],
        trial: Trial,
        kernel: Kernel | None,
    ) -> tuple[Node, ...]:
        if node.op in CONTROL:
            return results(with_subgraphs(node, operands, lambda inner: self._mixed(inner, trial)))
        if not (harms := self._suffered(node, trial)):
            if kernel and (kernel.sums or kernel.products != Products()):
                return tuple(map(_widened, kernel_call(retraced(node, operands), operands, kernel)))
            return self.wide(node, operands)
        if isinstance(harms, Precision):  # It reads the values of Python's numbers, to clamp them.
            numbers = _numbers(node)
            call = retraced(node, [numbers.get(at, x) for at, x in enumerate(operands)])
            values = narrowed_call(call, call.inputs, harms, is_constant, kernel)
            types = (wide_type(x.dtype) for x in call["composite"].body.outputs)
            return tuple(map(in_type, values, types))
        if "rounding" in harms:  # The program has it narrow.
            if kernel:
                return tuple(map(_widened, kernel_call(node, operands, kernel)))
            pairs = zip(operands, node.inputs, strict=True)
            values = _results(node.with_inputs([in_type(new, old.dtype) for new, old in pairs]))
            return tuple(map(_widened, values))
        harmed = list(operands)
        for at in rounded_operands(node):
            if not (kernel and at in kernel.joined):
                harmed[at] = self._harmed(node, operands[at], harms, is_constant[at])
        harms = WIDE if kernel and kernel.is_open else harms - {"constants", "operands"}
        return tuple(
            self._harmed(node, x, harms, is_constant=False) if isinstance(x.dtype, Format) else x
            for x in self.wide(node, harmed)
        )

    def _mixed(self, graph: Graph, trial: Trial) -> Graph:
        constants = self.constants(graph)

        def rule(node: Node, operands: list[Node]) -> Rewritten:
            if node.op == "const":
                return _widened(node)
            is_constant = constant_operands(node, constants)
            kernel = self.kernel_of(node, is_constant, trial)
            values = self._build(node, operands, is_constant, trial, kernel)
            return values if node.op in BUNDLES else values[0]

        inputs = tuple(placeholder(wide_type(x.dtype), x.shape) for x in graph.inputs)
        return Graph(inputs, tuple(replay(graph, inputs, rule)))

    def wide(self, node: Node, operands: list[Node]) -> tuple[Node, ...]:
        if not is_narrow(node):
            return _results(node.with_inputs(operands))
        if self.narrowing and is_quantizer(node):
            return tuple(map(_widened, results(retraced(node, operands))))
        inputs = tuple(placeholder(*x.type) for x in node.inputs)
        alone = Graph(inputs, _results(node.with_inputs(inputs)))
        return tuple(replay(wide_throughout(alone), operands))

    def _harmed(self, reader: Node, value: Node, harms: Harms, is_constant: bool) -> Node:
        fmt = self.format_of(reader)
        large, small = (
            ("large constant", "small constant") if is_constant else ("overflow", "underflow")
        )
        is_whole = "operands" in harms or (is_constant and "constants" in harms)
        if not (fmt and (is_whole or large in harms or small in harms)) or (
            is_constant and value.size > HUGE
        ):
            return value
        precision = self.recipe.precision_of(reader)
        edge = precision and precision.edge(0, is_constant=is_constant)
        clamps = bool(edge and (edge.clamps or edge.saturates))
        with inside_body():
            x: Any = Tracer(value if isinstance(value.dtype, Format) else in_type(value, FLOAT64))
            x = x if x.dtype.holds(fmt) else Tracer(in_type(x.node, FLOAT64))
            least = np.inf if is_whole else fmt.smallest_normal if small in harms else 0
            outside = (abs(x) > (fmt.max if large in harms else np.inf)) | (abs(x) < least)
            if is_constant and fmt.has_inf:
                outside = outside & (abs(x) < np.inf)
            rounded = Tracer(in_type(cast(x, fmt, saturate=clamps).node, x.dtype))
            harmed: Any = np.where(outside, rounded, x)
        return in_type(harmed.node, value.dtype)


def held(array: Stored) -> Stored:
    """An input or a constant, in the type that every version has for it."""
    wide = converted(array, wide_type(array.dtype))
    if wide is not array:
        release_pages(array.data)
    return wide


def constant_operands(node: Node, constants: set[Node]) -> tuple[bool, ...]:
    numbers = _numbers(node) if node.op == "call" else {}
    return tuple(x in constants or at in numbers for at, x in enumerate(node.inputs))


def identity(node: Node) -> Hashable:
    """Equal for nodes whose versions are the same programs."""
    if node.op == "call":
        return node["composite"], _number_keys(node)
    return node.op, tuple(node.attributes.items()), tuple(x.type for x in node.inputs)


def _number_keys(call: Node) -> Hashable:
    return tuple((at, x.key(())) for at, x in _numbers(call).items())


def _numbers(call: Node) -> dict[int, Node]:
    """The Python numbers written in a call. `narrow` reads their values, to clamp them."""
    weak = call["composite"].weak
    return {at: x for at, x in enumerate(call.inputs) if weak[at] and x.op == "const"}


def _widened(x: Node) -> Node:
    return in_type(x, wide_type(x.dtype))


def _results(node: Node) -> tuple[Node, ...]:
    return results(node) if node.op in BUNDLES else (node,)
