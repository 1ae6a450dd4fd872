"""What the samples cannot show, read from the program instead."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from typing import NamedTuple

from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.report.records import RiskKind
from narrowcast.ir import Outline, Source


class Risk(NamedTuple):
    kind: RiskKind
    source: Source
    keep: frozenset[int]
    """The operations that are narrow for nothing but what is at risk."""
    repair: frozenset[int]
    """Those of them that `convert` keeps wide whatever the samples say."""


def risks(outline: Outline, seen: Observations, narrow: Callable[[], set[int]]) -> list[Risk]:
    """`narrow` gives every operation that rounds, whether or not a sample ran it."""
    sources = outline.sources
    positions = list(_positions(outline, seen, sources))
    covered = frozenset[int]().union(*(risk.keep for risk in positions))
    indices = (risk for risk in index_risks(outline, seen, seen.narrow) if not risk.keep <= covered)
    return [*positions, *_untested(outline, seen, sources, narrow), *indices]


def _positions(outline: Outline, seen: Observations, sources: dict[int, Source]) -> Iterator[Risk]:
    """Chains that share an operation are one risk, named after its first arithmetic."""
    merged: list[frozenset[int]] = []
    for chain in seen.positions:
        touched = [other for other in merged if other & chain]
        merged = [*(other for other in merged if other not in touched), chain.union(*touched)]
    casts = outline.casts
    for chain in sorted(merged, key=min):
        if known := chain & sources.keys():  # Another sample of a function may trace otherwise.
            first = min(known, key=lambda x: (x in casts, seen.operations[x].peak <= 1, x))
            yield Risk("position", sources[first], chain, chain)


def _untested(
    outline: Outline,
    seen: Observations,
    sources: dict[int, Source],
    narrow: Callable[[], set[int]],
) -> Iterator[Risk]:
    idle = [block.ids for block in outline.blocks if block.ids.isdisjoint(seen.operations)]
    left = narrow() if idle else set()
    for ids in idle:
        if keep := ids & left:
            left -= keep
            yield Risk("untested", sources[min(keep)], keep, keep)


def index_risks(outline: Outline, seen: Observations, narrow: set[int]) -> Iterator[Risk]:
    """A rounded value that decides an index may flip it, and then the result is another one."""
    products = {x for x in narrow if seen.operations[x].work}

    def before(values: Iterable[Hashable], but: Set[int] = frozenset()) -> set[Hashable]:
        return outline.before(values, lambda x: () if x.source and x.source.id in but else x.data)

    steps = {step.source.id: step for step in outline.steps if step.source}
    choices = (x for step in steps.values() for x in (*step.indices, *step.sizes))
    deciders = outline.writers(before(choices, narrow)) & narrow
    data = before(outline.outputs) if deciders else set()
    shared = data | before(x for id_ in products & steps.keys() for x in steps[id_].data)
    for id_, step in steps.items():
        if id_ in deciders and step.source:
            keep = outline.writers(before(step.results) - data) & narrow | {id_}
            tail = outline.writers(before(step.results, products) - shared) & narrow | {id_}
            # Comparing what has been rounded already is no more exact for being wide.
            is_idle = (
                tail - products <= seen.deciding and outline.writers(before(step.data)) & narrow
            )
            repair = frozenset(() if is_idle else tail - products)
            yield Risk("index", step.source, frozenset(keep), repair)
