"""From an examination to the operations that stay wide, and the reason for each."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from dataclasses import replace

from narrowcast.analysis import writer
from narrowcast.analysis.diagnose.causes import kept_by
from narrowcast.analysis.diagnose.experiments import Experiments
from narrowcast.analysis.diagnose.hazards import Hazard
from narrowcast.analysis.diagnose.ranges import HEADROOM, near_the_limit
from narrowcast.analysis.examination import Examination
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.report.conversion import Kept
from narrowcast.analysis.report.records import Finding, Report
from narrowcast.analysis.search.fewest import Search
from narrowcast.analysis.search.ranking import shares
from narrowcast.analysis.search.sensitivity import Rounding
from narrowcast.api.model import Model
from narrowcast.importer.source_graph import SourceGraph
from narrowcast.ir import Source
from narrowcast.passes.assign import Narrowing, assign

WEIGHT_PRICE = 100
"""Leaving a hundredth of the weights wide is as bad as keeping one more node."""

FITTED = 0.7
"""A search fits its samples, whose error then flatters. So it aims this much lower, for as long as
that takes no products and no weights. For MiniLM, the worst of 55 other sentences has 1.6 times
the error of the eight that were searched on."""


class Planner:
    def __init__(
        self,
        model: Model,
        narrowing: Narrowing,
        examination: Examination,
        diagnosis: Report,
        engine: str | None,
    ) -> None:
        self._source, self._narrowing = model.source, narrowing
        outline, seen, fmt = model.source.outline, examination.seen, narrowing.fmt
        self._sources = outline.sources
        self._casts = outline.casts
        self._operations, self._narrow = seen.operations, seen.narrow
        self._work = {x: each.work for x, each in seen.operations.items() if each.work}
        self._products = {x: self._work[x] for x in (self._work.keys() & self._narrow) - seen.thin}
        assignment = assign(outline, narrowing)
        self._assigned = assignment.formats.keys()
        self._asked = assign(outline, replace(narrowing, keep=())).formats.keys() & assignment.kept
        self.computing = (
            writer.computing_ids(model) | seen.operations.keys()
        ) - assignment.constants
        self.sizes = self.computing - self._assigned - self._asked - self._casts
        """The nodes that are wide by rule."""

        self._large = {
            x.id for x in near_the_limit(outline, seen.operations, fmt.max)
        } & self._narrow
        self.scaled = {
            x
            for x in writer.scalable(model, narrowing, self._large)
            if seen.operations[x].peak <= fmt.max
            and seen.operations[x].operand_peak <= fmt.max / HEADROOM
        }
        """The products that get their headroom from a scale, unless they are kept."""
        unwritable = writer.unwritable(model, fmt, engine)
        self._unwritable = {x: reason for x, reason in unwritable.items() if x in self._assigned}
        causes = [each for each in examination.causes if each.fault != "many"]
        faults = kept_by([each for each in causes if isinstance(each.fault, Hazard)])
        repairs = frozenset[int]().union(*(risk.repair for risk in examination.risks))
        self._required = (self._large - self.scaled) | self._unwritable.keys() | faults | repairs
        self._suspects = kept_by(causes)
        # No other node can make up for a product that misses the tolerance all by itself.
        guilty = {x.operation.id for x in causes if severity(x.damage.error) > diagnosis.tolerance}
        self._needed_products = guilty & self._products.keys() - faults

        findings = [each for each in diagnosis.findings if each.kind != "reference"]
        reasons = [
            *(
                (x.keep, y)
                for x, y in zip(examination.causes, findings, strict=True)
                if x.fault != "many"
            ),
            *((x.repair, y) for x, y in zip(examination.risks, diagnosis.risks, strict=True)),
        ]
        self._reasons: dict[int, Finding] = {x: y for ids, y in reversed(reasons) for x in ids}
        self._units = _Units(filter(self._stays_whole, writer.units(model)), self._narrow)

    def _stays_whole(self, unit: frozenset[int]) -> bool:
        """Fusion is not worth a wide product. Nor does an RMS norm that overflows need more than
        its mean of squares wide, which is how its authors wrote it."""
        ops = {self._sources[x].op for x in unit}
        overflows = "Sqrt" in ops and "Sub" not in ops and not unit.isdisjoint(self._large)
        return unit.isdisjoint(self._products) and not overflows

    def keep_set(self, experiments: Experiments, target: float) -> set[int] | None:
        """What to keep wide, for the experiments' error to be at most `target`."""
        units, weights = self._units, _weight_shares(self._source, self._operations.keys())
        prices = {x: 1 + WEIGHT_PRICE * weights[x] for x in self._narrow - self._products.keys()}
        search = Search(
            lambda kept: severity(experiments.sparing(units.members(kept)).error),
            target,
            experiments.budget(),
            lambda: [Rounding(units.leaders(ids), cost) for ids, cost in experiments.roundings],
        )
        prices = units.summed(prices)
        cheap = {x: price for x, price in prices.items() if price < 2 * len(units.members([x]))}
        required = units.leaders(self._required | self._needed_products)
        suspects = units.leaders(self._suspects) & cheap.keys()
        if not search.passes(required) and not search.passes(required | suspects):
            floor = search.error(required | suspects | cheap.keys())
            if floor <= target:
                search = replace(search, target=min(max(FITTED * target, 1.1 * floor), target))
                prices = cheap
        kept = search.fewest(required, suspects, prices, self._products)
        return None if kept is None else units.members(kept)

    def wide_work(self, kept: Set[int]) -> float | None:
        """The share of the products' multiply-adds that is wide, or None if there are none."""
        wide = sum(work for x, work in self._work.items() if x in kept or x not in self._assigned)
        return wide / sum(self._work.values()) if self._work else None

    def is_futile(self, kept: Set[int]) -> bool:
        """Whether the error has forced out of the format all that a conversion is made for."""
        is_forced = kept != self._units.members(self._units.leaders(self._required))
        return is_forced and kept >= (self._products.keys() or self._narrow)

    def notes(self, kept: Set[int]) -> Iterator[str]:
        fmt = self._narrowing.fmt
        if self._narrow <= kept:
            yield f"every computing node stays wide, so nothing is computed in {fmt}"
        for product in (self._operations[x] for x in sorted(self.scaled - kept)):
            yield (
                f"{product.op} at {product.node} reaches {product.peak:.5g}, and {fmt} ends at "
                f"{fmt.max:.5g}; it stays narrow and works at 1/{writer.SCALE} scale"
            )

    def exact_values(self, kept: Set[int]) -> set[Hashable]:
        """What must not be rounded, since its reader is wide for another reason than range."""
        for_range = self._units.members(self._units.leaders(self._large)) - self._reasons.keys()
        exact = self._asked | (kept - self._large - for_range)
        return writer.read_exactly(self._source, self._narrow, exact)

    def explained(self, kept: Set[int], experiments: Experiments) -> dict[str, Kept]:
        """The nodes that compute and stay wide, by name, in the order of the graph."""
        searched = kept - self._units.members(self._units.leaders(self._required | self._suspects))
        blame = shares(experiments.roundings, self._required) if searched else {}
        named: dict[str, Kept] = {}
        for x in sorted((kept | self._asked) & self.computing):
            source, operation = self._sources[x], self._operations.get(x)
            # Exporters leave many casts from float32 to itself, which compute nothing when kept.
            if not (x in self._casts and operation and operation.operand_peak):
                name = f"{source.name}#{x}" if source.name in named else source.name
                kept_node = self._explanation(
                    source, blame.get(x) if x in searched else None, x in searched
                )
                named[name] = replace(kept_node, layer=source.layer)
        return named

    def _explanation(self, source: Source, blame: float | None, is_searched: bool) -> Kept:
        x, node, op, fmt = source.id, source.name, source.op, self._narrowing.fmt
        if x in self._asked:
            return Kept(node, op, "asked", "matches a pattern to keep")
        if x in self._unwritable:
            return Kept(node, op, "unsupported", self._unwritable[x])
        if x in self._large:
            operation = self._operations[x]
            writes = operation.peak > fmt.max or fmt.max >= operation.operand_peak < operation.peak
            peak = operation.peak if writes else operation.operand_peak
            access = f"{'gives' if writes else 'reads'} {peak:.3g}"
            limit = f"the largest {fmt} value, {fmt.max:.5g}"
            if peak > fmt.max:
                return Kept(node, op, "overflow", f"{access}, above {limit}", peak)
            if peak * HEADROOM > fmt.max:
                reason = f"{access}, within {HEADROOM:g}x of {limit}"
            else:
                reason = f"{access}, which comes from values near or above {limit}"
            return Kept(node, op, "headroom", reason, peak)
        if finding := self._reasons.get(x):
            if finding.node == node:
                return Kept(node, op, finding.kind, finding.message.partition(" Keep it wide")[0])
            reason = f"belongs with {finding.op} at {finding.node}, which is kept wide"
            return Kept(node, op, finding.kind, reason)
        if not is_searched:
            return Kept(node, op, "fused", "engines fuse it with a node that is kept wide")
        if blame is None:
            return Kept(node, op, "precision", "the error is too large with it narrow")
        reason = f"its roundings cause about {100 * blame:.2g}% of the squared error"
        return Kept(node, op, "precision", reason, blame)


class _Units:
    """Patterns that engines fuse are narrow or wide as a whole, so one member stands for each."""

    def __init__(self, units: Iterable[frozenset[int]], narrow: Set[int]) -> None:
        self._members = {min(members): members for unit in units if (members := unit & narrow)}
        self._leaders = {x: leader for leader, unit in self._members.items() for x in unit}

    def leaders(self, ids: Iterable[int]) -> frozenset[int]:
        return frozenset(self._leaders.get(x, x) for x in ids)

    def members(self, leaders: Iterable[int]) -> set[int]:
        return {x for leader in leaders for x in self._members.get(leader, [leader])}

    def summed(self, prices: Mapping[int, float]) -> dict[int, float]:
        return {x: sum(prices.get(y, 0) for y in self.members([x])) for x in self.leaders(prices)}


def _weight_shares(source: SourceGraph, computing: Set[int]) -> dict[int, float]:
    """The share of the weights that each operation reads, directly or through a lookup or view."""
    sizes: dict[Hashable, int] = {name: x.size for name, x in source.body.constants.items()}
    total, shares = max(sum(sizes.values()), 1), {}
    for step in source.outline.steps:
        size = sum(sizes.get(name, 0) for name in set(step.data))
        if step.source and step.source.id in computing:
            shares[step.source.id] = size / total
        else:
            sizes |= dict.fromkeys(step.results, min(size, total))
    return shares
