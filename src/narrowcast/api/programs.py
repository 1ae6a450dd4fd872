"""Tracing a function for its arguments' types, compiling it, and keeping the result."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from narrowcast import forking
from narrowcast.driver.collector import collector_paused
from narrowcast.driver.pipeline import Runnable, compile_graph
from narrowcast.driver.weights import WeightStore
from narrowcast.errors import TraceError
from narrowcast.formats import DType
from narrowcast.formats.rounding import decode
from narrowcast.ir import Graph, Source, current_mode, placeholder
from narrowcast.schedule.access import Strides
from narrowcast.trace import Stored, Tracer, lift, tracing
from narrowcast.trace.context import user_line
from narrowcast.trace.tree import Structure, flatten
from narrowcast.trace.values import check_fits

PROGRAMS_KEPT = 128
"""For each function or model. The least recently used goes first."""

_lock = forking.lock()


class Traced(NamedTuple):
    graph: Graph
    structure: Structure
    """How the graph's outputs nest."""
    demands: Sequence[tuple[int, DType, Source]] = ()
    """The types that arguments which are Python numbers get rounded to, and where."""


class Compiled(NamedTuple):
    runnable: Runnable
    dtypes: list[DType]
    structure: Structure
    demands: Sequence[tuple[int, DType, Source]]

    def __call__(self, arguments: Sequence[Stored]) -> list[Stored]:
        for position, dtype, source in self.demands:
            check_fits(decode(*arguments[position][:2]).item(), dtype, source)
        outputs = self.runnable([argument.data for argument in arguments])
        return list(map(Stored, outputs, self.dtypes))


def trace_function(function: Callable[[list[Tracer]], Any], arguments: Sequence[Stored]) -> Traced:
    tracers = [Tracer(placeholder(x.dtype, x.data.shape), x.weak) for x in arguments]
    inputs = {tracer.node: position for position, tracer in enumerate(tracers)}
    with tracing() as trace:
        trace.inputs = inputs
        leaves, structure = flatten(function(tracers))
        graph = Graph(tuple(inputs), tuple(lift(leaf).node for leaf in leaves))
    if any(node.op == "input" and node not in inputs for node in graph.nodes):
        raise TraceError(
            f"{user_line()}: the function used a traced value from an earlier call. "
            "Return such a value from its function instead of storing it"
        )
    return Traced(graph, structure, trace.demands)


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
        types = [(dtype, weak, data.shape, data.strides) for data, dtype, weak in arguments]
        key = (static, device, current_mode(), *types)
        with _lock:
            if compiled := self._compiled.get(key):
                self._compiled.move_to_end(key)
                return compiled
        graph, structure, demands = trace()
        with collector_paused():
            runnable = compile_graph(graph, list(map(strides_of, arguments)), device, self.weights)
        compiled = Compiled(runnable, [x.dtype for x in graph.outputs], structure, demands)
        with _lock:
            self._compiled[key] = compiled
            self.shortcuts.clear()
            is_full = len(self._compiled) > self._capacity
            oldest = self._compiled.popitem(last=False) if is_full else None
        del oldest  # Not under the lock: unloading its kernels may have to wait for LLVM.
        return compiled

    def add_shortcut(self, key: Hashable, compiled: Compiled) -> None:
        if len(self.shortcuts) >= 2 * self._capacity:
            self.shortcuts.clear()
        self.shortcuts[key] = compiled
