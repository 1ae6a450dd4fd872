"""Tracers: arrays without values, which build a graph as a function computes with them."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from narrowcast.errors import TraceError
from narrowcast.formats import DType
from narrowcast.ir import (
    Graph,
    Node,
    Shape,
    Source,
    ancestors,
    constant,
    placeholder,
    replay,
    rewrite,
    with_subgraphs,
)
from narrowcast.trace.operand import Operand
from narrowcast.trace.values import stored

if TYPE_CHECKING:
    from narrowcast.trace.operation import Form


class Tracer(Operand):
    """Stands for an array while a function is traced."""

    __slots__ = ("node", "weak")

    def __init__(self, node: Node, weak: bool = False) -> None:
        self.node = node
        self.weak = weak

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @staticmethod
    def _apply(form: Form, operands: list[Any]) -> Any:
        return form.record([lift(operand) for operand in operands])

    def __repr__(self) -> str:
        return f"Tracer({self.node.type})"

    def _refuse(self, use: str, remedy: str) -> NoReturn:
        if self.weak:
            remedy = "Python numbers are traced; name this argument in static_argnames"
        raise TraceError(
            f"{user_line()}: {use} needs a concrete value; got a traced {self.node.type}. {remedy}"
        )

    def __bool__(self) -> bool:
        self._refuse("a branch", "Use np.where to choose between values")

    def __index__(self) -> int:
        self._refuse("a size, axis or Python integer", "Pass it as a static argument")

    def __float__(self) -> float:
        self._refuse("a Python float", "Use NumPy's functions, not the math module's")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        remedy = "Write np.stack([a, b]) for np.array([a, b]), and np.take(t, i, 0) for t[i]"
        self._refuse("a NumPy array", remedy)


@dataclass
class Trace:
    """The state that lasts while one whole program is traced."""

    source_ids: Iterator[int] = field(default_factory=itertools.count)
    copies: dict[int, Node] = field(default_factory=dict)
    """The constant made from each closed-over array, by its `id`, so that it is copied once."""
    demands: list[tuple[Node, DType, Source]] = field(default_factory=list)
    """The types that traced Python numbers are given, which each call checks them against."""


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def active_trace() -> Trace | None:
    return _trace.get()


@contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace()
    token = _trace.set(trace)
    try:
        yield trace
    finally:
        _trace.reset(token)


def lift(value: Any) -> Tracer:
    """`value` as a tracer. A concrete value becomes a constant, by copy."""
    if isinstance(value, Tracer):
        return value
    data, dtype, weak = stored(value)
    trace = _trace.get()
    copies = trace.copies if trace and data.size > 1 else {}
    known = copies.get(id(value))
    if known is None or known.dtype != dtype or not np.array_equal(known["value"].data, data):
        known = copies[id(value)] = constant(np.array(data, order="C"), dtype)
    return Tracer(known, weak)


def trace_nested(
    function: Callable[..., Sequence[Tracer]], like: Sequence[Tracer]
) -> tuple[Graph, list[Node]]:
    """Trace `function` into a graph of its own, on arguments of the same types as `like`.

    Also returns the outer nodes that it closed over. They are further inputs of the graph.
    """
    boundary = placeholder(np.dtype(bool), ()).serial
    arguments = [Tracer(placeholder(value.dtype, value.shape), value.weak) for value in like]
    outputs = [output.node for output in function(*arguments)]

    def is_outer(node: Node) -> bool:
        return node.serial < boundary and node.op != "const"

    nodes = ancestors(outputs, stop=is_outer)
    captured = {node: placeholder(node.dtype, node.shape) for node in nodes if is_outer(node)}
    inner = dict(captured)
    for node in nodes:
        if node not in captured:
            inner[node] = node.with_inputs([inner[operand] for operand in node.inputs])
    inputs = (*(argument.node for argument in arguments), *captured.values())
    return Graph(inputs, tuple(inner[output] for output in outputs)), list(captured)


def splice(graph: Graph, arguments: Sequence[Node]) -> list[Tracer]:
    """Add `graph` to the program being traced. Its source operations get new ids there."""
    trace = _trace.get() or Trace()

    def renumbered(node: Node, inputs: list[Node]) -> Node:
        if node.op == "call" and node.source:
            return node.with_inputs(inputs, node.source._replace(id=next(trace.source_ids)))
        return with_subgraphs(node, inputs, lambda inner: rewrite(inner, renumbered))

    return [Tracer(output) for output in replay(graph, arguments, renumbered)]


_LIBRARY_FOLDERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
)


def user_line() -> str:
    """The `file:line` of the innermost caller outside narrowcast and NumPy."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
