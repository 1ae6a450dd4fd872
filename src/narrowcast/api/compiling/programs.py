"""Tracing a function for its arguments' types, compiling it, and keeping the result."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from narrowcast.api.compiling.arguments import SeparateMemory, bytes_of
from narrowcast.api.compiling.families import Call, History, strides_of
from narrowcast.api.compiling.growing import as_dense, growing
from narrowcast.api.compiling.revised import revised
from narrowcast.backends.protocol import Runnable
from narrowcast.backends.registry import backend_of
from narrowcast.backends.weights import WeightStore
from narrowcast.driver.pipeline import Reuse, compile_general, compile_graph, compile_reusing
from narrowcast.errors import TraceError
from narrowcast.formats import Data, DType
from narrowcast.ir import Constant, Graph, Shape, Source, current_mode, make, placeholder, subgraphs
from narrowcast.ir.sizes import Scope, active_scope, examples
from narrowcast.ir.sizes.reading import reader
from narrowcast.ops.casts import idle_roundings
from narrowcast.support import forking
from narrowcast.trace import Stored, Tracer, active_trace, lift, tracing
from narrowcast.trace.context import user_line, warn
from narrowcast.trace.layouts import order_of
from narrowcast.trace.tracer import tracer_like
from narrowcast.trace.tree import Structure, flatten
from narrowcast.trace.values import check_fits
from narrowcast.transforms.appending import Derivation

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
    """What the function took from outside."""
    outside: Sequence[Stored] = ()
    """Arrays from there, which are the graph's last inputs. Each call has others like them."""


class Compiled(NamedTuple):
    runnable: Runnable
    dtypes: list[DType]
    structure: Structure
    checks: Sequence[Check]
    reads: OutsideReads | None
    shapes: Sequence[Shape]
    withholds: bool
    """Whether it takes what is `Withheld` as it is, and some of its results are."""

    def __call__(self, arguments: Sequence[Stored]) -> list[Stored]:
        arrays = [x.data if self.withholds else as_dense(x.data) for x in arguments]
        for check in self.checks:
            check(arrays)
        return list(map(Stored, self.runnable(arrays), self.dtypes))


def trace_function(
    function: Callable[[list[Tracer]], Any],
    arguments: Sequence[Stored],
    shapes: Sequence[Shape] | None = None,
    *,
    as_numpy: bool = False,
) -> Traced:
    """`shapes` replace the arguments' own. Results are row-major, or laid out `as_numpy` would."""
    pairs = zip(arguments, shapes or [x.data.shape for x in arguments], strict=True)
    tracers = [tracer_like(placeholder(t, shape), x, weak) for (x, t, weak), shape in pairs]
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


def _to_compile(traced: Traced) -> Graph:
    if outer := active_trace():
        outer.evaluated |= constants_in(traced.graph)
    return _transposed(traced.graph, traced.orders) if traced.orders else traced.graph


def _finisher(
    traced: Traced,
) -> Callable[[Runnable, Sequence[Stored], Sequence[Shape], Reuse], Compiled]:
    """What makes a `Compiled` of the graph's code. It holds neither the graph nor any array."""
    graph, structure, checks, written, orders, reads, outside = traced
    dtypes, further = [x.dtype for x in graph.outputs], list(map(bytes_of, outside))

    def finish(
        runnable: Runnable, arguments: Sequence[Stored], shapes: Sequence[Shape], reuse: Reuse
    ) -> Compiled:
        own = list(checks)
        if written and len(arguments) + len(further) > 1:
            own.append(SeparateMemory(written, [*map(bytes_of, arguments), *further]))
        runnable = _turned_back(runnable, orders) if orders else runnable
        if withholds := bool(reuse.growths or reuse.revisions):
            runnable = _withholding(runnable, reuse, shapes)
        return Compiled(runnable, dtypes, structure, own, reads, shapes, withholds)

    return finish


def _withholding(rewritten: Runnable, reuse: Reuse, shapes: Sequence[Shape]) -> Runnable:
    def on_memory(arguments: Sequence[Data]) -> list[Data]:
        return rewritten(list(map(as_dense, arguments)))

    run: Runnable = on_memory
    if reuse.growths:
        run = growing(run, reuse.growths, shapes, _derived_rows)
    return revised(run, reuse.revisions, _derived_rows) if reuse.revisions else run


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


TraceFor = Callable[[Sequence[Shape]], Traced]
"""Traces for arguments of these shapes, whose sizes may vary."""


class Programs:
    """The compiled forms of one function or model."""

    def __init__(self, weights: WeightStore | None = None, capacity: int = PROGRAMS_KEPT) -> None:
        self.weights = WeightStore() if weights is None else weights
        self._capacity = capacity
        self._compiled: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._histories: OrderedDict[Hashable, History[Compiled]] = OrderedDict()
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

    def for_sizes(
        self,
        static: Hashable,
        arguments: Sequence[Stored],
        device: str,
        trace: TraceFor,
        is_current: Callable[[Compiled], bool] = lambda compiled: True,
        *,
        withholds: bool = True,
    ) -> Compiled:
        """Like `get`, but once a second shape has come, one program serves a range of them.

        `trace` must depend on the arguments' sizes only through the shapes that it is given. If it
        raises on sizes that vary, it is called again on plain ones. If it `withholds`, results
        may be `Withheld`, which `as_arrays` wraps and `held_on` unwraps.
        """
        key = self.key(static, arguments, device)
        if (compiled := self.find(key)) and is_current(compiled):
            return compiled

        def exactly() -> Compiled:
            traced = trace([x.data.shape for x in arguments])
            return self.add(key, traced, arguments, device, reuses=takes_sizes and withholds)

        if not (takes_sizes := backend_of(device).takes_sizes) or active_scope():
            return exactly()
        history = self._history(static, arguments)
        call = history.call(arguments, withholds)
        if (compiled := history.find(call)) and not is_current(compiled):
            history.forget()
            compiled = None
        has_failed = False
        try:
            compiled = compiled or self._general(history, call, device, trace)
        except Exception:  # The exact trace has the error that is the user's, if there is one.
            has_failed = True
        compiled = self._keep(key, compiled) if compiled else exactly()
        if has_failed:
            history.note_failure()
        history.results = set(compiled.shapes)
        return compiled

    def _history(self, static: Hashable, arguments: Sequence[Stored]) -> History[Compiled]:
        kind = (static, current_mode(), *((t, weak, len(x.shape)) for x, t, weak in arguments))
        with _lock:
            history = self._histories.setdefault(kind, History())
            self._histories.move_to_end(kind)
            is_full = len(self._histories) > self._capacity
            dropped = self._histories.popitem(last=False) if is_full else None
        del dropped
        return history

    def _general(
        self, history: History[Compiled], first: Call, device: str, trace: TraceFor
    ) -> Compiled | None:
        """Add a family to `history`, if one is worth making."""
        with Scope().opened() as scope:
            if (layouts := history.layouts(scope, first)) is None:
                return None
            traced = trace([layout.shape for layout in layouts])
            strides = [*(layout.strides for layout in layouts), *map(strides_of, traced.outside)]
            graph = _to_compile(traced)
            if not (made := compile_general(graph, strides, device, self.weights, first.fed_back)):
                return None
            program, reuse = made
            described = [x for layout in layouts for part in layout for x in part]
            results = [x.shape for x in traced.graph.outputs]
            read = reader(scope, described, [*program.sizes, *itertools.chain(*results)])
        finish, ranks = _finisher(traced), list(map(len, results))

        def family(call: Call) -> Compiled | None:
            if reuse.copied & (call.fed_back or set()) or (values := read(call.numbers)) is None:
                return None
            sizes = iter(values[len(program.sizes) :])
            shapes = [tuple(itertools.islice(sizes, rank)) for rank in ranks]
            return finish(program.at(values[: len(program.sizes)]), call.arguments, shapes, reuse)

        history.add(family)
        return family(first)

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
        self,
        key: Hashable,
        traced: Traced,
        arguments: Sequence[Stored],
        device: str,
        *,
        reuses: bool = False,
    ) -> Compiled:
        """Compile a program, in place of any that has this key."""
        strides = list(map(strides_of, (*arguments, *traced.outside)))
        request = _to_compile(traced), strides, device, self.weights
        runnable, reuse = (
            compile_reusing(*request) if reuses else (compile_graph(*request), Reuse())
        )
        shapes = [examples(x.shape) for x in traced.graph.outputs]
        return self._keep(key, _finisher(traced)(runnable, arguments, shapes, reuse))

    def _keep(self, key: Hashable, compiled: Compiled) -> Compiled:
        with _lock:
            dropped = self._compiled.pop(key, None)
            self._compiled[key] = compiled
            self.shortcuts.clear()
            if len(self._compiled) > self._capacity:
                dropped = self._compiled.popitem(last=False)[1]
        del dropped  # Not under the lock: unloading its kernels may have to wait for LLVM.
        return compiled

    def add_shortcut(self, key: Hashable, compiled: Compiled) -> None:
        if len(self.shortcuts) >= 2 * self._capacity:
            self.shortcuts.clear()
        self.shortcuts[key] = compiled


_derivations = Programs()


def _derived_rows(derivation: Derivation, rows: Stored) -> Data:
    def trace(shapes: Sequence[Shape]) -> Traced:
        return Traced(derivation.graph(rows.dtype, shapes[0]), None)

    return _derivations.for_sizes(derivation.key, [rows], "cpu", trace)([rows])[0].data
