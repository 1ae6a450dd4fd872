"""Tracing a function for its arguments' types, compiling it, and keeping the result."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from narrowcast.api.compiling.arguments import SeparateMemory
from narrowcast.backends.protocol import Runnable
from narrowcast.backends.weights import WeightStore
from narrowcast.driver.pipeline import compile_graph
from narrowcast.errors import TraceError
from narrowcast.formats import Data, DType
from narrowcast.ir import Constant, Graph, Source, current_mode, make, placeholder, subgraphs
from narrowcast.ops.casts import idle_roundings
from narrowcast.schedule.access import Strides
from narrowcast.support import forking
from narrowcast.trace import Stored, Tracer, active_trace, lift, tracing
from narrowcast.trace.context import user_line, warn
from narrowcast.trace.layouts import order_of
from narrowcast.trace.tracer import tracer_like
from narrowcast.trace.tree import Structure, flatten
from narrowcast.trace.values import check_fits

PROGRAMS_KEPT = 128
"""For each function or model. The least recently used goes first."""

_lock = forking.lock()


Check = Callable[[Sequence[Data]], None]
"""Looks at the arguments of a call before it runs, and may warn or raise."""


class OutsideReads(Protocol):
    """What a function took from its surroundings, which `api.surroundings` finds and checks."""

    is_lasting: bool
    found: Any

    def arrays(self, function: Callable[..., Any], statics: Sequence[Any]) -> list[Any] | None: ...


class Traced(NamedTuple):
    graph: Graph
    structure: Structure
    """How the graph's outputs nest."""
    checks: Sequence[Check] = ()
    written: Collection[int] = ()
    """The arguments whose copies the function writes to."""
    orders: Sequence[tuple[int, ...]] = ()
    """If given, the order in memory of each result's axes."""
    reads: OutsideReads | None = None
    """What the function took from outside. The graph's last inputs are arrays from there."""


class Compiled(NamedTuple):
    runnable: Runnable
    dtypes: list[DType]
    structure: Structure
    checks: Sequence[Check]
    reads: OutsideReads | None

    def __call__(self, arguments: Sequence[Stored]) -> list[Stored]:
        arrays = [argument.data for argument in arguments]
        for check in self.checks:
            check(arrays)
        return list(map(Stored, self.runnable(arrays), self.dtypes))


def trace_function(
    function: Callable[[list[Tracer]], Any], arguments: Sequence[Stored], *, as_numpy: bool = False
) -> Traced:
    """Results are row-major, unless they are to be laid out `as_numpy` would."""
    tracers = [tracer_like(placeholder(t, x.shape), x, weak) for x, t, weak in arguments]
    inputs = {tracer.node: position for position, tracer in enumerate(tracers)}
    with tracing() as trace:
        trace.inputs = inputs
        leaves, structure = flatten(function(tracers))
        outputs = list(map(lift, leaves))
    graph = Graph(tuple(inputs), tuple(output.node for output in outputs))
    if any(node.op == "input" and node not in inputs for node in graph.nodes):
        raise TraceError(
            f"{user_line()}: the function used a traced value from an earlier call. "
            "Return such a value from its function instead of storing it"
        )
    checks: list[Check] = [
        partial(_check_number, at, np.dtype(arguments[at].dtype.type), dtype, source)
        for at, dtype, source in trace.demands
    ]
    checks += [partial(_warn, message) for message in dict.fromkeys(idle_roundings(graph))]
    is_reordered = as_numpy and any(x._strides for x in outputs)
    orders = [order_of(x._layout().strides) for x in outputs] if is_reordered else []
    return Traced(graph, structure, checks, trace.written, orders)


def _check_number(
    position: int, own: np.dtype[Any], dtype: DType, source: Source, arrays: Sequence[Data]
) -> None:
    check_fits(arrays[position].view(own).item(), dtype, source)


def _warn(message: str, arrays: Sequence[Data]) -> None:
    warn(message)


def _transposed(graph: Graph, orders: Sequence[tuple[int, ...]]) -> Graph:
    pairs = zip(graph.outputs, orders, strict=True)
    return Graph(graph.inputs, tuple(make("transpose", x, axes=order) for x, order in pairs))


def _turned_back(runnable: Runnable, orders: Sequence[tuple[int, ...]]) -> Runnable:
    inverses = [tuple(map(order.index, range(len(order)))) for order in orders]

    def run(arrays: Sequence[Data]) -> list[Data]:
        return [x.transpose(axes) for x, axes in zip(runnable(arrays), inverses, strict=True)]

    return run


def constants_in(graph: Graph) -> set[Constant]:
    """Those of its loops and branches too."""
    bodies = (inner for x in graph.nodes if x.op in ("cond", "loop") for inner in subgraphs(x))
    return {x["value"] for x in graph.nodes if x.op == "const"}.union(*map(constants_in, bodies))


def strides_of(argument: Stored) -> Strides:
    data = argument.data
    pairs = zip(data.shape, data.strides, strict=True)
    return tuple(stride // data.itemsize if size > 1 else 0 for size, stride in pairs)


class Programs:
    """The compiled forms of one function or model."""

    def __init__(self, weights: WeightStore | None = None, capacity: int = PROGRAMS_KEPT) -> None:
        self.weights = WeightStore() if weights is None else weights
        self._capacity = capacity
        self._compiled: OrderedDict[Hashable, Compiled] = OrderedDict()
        self.shortcuts: dict[Hashable, Compiled] = {}
        """Emptied by each new program, so that those still in use come through `get` again."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code belongs to one process, so a copy starts empty."""
        return Programs, (None, self._capacity)

    def get(
        self,
        static: Hashable,
        arguments: Sequence[Stored],
        device: str,
        trace: Callable[[], Traced],
    ) -> Compiled:
        """The program for these arguments. `static` is all else that `trace` depends on."""
        key = self.key(static, arguments, device)
        return self.find(key) or self.add(key, trace(), arguments, device)

    @staticmethod
    def key(static: Hashable, arguments: Sequence[Stored], device: str) -> Hashable:
        types = [(dtype, weak, data.shape, data.strides) for data, dtype, weak in arguments]
        return (static, device, current_mode(), *types)

    def find(self, key: Hashable) -> Compiled | None:
        with _lock:
            if compiled := self._compiled.get(key):
                self._compiled.move_to_end(key)
            return compiled

    def add(
        self, key: Hashable, traced: Traced, arguments: Sequence[Stored], device: str
    ) -> Compiled:
        """Compile a program, in place of any that has this key."""
        compiled = self._compile(traced, arguments, device)
        with _lock:
            dropped = self._compiled.pop(key, None)
            self._compiled[key] = compiled
            self.shortcuts.clear()
            if len(self._compiled) > self._capacity:
                dropped = self._compiled.popitem(last=False)[1]
        del dropped  # Not under the lock: unloading its kernels may have to wait for LLVM.
        return compiled

    def _compile(self, traced: Traced, arguments: Sequence[Stored], device: str) -> Compiled:
        graph, structure, checks, written, orders, reads = traced
        if outer := active_trace():
            outer.evaluated |= constants_in(graph)
        if written and len(arguments) > 1:
            checks = [*checks, SeparateMemory(written, [argument.data for argument in arguments])]
        graph = _transposed(graph, orders) if orders else graph
        runnable = compile_graph(graph, list(map(strides_of, arguments)), device, self.weights)
        runnable = _turned_back(runnable, orders) if orders else runnable
        return Compiled(runnable, [x.dtype for x in graph.outputs], structure, checks, reads)

    def add_shortcut(self, key: Hashable, compiled: Compiled) -> None:
        if len(self.shortcuts) >= 2 * self._capacity:
            self.shortcuts.clear()
        self.shortcuts[key] = compiled
