"""What the samples cannot show, read from the program instead."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.report.records import RiskKind
from narrowcast.ir import Outline, Source


class Risk(NamedTuple):
    kind: RiskKind
    source: Source
    keep: frozenset[int]
    """With these wide, the risk is gone."""
    repair: frozenset[int]
    """Those of them that `convert` keeps wide whatever the samples say."""


def risks(outline: Outline, seen: Observations, narrow: Callable[[], set[int]]) -> list[Risk]:
    """`narrow` gives every operation that rounds, whether or not a sample ran it."""
    sources = {step.source.id: step.source for step in outline.steps if step.source}
    positions = list(_positions(outline, seen, sources))
    covered = frozenset[int]().union(*(risk.keep for risk in positions))
    indices = (risk for risk in _indices(outline, seen, sources) if not risk.keep <= covered)
    return [*positions, *_untested(outline, seen, sources, narrow), *indices]


def _positions(outline: Outline, seen: Observations, sources: dict[int, Source]) -> Iterator[Risk]:
    """Chains that share an operation are one risk, named after its first arithmetic."""
    merged: list[frozenset[int]] = []
    for chain in seen.positions:
        touched = [other for other in merged if other & chain]
        merged = [*(other for other in merged if other not in touched), chain.union(*touched)]
    casts = {step.source.id for step in outline.steps if step.source and step.is_cast}
    for chain in sorted(merged, key=min):
        if known := chain & sources.keys():  # Another sample of a function may trace otherwise.
            yield Risk("position", sources[min(known - casts or known)], chain, chain)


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


def _indices(outline: Outline, seen: Observations, sources: dict[int, Source]) -> Iterator[Risk]:
    """A rounded value that decides an index may flip it, and then the result is another one."""
    narrow = seen.narrow
    products = {x for x in narrow if seen.operations[x].work}

    def before(values: set[Hashable], but: set[int]) -> set[Hashable]:
        return outline.before(values, lambda x: () if x.source and x.source.id in but else x.data)

    choices = {x for step in outline.steps for x in (*step.indices, *step.sizes)}
    deciders = outline.writers(before(choices, narrow)) & narrow
    if not deciders:
        return
    data = before(set(outline.outputs), set())
    factors = {
        x for step in outline.steps if step.source and step.source.id in products for x in step.data
    }
    shared = data | before(factors, set())
    for step in outline.steps:
        if step.source and (id_ := step.source.id) in deciders:
            results = set(step.results)
            keep = outline.writers(before(results, set()) - data) & narrow | {id_}
            tail = (outline.writers(before(results, products) - shared) & narrow | {id_}) - products
            # Comparing what a narrow product gave is no more exact for being wide.
            is_idle = tail <= seen.deciding and keep - tail
            yield Risk("index", sources[id_], frozenset(keep), frozenset(() if is_idle else tail))
