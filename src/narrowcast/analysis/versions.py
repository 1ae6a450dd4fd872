"""Run one source operation by itself: wide, narrow, or wide with just one of the format's harms.

An operation has the same operand and result types in every version, the wide program's, so any mix
of versions fits together. Each is compiled once for its types, so layers share programs, and trying
another mix compiles nothing. By rule 1 of the numerics, fusion would not change a bit.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from narrowcast.analysis.statistics import converted
from narrowcast.api.programs import Programs, Traced
from narrowcast.formats import FLOAT64, DType, Format, wide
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
from narrowcast.library.casts import cast
from narrowcast.passes.assign import Assignment, Narrowing, assign
from narrowcast.passes.narrow import constant_values, narrow, only_moves
from narrowcast.passes.widen import wide_throughout
from narrowcast.trace import Stored, Tracer, tracing
from narrowcast.trace.operation import inside_body

Harm = Literal["large constant", "small constant", "overflow", "underflow", "rounding"]
"""`rounding` is the real narrow operation. The others round only what is outside the range."""
Harms = frozenset[Harm]
Plan = Mapping[int, Harms]
"""What each source operation suffers, by its id. The rest are wide."""
Body = Callable[[list[Stored]], list[Stored]]

WIDE: Harms = frozenset()
NARROW: Harms = frozenset(["rounding"])

_PROGRAMS_KEPT = 512
_CONSTANT = Source(-1, "constant", "")


class Versions:
    def __init__(self, narrowing: Narrowing | None) -> None:
        """With no `narrowing`, the graphs are narrow already, and the wide versions are made."""
        self.narrowing = narrowing
        self._assignment = Assignment({}, frozenset())
        self._programs = Programs(capacity=_PROGRAMS_KEPT)

    def assign(self, outline: Outline) -> None:
        """Decide what is narrow in the program whose operations come next."""
        self._assignment = assign(outline, self.narrowing or Narrowing(FLOAT64))

    def constants(self, graph: Graph) -> set[Node]:
        return constant_values(graph, self._assignment)

    def held(self, array: Stored) -> Stored:
        """An input or a constant, in the type that the wide program has for it."""
        return converted(array, self._wide_type(array.dtype))

    def _wide_type(self, dtype: DType) -> DType:
        return dtype if self.narrowing or not isinstance(dtype, Format) else wide(dtype)

    def format_of(self, node: Node) -> Format | None:
        """The format that an operation rounds to, if it rounds."""
        if not (node.source and computes(node)):
            return None
        if self.narrowing is None:
            formats = [x.dtype for x in _results(node) if isinstance(x.dtype, Format)]
            return next((fmt for fmt in formats if fmt != fmt.wide), None)
        if node.op != "call" or (node.inputs and all(node["composite"].weak)):
            return None
        return self._assignment.formats.get(node.source.id)

    def run(
        self, node: Node, operands: Sequence[Stored], constants: set[Node], plan: Plan
    ) -> list[Stored]:
        harms = self._harms(node, plan)
        is_constant = constant_operands(node, constants)

        def traced() -> Traced:
            inputs = [placeholder(x.dtype, x.data.shape) for x in operands]
            with tracing(), math_mode(node.mode):
                outputs = self._build(node, inputs, is_constant, plan)
            return Traced(Graph(tuple(inputs), outputs), None)

        key = (_identity(node), harms, is_constant if harms else None, node.mode)
        return self._programs.get(key, operands, "cpu", traced)(operands)

    def compiled(self, graph: Graph, plan: Plan) -> Body:
        """A whole subgraph as one program, which is compiled when it is first called."""
        key = (graph, tuple(self._harms(node, plan) for node in graph.nodes))

        def traced() -> Traced:
            with tracing():
                return Traced(self._mixed(graph, plan), None)

        return lambda arguments: self._programs.get(key, arguments, "cpu", traced)(arguments)

    def _harms(self, node: Node, plan: Plan) -> Hashable:
        if node.op in ("cond", "loop"):
            inner = (x for graph in subgraphs(node) for x in graph.nodes)
            return tuple(self._harms(x, plan) for x in inner)
        return plan.get(node.source.id, WIDE) if node.source and self.format_of(node) else WIDE

    def _build(
        self, node: Node, operands: list[Node], is_constant: Sequence[bool], plan: Plan
    ) -> tuple[Node, ...]:
        if node.op in ("cond", "loop"):
            return results(with_subgraphs(node, operands, lambda inner: self._mixed(inner, plan)))
        fmt = self.format_of(node)
        harms = plan.get(node.source.id, WIDE) if node.source and fmt else WIDE
        if not (fmt and harms):
            return self._wide(node, operands)
        if "rounding" in harms:
            return self._narrow(node, operands, is_constant, fmt)
        harmed = list(operands)
        for at in rounded_operands(node):
            harmed[at] = self._harmed(operands[at], fmt, harms, is_constant[at])
        return tuple(
            self._harmed(x, fmt, harms, is_constant=False) if isinstance(x.dtype, Format) else x
            for x in self._wide(node, harmed)
        )

    def _mixed(self, graph: Graph, plan: Plan) -> Graph:
        constants = self.constants(graph)

        def rule(node: Node, operands: list[Node]) -> Rewritten:
            if node.op == "const":
                return _cast(node, self._wide_type(node.dtype))
            values = self._build(node, operands, constant_operands(node, constants), plan)
            return values if node.op in BUNDLES else values[0]

        inputs = tuple(placeholder(self._wide_type(x.dtype), x.shape) for x in graph.inputs)
        return Graph(inputs, tuple(replay(graph, inputs, rule)))

    def _wide(self, node: Node, operands: list[Node]) -> tuple[Node, ...]:
        if self.narrowing:
            return _results(node.with_inputs(operands))
        inputs = tuple(placeholder(*x.type) for x in node.inputs)
        alone = Graph(inputs, _results(node.with_inputs(inputs)))
        return tuple(replay(wide_throughout(alone), operands))

    def _narrow(
        self, node: Node, operands: list[Node], is_constant: Sequence[bool], fmt: Format
    ) -> tuple[Node, ...]:
        if self.narrowing is None:
            rounded = [
                _cast(new, old.dtype) for new, old in zip(operands, node.inputs, strict=True)
            ]
            values = _results(node.with_inputs(rounded))
            return tuple(_cast(x, self._wide_type(x.dtype)) for x in values)
        assert node.source
        inputs = [placeholder(*x.type) for x in node.inputs]
        seen = [_as_constant(x) if flag else x for x, flag in zip(inputs, is_constant, strict=True)]
        for at, number in _numbers(node).items():
            seen[at] = number
        alone = Graph(tuple(inputs), _results(node.with_inputs(seen)))
        assignment = Assignment({node.source.id: fmt}, frozenset([_CONSTANT.id]))
        return tuple(replay(narrow(alone, assignment, self.narrowing), operands))

    def _harmed(self, node: Node, fmt: Format, harms: Harms, is_constant: bool) -> Node:
        large, small = (
            ("large constant", "small constant") if is_constant else ("overflow", "underflow")
        )
        if large not in harms and small not in harms:
            return node
        clamps = self.narrowing is not None and (is_constant or self.narrowing.saturate)
        with inside_body():
            x: Any = Tracer(_cast(node, FLOAT64))
            outside = (abs(x) > (fmt.max if large in harms else np.inf)) | (
                abs(x) < (fmt.smallest_normal if small in harms else 0)
            )
            if is_constant and fmt.has_inf:
                outside = outside & (abs(x) < np.inf)
            rounded = Tracer(_cast(cast(x, fmt, saturate=clamps).node, FLOAT64))
            harmed: Any = np.where(outside, rounded, x)
        return _cast(harmed.node, node.dtype)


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
    gives_floats = any(isinstance(x.dtype, Format) for x in composite.body.outputs)
    return [
        at
        for at, x in enumerate(node.inputs)
        if at not in composite.indices
        and (gives_floats if composite.weak[at] else isinstance(x.dtype, Format))
    ]


def constant_operands(node: Node, constants: set[Node]) -> tuple[bool, ...]:
    numbers = _numbers(node) if node.op == "call" else {}
    return tuple(x in constants or at in numbers for at, x in enumerate(node.inputs))


def _identity(node: Node) -> Hashable:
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
    identity: Composite = Composite(
        "constant", Graph((inner,), (inner,)), "compute", (False,), frozenset(), lambda _: identity
    )
    return results(make("call", x, composite=identity, source=_CONSTANT))[0]


def _results(node: Node) -> tuple[Node, ...]:
    return results(node) if node.op in BUNDLES else (node,)


def _cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else make("cast", x, dtype=dtype)
