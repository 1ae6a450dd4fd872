"""What else a report says: which constants were clamped, and where values stop being finite."""

from typing import Any

import numpy as np

from narrowcast.analysis.subject import Subject, run_graph
from narrowcast.formats import Format
from narrowcast.formats.rounding import decode
from narrowcast.ir import Graph, Node, Source, ancestors, subgraphs
from narrowcast.passes.assign import Assignment, Narrowing
from narrowcast.passes.narrow import constant_values
from narrowcast.passes.taps import tap
from narrowcast.trace import Tracer, tracing
from narrowcast.trace.values import overflows


def clamped_constants(wide: Subject, sample: Any, narrowing: Narrowing) -> list[str]:
    fmt, notes = narrowing.fmt, []
    for graph, arguments in wide.graphs(sample):
        readers = _constant_readers(graph, wide.assignment(graph, sample, narrowing))
        with tracing():
            peaks = tuple(_peak(Tracer(node), fmt).node for node in readers)
        results = run_graph(Graph(graph.inputs, peaks), arguments) if peaks else []
        values = (decode(*peak[:2]).item() for peak in results)
        notes += [
            f"{source} reads a constant of magnitude {value:.4g}, which was clamped to "
            f"{fmt.max:.4g}, the largest {fmt} value"
            for source, value in zip(readers.values(), values, strict=True)
            if overflows(value, fmt)
        ]
    return list(dict.fromkeys(notes))  # An unrolled loop reads the same constant on every trip.


def _constant_readers(graph: Graph, assignment: Assignment) -> dict[Node, Source]:
    """The constants that get rounded, and the first operation that reads each."""
    constants = constant_values(graph, assignment)
    readers: dict[Node, Source] = {}
    for node in graph.nodes:
        if node.op in ("cond", "loop"):
            for inner in subgraphs(node):
                for constant, reader in _constant_readers(inner, assignment).items():
                    readers |= dict.fromkeys(_chosen_from(constant), reader)
        elif node.op == "call" and node.source and node.source.id in assignment.formats:
            composite = node["composite"]
            gives_floats = any(isinstance(x.dtype, Format) for x in composite.body.outputs)
            for operand, weak in zip(node.inputs, composite.weak, strict=True):
                rounded = gives_floats if weak else composite.role != "move"
                if (
                    rounded
                    and operand in constants
                    and operand.size
                    and (weak or isinstance(operand.dtype, Format))
                ):
                    readers.setdefault(operand, node.source)
    return readers


def _chosen_from(constant: Node) -> list[Node]:
    """Outside a subgraph, its choices among constants are unknown, so all the candidates count."""
    found, pending = [], [constant]
    while pending:
        node = pending.pop()
        if all(each.op != "input" for each in ancestors([node])):
            found += [node] if node.size else []
        elif node.op == "result" and (call := node.inputs[0]).op == "call":
            indices = call["composite"].indices
            pending += [x for at, x in enumerate(call.inputs) if at not in indices]
    return found


def _peak(x: Tracer, fmt: Format) -> Any:
    """The largest magnitude, apart from NaN, and from an Inf that `fmt` holds."""
    magnitude = abs(x.astype(x.dtype.wide if isinstance(x.dtype, Format) else "f64"))
    counts: Any = magnitude < np.inf if fmt.has_inf else magnitude <= np.inf
    return np.max(np.where(counts, magnitude, 0))


def first_not_finite(wide: Subject, narrow: Subject, sample: Any) -> list[str]:
    """Names the first operation whose results are all finite when wide, and are not when narrow."""
    spoiled = _not_finite(narrow, sample)
    if spoiled:
        harmless = {(source.op, source.name) for source in _not_finite(wide, sample)}
        spoiled = [source for source in spoiled if (source.op, source.name) not in harmless]
    return [
        f"{source} is the first to give Inf or NaN where the wide run does not"
        for source in spoiled[:1]
    ]


def _not_finite(subject: Subject, sample: Any) -> list[Source]:
    def all_finite(_: Source, value: Node) -> list[Node]:
        is_float = isinstance(value.dtype, Format)
        return [(abs(Tracer(value)) < np.inf).all().node] if is_float else []

    spoiled: list[Source] = []
    for graph, arguments in subject.graphs(sample):
        with tracing():
            tapped, sources = tap(graph, all_finite)
        flags = run_graph(tapped, arguments)[len(graph.outputs) :] if sources else []
        pairs = zip(sources, flags, strict=True)
        spoiled += sorted(source for source, flag in pairs if not flag.data)
    return spoiled
