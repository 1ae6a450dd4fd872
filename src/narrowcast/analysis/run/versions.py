"""Run one source operation by itself: wide, narrow, or wide with just one of the format's harms.

An operation has the same operand and result types in every version, float32 or wider, so any mix
of versions fits together. Each is compiled once for its types, so layers share programs, and trying
another mix compiles nothing. By rule 1 of the numerics, fusion would not change a bit.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from narrowcast.analysis.measure.statistics import converted
from narrowcast.api.compiling.programs import Programs, Traced
from narrowcast.formats import FLOAT64, DType, Format
from narrowcast.ir import (
    BUNDLES,
    Composite,
    Graph,
    Node,
    Outline,
    Rewritten,
    Source,
    make,
    math_mode,
    placeholder,
    replay,
    results,
    subgraphs,
    with_subgraphs,
)
from narrowcast.ir.traits import rounds_number
from narrowcast.ops.casts import cast
from narrowcast.support.memory import release_pages
from narrowcast.trace import Stored, Tracer, tracing
from narrowcast.trace.operation import inside_body
from narrowcast.transforms.precision.assign import Assignment, Narrowing, assign
from narrowcast.transforms.precision.narrow import constant_values, narrow, only_moves
from narrowcast.transforms.precision.widen import (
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
Plan = Mapping[int, Harms]
"""What each source operation suffers, by its id. The rest are wide."""
Body = Callable[[list[Stored]], list[Stored]]

WIDE: Harms = frozenset()
NARROW: Harms = frozenset(["rounding"])
RANGE: Harms = frozenset(["large constant", "small constant", "overflow", "underflow"])

CONTROL = ("cond", "loop")
PROGRAMS_KEPT = 1024
HUGE = 2**26
"""A weight of more elements is never copied but to round it for real."""
_CONSTANT = Source(-1, "constant", "")


class Versions:
    def __init__(self, narrowing: Narrowing | None, outline: Outline, programs: Programs) -> None:
        """With no `narrowing`, an operation is as narrow as the program has it.

        `programs` may be shared with any other `Versions` of the same narrowing.
        """
        self.narrowing, self.programs = narrowing, programs
        assignment = assign(outline, narrowing or Narrowing(FLOAT64))
        self.assignment = assignment if narrowing else assignment._replace(formats={})
        self.most_trips: int | None = None
        """After which a loop that decides its own end is stopped."""

    def constants(self, graph: Graph) -> set[Node]:
        return constant_values(graph, self.assignment)

    def format_of(self, node: Node) -> Format | None:
        """The format that an operation rounds to, if it rounds."""
        if not (node.source and computes(node)) or node.source.id in self.assignment.kept:
            return None
        if self._is_narrowed(node):
            return self.assignment.formats[node.source.id]
        if self.narrowing and is_quantizer(node):
            return None
        formats = [x.dtype for x in _results(node) if isinstance(x.dtype, Format)]
        if not formats and node.op == "call":  # A comparison is as narrow as what it reads.
            formats = [x.dtype for x in node.inputs if isinstance(x.dtype, Format)]
        return next((fmt for fmt in formats if fmt != fmt.wide), None)

    def _is_narrowed(self, node: Node) -> bool:
        """Whether the narrowing decides its format. Python's numbers among themselves have none."""
        if node.op != "call" or (node.inputs and all(node["composite"].weak)):
            return False
        return node.source is not None and node.source.id in self.assignment.formats

    def run(
        self, node: Node, operands: Sequence[Stored], constants: set[Node], plan: Plan
    ) -> list[Stored]:
        harms = self._harms(node, plan)
        is_constant = constant_operands(node, constants)

        def traced() -> Traced:
            inputs = [placeholder(x.dtype, x.data.shape) for x in operands]
            with tracing(), math_mode(node.mode):
                outputs = self._build(node, inputs, is_constant, plan)
                return self._limited(Graph(tuple(inputs), outputs))

        how = (is_constant, self._is_narrowed(node)) if harms else None
        key = (identity(node), harms, how, node.mode, node.op in CONTROL and self.most_trips)
        return self.programs.get(key, operands, "cpu", traced)(operands)

    def compiled(self, graph: Graph, plan: Plan) -> Body:
        """A whole subgraph as one program, which is compiled when it is first called."""
        key = (graph, tuple(self._harms(node, plan) for node in graph.nodes), self.most_trips)

        def traced() -> Traced:
            with tracing():
                return self._limited(self._mixed(graph, plan))

        return lambda arguments: self.programs.get(key, arguments, "cpu", traced)(arguments)

    def _limited(self, graph: Graph) -> Traced:
        return Traced(limited(graph, self.most_trips) if self.most_trips else graph, None)

    def _harms(self, node: Node, plan: Plan) -> Hashable:
        if node.op in CONTROL:
            inner = (x for graph in subgraphs(node) for x in graph.nodes)
            return tuple(self._harms(x, plan) for x in inner)
        harms = plan.get(node.source.id, WIDE) if node.source else WIDE
        return harms if harms and self.format_of(node) else WIDE

    def _build(
        self, node: Node, operands: list[Node], is_constant: Sequence[bool], plan: Plan
    ) -> tuple[Node, ...]:
        if node.op in CONTROL:
            return results(with_subgraphs(node, operands, lambda inner: self._mixed(inner, plan)))
        fmt = self.format_of(node)
        harms = plan.get(node.source.id, WIDE) if node.source and fmt else WIDE
        if not (fmt and harms):
            return self.wide(node, operands)
        if "rounding" in harms:
            return self._narrow(node, operands, is_constant, fmt)
        harmed = list(operands)
        for at in rounded_operands(node):
            harmed[at] = self._harmed(node, operands[at], harms, is_constant[at])
        harms -= {"constants", "operands"}
        return tuple(
            self._harmed(node, x, harms, is_constant=False) if isinstance(x.dtype, Format) else x
            for x in self.wide(node, harmed)
        )

    def _mixed(self, graph: Graph, plan: Plan) -> Graph:
        constants = self.constants(graph)

        def rule(node: Node, operands: list[Node]) -> Rewritten:
            if node.op == "const":
                return _widened(node)
            values = self._build(node, operands, constant_operands(node, constants), plan)
            return values if node.op in BUNDLES else values[0]

        inputs = tuple(placeholder(wide_type(x.dtype), x.shape) for x in graph.inputs)
        return Graph(inputs, tuple(replay(graph, inputs, rule)))

    def wide(self, node: Node, operands: list[Node]) -> tuple[Node, ...]:
        if not is_narrow(node):
            return _results(node.with_inputs(operands))
        if self.narrowing and is_quantizer(node):
            return tuple(map(_widened, results(_retyped(node, operands))))
        inputs = tuple(placeholder(*x.type) for x in node.inputs)
        alone = Graph(inputs, _results(node.with_inputs(inputs)))
        return tuple(replay(wide_throughout(alone), operands))

    def _narrow(
        self, node: Node, operands: list[Node], is_constant: Sequence[bool], fmt: Format
    ) -> tuple[Node, ...]:
        if not self._is_narrowed(node):
            pairs = zip(operands, node.inputs, strict=True)
            values = _results(node.with_inputs([_cast(new, old.dtype) for new, old in pairs]))
            return tuple(map(_widened, values))
        assert node.source and self.narrowing
        inputs = [placeholder(*x.type) for x in operands]
        seen = [_as_constant(x) if flag else x for x, flag in zip(inputs, is_constant, strict=True)]
        for at, number in _numbers(node).items():
            seen[at] = number
        alone = Graph(tuple(inputs), results(_retyped(node, seen)))
        assignment = Assignment({node.source.id: fmt}, frozenset([_CONSTANT.id]))
        return tuple(map(_widened, replay(narrow(alone, assignment, self.narrowing), operands)))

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
        saturates = bool(self.narrowing and self.narrowing.saturate)
        clamps = self._is_narrowed(reader) and (is_constant or saturates)
        with inside_body():
            x: Any = Tracer(value if isinstance(value.dtype, Format) else _cast(value, FLOAT64))
            x = x if x.dtype.holds(fmt) else Tracer(_cast(x.node, FLOAT64))
            least = np.inf if is_whole else fmt.smallest_normal if small in harms else 0
            outside = (abs(x) > (fmt.max if large in harms else np.inf)) | (abs(x) < least)
            if is_constant and fmt.has_inf:
                outside = outside & (abs(x) < np.inf)
            rounded = Tracer(_cast(cast(x, fmt, saturate=clamps).node, x.dtype))
            harmed: Any = np.where(outside, rounded, x)
        return _cast(harmed.node, value.dtype)


def held(array: Stored) -> Stored:
    """An input or a constant, in the type that every version has for it."""
    wide = converted(array, wide_type(array.dtype))
    if wide is not array:
        release_pages(array.data)
    return wide


def computes(node: Node) -> bool:
    """Whether an operation has anything to do with floats but move them."""
    if node.op != "call":
        return node.op == "cast" and isinstance(node.dtype, Format)
    body = node["composite"].body
    has_floats = any(isinstance(x.dtype, Format) for x in (*body.inputs, *body.outputs))
    return has_floats and not only_moves(node["composite"])


def rounded_operands(node: Node) -> list[int]:
    """The positions of the operands that a narrow operation would round."""
    if node.op != "call":
        return [0]
    composite: Composite = node["composite"]
    return [
        at
        for at, x in enumerate(node.inputs)
        if at not in composite.indices
        and (rounds_number(composite, at) if composite.weak[at] else isinstance(x.dtype, Format))
    ]


def constant_operands(node: Node, constants: set[Node]) -> tuple[bool, ...]:
    numbers = _numbers(node) if node.op == "call" else {}
    return tuple(x in constants or at in numbers for at, x in enumerate(node.inputs))


def identity(node: Node) -> Hashable:
    """Equal for nodes whose versions are the same programs."""
    if node.op == "call":
        numbers = tuple((at, x.key(())) for at, x in _numbers(node).items())
        return node["composite"], numbers
    return node.op, tuple(node.attributes.items()), tuple(x.type for x in node.inputs)


def _numbers(call: Node) -> dict[int, Node]:
    """The Python numbers written in a call. `narrow` reads their values, to clamp them."""
    weak = call["composite"].weak
    return {at: x for at, x in enumerate(call.inputs) if weak[at] and x.op == "const"}


def _as_constant(x: Node) -> Node:
    """An argument that `narrow` takes for a constant. A real one would be a program of its own."""
    inner = placeholder(*x.type)
    same: Composite = Composite(
        "constant", Graph((inner,), (inner,)), "compute", (False,), frozenset(), lambda _: same
    )
    return results(make("call", x, composite=same, source=_CONSTANT))[0]


def _retyped(call: Node, operands: list[Node]) -> Node:
    composite, dtypes = call["composite"], tuple(x.dtype for x in operands)
    if dtypes != tuple(x.dtype for x in call.inputs):
        composite = composite.retrace(dtypes)
    return make("call", *operands, composite=composite, source=call.source)


def _widened(x: Node) -> Node:
    return _cast(x, wide_type(x.dtype))


def _results(node: Node) -> tuple[Node, ...]:
    return results(node) if node.op in BUNDLES else (node,)


def _cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else make("cast", x, dtype=dtype)
