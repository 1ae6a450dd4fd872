"""From an examination to the operations that stay wide, and the reason for each."""

from collections.abc import Hashable, Iterator, Set
from dataclasses import replace

from narrowcast.analysis.diagnose.causes import kept_by
from narrowcast.analysis.diagnose.experiments import Experiments
from narrowcast.analysis.diagnose.hazards import Hazard
from narrowcast.analysis.diagnose.ranges import HEADROOM, near_the_limit
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.repair import reasons
from narrowcast.analysis.repair.units import Units, stays_whole
from narrowcast.analysis.report.conversion import Kept
from narrowcast.analysis.search.fewest import Search
from narrowcast.analysis.search.ranking import shares
from narrowcast.analysis.search.sensitivity import Rounding
from narrowcast.analysis.verdict.examination import Examination
from narrowcast.frontends.onnx import write as writer
from narrowcast.frontends.onnx.model import Model
from narrowcast.frontends.onnx.read.source_graph import SourceGraph
from narrowcast.transforms.precision.assign import Narrowing, assign

WEIGHT_PRICE = 100
"""Leaving a hundredth of the weights wide is as bad as keeping one more node."""

FITTED = 0.625
"""A search fits its samples, whose error then flatters. So it aims this much lower, as far as nodes
without products or weights can take it. For MiniLM, the worst of 55 other sentences has up to twice
the error of the eight that were searched on."""


class Planner:
    def __init__(
        self, model: Model, narrowing: Narrowing, examination: Examination, engine: str | None
    ) -> None:
        self._source, self._fmt = model.source, narrowing.fmt
        outline, seen, fmt = model.source.outline, examination.seen, narrowing.fmt
        self._sources, self._casts = outline.sources, outline.casts
        self._operations, self._narrow = seen.operations, seen.narrow
        self._products = seen.products
        assignment = assign(outline, narrowing)
        self._assigned = assignment.formats.keys()
        asked = assign(outline, replace(narrowing, keep=())).formats.keys() & assignment.kept
        computing = writer.computing_ids(model) | seen.operations.keys()
        self.computing = computing - assignment.constants
        self.sizes = self.computing - self._assigned - asked - self._casts
        """The nodes that are wide by rule."""

        near = near_the_limit(outline, seen.operations, fmt.max)
        large = {each.id: each for each in near if each.fmt}
        self.scaled = {
            x
            for x in writer.scalable(model, narrowing, large.keys())
            if large[x].peak <= fmt.max and large[x].operand_peak <= fmt.max / HEADROOM
        }
        """The products that get their headroom from a scale, unless they are kept."""
        unwritable = writer.unwritable(model, fmt, engine).items()
        lacking = {x: reason for x, reason in unwritable if x in self._assigned}
        self._units = Units(
            unit & self._narrow
            for unit in writer.units(model)
            if stays_whole(unit, self._sources, self._products.keys(), large.keys())
        )

        causes = [(x, y) for x, y in examination.causes if x.fault != "many"]
        faults = kept_by([cause for cause, _ in causes if isinstance(cause.fault, Hazard)])
        repairs = {x for risk, _ in examination.risks for x in risk.repair}
        rounded = (seen.readers[x] for x in self._narrow - self._casts)
        thresholds = seen.inexact.difference(*rounded)
        self._required = (
            (large.keys() - self.scaled) | lacking.keys() | faults | repairs | thresholds
        )
        self._suspects = kept_by([cause for cause, _ in causes])
        # No other node can make up for a product that misses the tolerance all by itself.
        guilty = (x for x, _ in causes if severity(x.damage.error) > examination.tolerance)
        self._guilty = {cause.operation.id for cause in guilty} & self._products.keys()

        named = [*((x.keep, y) for x, y in causes), *((x.repair, y) for x, y in examination.risks)]
        blamed = {x: y for ids, y in reversed(named) for x in ids}
        self._reasons: dict[int, reasons.Reason] = (
            dict.fromkeys(thresholds, reasons.THRESHOLD)
            | {x: ("unsupported", reason, None) for x, reason in lacking.items()}
            | {x: reasons.of_finding(self._sources[x], y) for x, y in blamed.items()}
            | {x: reasons.of_range(each, fmt) for x, each in large.items()}
            | dict.fromkeys(asked, reasons.ASKED)
        )
        self._asked = asked
        self._indifferent = large.keys() | (self._units.whole({*large, *lacking}) - blamed.keys())
        """They are not wide for their digits, and so may read a table that has been rounded."""

    def keep_set(self, experiments: Experiments, target: float) -> set[int] | None:
        """What to keep wide, for the experiments' error to be at most `target`."""
        units, weights = self._units, _weight_shares(self._source, self._operations.keys())
        search = Search(
            lambda kept: severity(experiments.sparing(units.members(kept)).error),
            target,
            experiments.budget(),
            lambda: [Rounding(units.leaders(ids), cost) for ids, cost in experiments.roundings],
        )
        others = self._narrow - self._products.keys()
        prices = units.summed({x: 1 + WEIGHT_PRICE * weights[x] for x in others})
        cheap = {x: price for x, price in prices.items() if price < 2 * len(units.members([x]))}
        required = units.leaders(self._required | self._guilty)
        suspects = units.leaders(self._suspects) & cheap.keys()
        if not search.passes(required) and not search.passes(required | suspects):
            floor = search.error(required | cheap.keys())
            if FITTED * target < floor <= target:
                return units.members(required | cheap.keys())
            if floor <= target:
                search, prices = replace(search, target=FITTED * target), cheap
        kept = search.fewest(required, suspects, prices, self._products)
        return None if kept is None else units.members(kept)

    def wide_work(self, kept: Set[int]) -> float | None:
        """The share of the products' multiply-adds that is wide, or None if there are none."""
        work = {x: each.work for x, each in self._operations.items() if each.work}
        wide = sum(count for x, count in work.items() if x in kept or x not in self._assigned)
        return wide / sum(work.values()) if work else None

    def is_futile(self, kept: Set[int]) -> bool:
        """Whether the error has forced out of the format all that a conversion is made for."""
        is_forced = kept != self._units.whole(self._required)
        return is_forced and kept >= (self._products.keys() or self._narrow)

    def notes(self, kept: Set[int]) -> Iterator[str]:
        if self._narrow <= kept:
            yield f"every computing node stays wide, so nothing is computed in {self._fmt}"
        for product in (self._operations[x] for x in sorted(self.scaled - kept)):
            yield (
                f"{product.op} at {product.node} reaches {product.peak:.5g}, and {self._fmt} ends "
                f"at {self._fmt.max:.5g}; it stays narrow and works at 1/{writer.SCALE} scale"
            )

    def exact_values(self, kept: Set[int]) -> set[Hashable]:
        """What must not be rounded, since a wide node reads it for its digits."""
        exact = self._asked | (kept - self._indifferent)
        return writer.read_exactly(self._source, self._narrow, exact)

    def explained(self, kept: Set[int], experiments: Experiments) -> dict[str, Kept]:
        """The nodes that compute and stay wide, by name, in the order of the graph."""
        searched = kept - self._units.whole(self._reasons)
        blame = shares(experiments.roundings, self._required) if searched else {}
        found = {x: reasons.of_rounding(blame.get(x)) for x in searched} | self._reasons
        named: dict[str, Kept] = {}
        for x in sorted((kept | self._asked) & self.computing):
            source, operation = self._sources[x], self._operations.get(x)
            # Exporters leave many casts from float32 to itself, which compute nothing when kept.
            if not (x in self._casts and operation and operation.operand_peak):
                name = f"{source.name}#{x}" if source.name in named else source.name
                reason = found.get(x, reasons.FUSED)
                named[name] = Kept(source.name, source.op, *reason, source.layer)
        return named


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
