"""`sweep`: the verdict and the size of the weights, for each of several formats."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from narrowcast.analysis.cluster.workers import Progress, silent
from narrowcast.analysis.measure import MetricLike
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.run.steps import Stepper
from narrowcast.analysis.verdict.comparison import Comparison, Measurement, Numbered
from narrowcast.analysis.verdict.examination import comparison_of, risks_of, workbench
from narrowcast.analysis.verdict.tally import Tally, checked_tolerance
from narrowcast.api.program import program_of
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import Format, FormatLike
from narrowcast.formats.blocks import find_block_format
from narrowcast.formats.units import AccumulatorLike
from narrowcast.ir import Graph, Node, subgraphs
from narrowcast.ir.traits import computes
from narrowcast.support.float_mode import in_default_mode
from narrowcast.transforms.precision.narrowing import Narrowing
from narrowcast.transforms.precision.packing import weight_uses
from narrowcast.transforms.precision.recipe import Recipe

Formats = FormatLike | Iterable[FormatLike]


@dataclass(frozen=True)
class SweepReport(Report):
    weight_bytes: int = 0
    """The float weights, each in the widest format that one of its readers needs."""
    wide_weight_bytes: int = 0


@in_default_mode
def sweep(
    f_or_model: Any,
    inputs: Any,
    formats: Formats | None = None,
    *,
    tolerance: float | None = None,
    metric: MetricLike = None,
    outputs: str | Iterable[str] | None = None,
    reference: Any = None,
    keep: str | Iterable[str] = (),
    weights: Formats | None = None,
    operands: Formats | None = None,
    accumulate: AccumulatorLike | Iterable[AccumulatorLike] | None = None,
    saturate: bool = False,
    autocast: bool = False,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> dict[Any, SweepReport]:
    """A report for each of `formats`, under the key that it was given as.

    The options are `verify`'s, but no causes are looked for. A block format among `formats` stands
    for float32 with those operands. With several `operands`, every pair is tried, under the key
    `(format, operands)`. Likewise with several `weights`, and then several `accumulate`, such as
    cards, which come last in the key. With no `formats`, the key starts with the weights' format.
    """
    patterns, variants = _listed(keep), map(_listed, (formats, operands, weights, accumulate))
    narrowings = {
        key: narrowing_of(fmt, patterns, adding, saturate, rounded, autocast, stored)
        for key, fmt, rounded, stored, adding in _variants(*variants)
    }
    if not narrowings:
        raise ArgumentError("expected at least one format, such as ['bf16', 'f16']; got none")
    progress, tolerance = progress or silent, checked_tolerance(tolerance)
    common = replace(
        comparison_of(program_of(f_or_model), None, metric, outputs, reference), surveys="ranges"
    )
    tallies = {each: Tally(replace(common, narrowing=each)) for each in narrowings.values()}
    labels = {narrowing: label(key) for key, narrowing in narrowings.items()}
    with workbench(common, inputs, scheduler, progress) as (samples, map_):

        def tasks() -> Iterator[tuple[Narrowing, Numbered]]:
            for narrowing in tallies:
                progress(f"running in {labels[narrowing]}")
                yield from ((narrowing, numbered) for numbered in enumerate(samples, start=1))

        for (narrowing, _), measurement in map_(_Comparisons(common), tasks()):
            tallies[narrowing].add(measurement)
        reports = {}
        for key, narrowing in narrowings.items():
            tally, comparison = tallies[narrowing], replace(common, narrowing=narrowing)
            report, stepper = tally.report(tolerance), comparison.run(samples[0]).stepper
            risks = [x for _, x in risks_of(comparison, stepper, tally.observations, narrowing.fmt)]
            narrow, wide = _weight_bytes(stepper)
            fields = vars(replace(report, risks=risks, operations=[]))
            reports[key] = SweepReport(**fields, weight_bytes=narrow, wide_weight_bytes=wide)
    return reports


class _Comparisons:
    """Formats come one after another, so only the latest keeps its rounded weights."""

    def __init__(self, common: Comparison) -> None:
        self._latest = common

    def __call__(self, task: tuple[Narrowing, Numbered]) -> Measurement:
        narrowing, numbered = task
        if narrowing != self._latest.narrowing:
            self._latest = replace(self._latest, narrowing=narrowing)
        return self._latest(numbered)


def label(key: Any) -> str:
    return "+".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _variants(
    formats: list[Any], operands: list[Any], weights: list[Any], sums: list[Any]
) -> Iterator[tuple[Any, Any, Any, Any, Any]]:
    """Each with its key, which has the format, and whatever else there are several of."""
    for fmt in formats or [None] * bool(weights):
        own = [] if find_block_format(fmt) else operands
        choices = own or [None], weights or [None], sums or [None]
        for rounded, stored, adding in itertools.product(*choices):
            key = [fmt] * bool(formats) + [rounded] * (len(own) > 1)
            key += [stored] * (len(weights) > 1 or not formats) + [adding] * (len(sums) > 1)
            yield tuple(key) if len(key) > 1 else key[0], fmt, rounded, stored, adding


def _listed(values: Any) -> list[Any]:
    if values is None:
        return []
    return (
        [values]
        if isinstance(values, str | type) or not isinstance(values, Iterable)
        else list(values)
    )


def _weight_bytes(stepper: Stepper) -> tuple[int, int]:
    """The size of the float weights when narrowed, and as they are. Scalars do not count."""
    needs: dict[Node, float] = {}
    for graph, _ in stepper.graphs:
        for node, bits in _needed_bits(graph, stepper.versions.recipe).items():
            if node.op == "const" and node.size > 1 and isinstance(node.dtype, Format):
                needs[node] = max(needs.get(node, 0), bits)
    narrow = sum(node.size * min(bits, _own_bits(node)) for node, bits in needs.items())
    return round(narrow / 8), round(sum(node.size * _own_bits(node) for node in needs) / 8)


def _needed_bits(graph: Graph, recipe: Recipe) -> dict[Node, float]:
    """For each value, the widest format that a reader wants. Moves pass their readers' wish on."""
    needs: dict[Node, float] = defaultdict(float, {x: _own_bits(x) for x in graph.outputs})
    for node in reversed(graph.nodes):
        wanted = [needs[node]] * len(node.inputs)
        if node.op in ("cond", "loop"):
            inner_graphs = subgraphs(node)
            for inner in inner_graphs:
                for value, bits in _needed_bits(inner, recipe).items():
                    needs[value] = max(needs[value], bits)
            # The last inputs of a subgraph are the operands after the flag.
            places = range(1 - len(node.inputs), 0)
            wanted = [0, *(max(needs[inner.inputs[at]] for inner in inner_graphs) for at in places)]
        elif precision := recipe.precision_of(node):
            edges = precision.edges(node, [True] * len(node.inputs))
            read = {at: (edge.codes or edge.fmt).bits for at, edge in edges.items()}
            if fmt := precision.packed:
                uses = weight_uses(node["composite"], precision.packed_operands).values()
                read |= {use.operand: fmt.bits_each(use.depth) for use in uses}
            wanted = [read.get(at, _own_bits(x)) for at, x in enumerate(node.inputs)]
        elif node.source and computes(node) and node.source.id not in recipe.constants:
            wanted = [_own_bits(x) for x in node.inputs]
        for operand, bits in zip(node.inputs, wanted, strict=True):
            needs[operand] = max(needs[operand], bits)
    return needs


def _own_bits(node: Node) -> float:
    return node.dtype.bits if isinstance(node.dtype, Format) else 0
