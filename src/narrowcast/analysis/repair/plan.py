"""From an examination to the operations that stay wide, and the reason for each."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Set
from dataclasses import replace

from narrowcast.analysis.diagnose.causes import Cause, kept_by
from narrowcast.analysis.diagnose.experiments import Experiments
from narrowcast.analysis.diagnose.hazards import Hazard
from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.diagnose.ranges import HEADROOM, near_the_limit
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.repair import reasons
from narrowcast.analysis.repair.rescaling import VOUCHING_ROWS
from narrowcast.analysis.repair.units import Units, stays_whole
from narrowcast.analysis.report.conversion import Kept
from narrowcast.analysis.report.layers import block_of
from narrowcast.analysis.report.records import Operation
from narrowcast.analysis.run.versions import Trial
from narrowcast.analysis.search.fewest import Search
from narrowcast.analysis.search.ranking import shares
from narrowcast.analysis.search.sensitivity import RoundingCost
from narrowcast.analysis.verdict.examination import Examination
from narrowcast.api.program import Writer
from narrowcast.formats import FLOAT32
from narrowcast.transforms.precision.recipe import Precision

WEIGHT_PRICE = 100
"""Leaving a hundredth of the weights wide is as bad as keeping one more node."""

FITTED = 0.625
"""A search fits its samples, whose error then flatters. So it aims this much lower, as far as nodes
without products or weights can take it. For MiniLM, the worst of 55 other sentences has up to twice
the error of the eight that were searched on."""


class Planner:
    def __init__(
        self,
        writer: Writer,
        examination: Examination,
        precisions: Mapping[int, Precision],
        doubts: Mapping[int, reasons.Reason],
    ) -> None:
        """`precisions` are where the writer departs from its narrowing. `doubts` are the
        operations that must be wide for what was seen before the program was rescaled."""
        self._writer, narrowing = writer, writer.narrowing
        outline, seen, fmt = writer.outline, examination.seen, narrowing.fmt
        self._fmt, self._plain = fmt, narrowing.precision
        self._sources, self._casts = outline.sources, outline.casts
        self._operations, self._narrow = seen.operations, seen.narrow
        self._products = seen.products
        recipe = narrowing.recipe(outline)
        self._assigned = recipe.precisions.keys()
        asked = replace(narrowing, keep=()).recipe(outline).precisions.keys() & recipe.kept
        own = {x for x, source in self._sources.items() if source.typing == "wide"}
        self.computing = {*writer.computing, *seen.operations} - recipe.constants - own
        self.sizes = self.computing - self._assigned - asked - self._casts
        """The nodes that are wide by rule."""

        near = near_the_limit(outline, seen.operations, fmt.max)
        large = {each.id: each for each in near if each.fmt}
        self.large = [each for each in large.values() if each.peak > fmt.max / HEADROOM]
        """The operations whose own results lack headroom."""
        self._precisions = dict(precisions)
        """Of the operations that round in a way of their own, unless they are kept."""
        self._unsummed = {x: precisions.get(x, self._plain) for x in writer.summed_narrow}
        """Of the products that can be asked for float32 sums. The search starts with all so."""
        self._precisions |= {x: replace(y, accumulate=FLOAT32) for x, y in self._unsummed.items()}
        lacking = {x: reason for x, reason in writer.unwritable.items() if x in self._assigned}
        self._units = Units(
            unit & self._narrow
            for unit in writer.units
            if not writer.is_exact
            or stays_whole(unit, self._sources, self._products.keys(), {*large, *doubts})
        )

        causes = [(x, y) for x, y in examination.causes if x.fault != "many"]
        causes = [(x, y) for x, y in causes if not self._is_of_sums(x)]
        faults = kept_by([cause for cause, _ in causes if isinstance(cause.fault, Hazard)])
        repairs = {x for risk, _ in examination.risks for x in risk.repair}
        rounded = (seen.readers[x] for x in self._narrow - self._casts)
        thresholds = seen.inexact.difference(*rounded)
        self.twins = {x: reasons.of_twin(y, seen.rows[x]) for x, y in _unvouched(seen, large)}
        self._required = {*large, *lacking, *faults, *repairs, *thresholds, *self.twins, *doubts}
        self._suspects = kept_by([cause for cause, _ in causes])
        # No other node can make up for a product that misses the tolerance all by itself.
        guilty = (x for x, _ in causes if severity(x.damage.error) > examination.tolerance)
        self._guilty = {cause.operation.id for cause in guilty} & self._products.keys()

        named = [*((x.keep, y) for x, y in causes), *((x.repair, y) for x, y in examination.risks)]
        blamed = {x: y for ids, y in reversed(named) for x in ids}
        self._reasons: dict[int, reasons.Reason] = (
            dict.fromkeys(thresholds, reasons.THRESHOLD)
            | dict(doubts)
            | self.twins
            | {x: ("unsupported", reason, None) for x, reason in lacking.items()}
            | {x: reasons.of_finding(self._sources[x], y) for x, y in blamed.items()}
            | {x: reasons.of_range(each, fmt) for x, each in large.items()}
            | dict.fromkeys(asked, reasons.ASKED)
        )
        self._asked = asked
        ranged = {*large, *self.twins, *doubts}
        self._indifferent = ranged | (self._units.whole({*ranged, *lacking}) - blamed.keys())
        """They are not wide for their digits, and so may read a table that has been rounded."""

    def _is_of_sums(self, cause: Cause) -> bool:
        """Whether float32 sums may be all that its product needs."""
        is_outer = isinstance(cause.fault, Hazard) and cause.fault.place != "inside"
        return cause.operation.id in self._unsummed and not is_outer

    def keep_set(self, experiments: Experiments, target: float) -> set[int] | None:
        """What to keep wide, for the experiments' error to be at most `target`."""
        units, weights = self._units, _weight_shares(self._writer, self._operations.keys())

        def trial(kept: Set[int]) -> Trial:
            return experiments.trial(units.members(kept), self._precisions)

        search = Search(
            lambda kept: severity(experiments.outcome(trial(kept)).error),
            target,
            experiments.budget(),
            lambda: [RoundingCost(units.leaders(ids), cost) for ids, cost in experiments.roundings],
            lambda sets: experiments.foresee(map(trial, sets)),
            takes_chances=True,
        )
        products = units.summed(self._products)
        others = self._narrow - units.members(products)
        prices = units.summed({x: 1 + WEIGHT_PRICE * weights[x] for x in others})
        cheap = {x: price for x, price in prices.items() if price < 2 * len(units.members([x]))}
        required = units.leaders(self._required | self._guilty)
        suspects = units.leaders(self._suspects) & cheap.keys()
        search.foresee([required, required | suspects, required | cheap.keys()])
        if not search.passes(required) and not search.passes(required | suspects):
            floor = search.error(required | cheap.keys())
            if FITTED * target < floor <= target:
                return units.members(required | cheap.keys())
            if floor <= target:
                search, prices = replace(search, target=FITTED * target), cheap
        kept = search.fewest(required, suspects, prices, products)
        return None if kept is None else units.members(kept)

    def wide_work(self, kept: Set[int]) -> float | None:
        """The share of the products' multiply-adds that is wide, or None if there are none."""
        work = {x: each.work for x, each in self._operations.items() if each.work}
        wide = sum(count for x, count in work.items() if x in kept or x not in self._assigned)
        return wide / sum(work.values()) if work else None

    def cost(self, kept: Set[int] | None = None) -> tuple[float, int]:
        """The work in products that is wide, and the nodes. By default, the least there can be."""
        kept = self._units.whole(self._required) if kept is None else kept
        return self.wide_work(kept) or 0, len(kept)

    def is_futile(self, kept: Set[int]) -> bool:
        """Whether the error has forced out of the format all that a conversion is made for."""
        is_forced = kept != self._units.whole(self._required)
        return is_forced and kept >= (self._products.keys() or self._narrow)

    def notes(self, kept: Set[int]) -> Iterator[str]:
        if self._narrow <= kept:
            yield f"every computing node stays wide, so nothing is computed in {self._fmt}"

    def overrides(
        self, kept: Set[int], experiments: Experiments, target: float
    ) -> dict[int, Precision | None]:
        """All that the writer is told. Tables are stored narrow if the target is still met.

        A node that is wide only for the size of its results has no need of the last bits of the
        rows that it reads, and a table can be half of a model.
        """
        exact = self._read_exactly(self._asked | (kept - self._indifferent))
        tables = (ids for name, ids in self._writer.tables.items() if name not in exact)
        lookups = {x: replace(self._plain, weights=self._fmt) for ids in tables for x in ids}
        smaller = self._precisions | lookups
        is_met = lookups and severity(experiments.sparing(kept, smaller).error) <= target
        return {**(smaller if is_met else self._precisions), **dict.fromkeys(kept)}

    def with_fewest_sums(
        self, overrides: Mapping[int, Precision | None], experiments: Experiments, target: float
    ) -> dict[int, Precision | None]:
        """`overrides`, with float32 sums only where the error needs them."""
        kept = {x for x, precision in overrides.items() if precision is None}
        others = {x: precision for x, precision in overrides.items() if precision}
        asked = self._unsummed.keys() - kept
        unseen = asked - self._products.keys()

        def with_sums(ids: Set[int]) -> dict[int, Precision]:
            return others | {x: self._unsummed[x] for x in asked - unseen - ids}

        def error(ids: Set[int]) -> float:
            return severity(experiments.sparing(kept, with_sums(ids)).error)

        if not asked:
            return dict(overrides)
        errors = {x: severity(self._operations[x].own_error) for x in asked - unseen}
        costs = [RoundingCost(frozenset([x]), min(y, 1) ** 2) for x, y in errors.items()]
        aim = max(FITTED * target, (error(asked) + target) / 2)
        search = Search(error, aim, experiments.budget(), lambda: costs)
        needed = search.fewest(set(), set(), {x: self._products[x] for x in errors}, {})
        return {**with_sums(asked if needed is None else needed), **dict.fromkeys(kept)}

    def summed_wide(self, overrides: Mapping[int, Precision | None]) -> list[str]:
        """The names of the narrow products that were asked for float32 sums, in order."""
        asked = (x for x in self._sources if x in self._unsummed)
        return [
            self._sources[x].name for x in asked if (y := overrides[x]) and y.accumulate == FLOAT32
        ]

    def unquantized(self, kept: Set[int]) -> list[str]:
        """The types of the narrow products whose operands the writer cannot quantize."""
        narrow = self._narrow_products(kept) if self._plain.operands else {}
        return [self._operations[x].op for x, precision in narrow.items() if not precision.operands]

    def quantizes(self, kept: Set[int]) -> bool:
        return any(precision.operands for precision in self._narrow_products(kept).values())

    def _narrow_products(self, kept: Set[int]) -> dict[int, Precision]:
        ids = (x.id for x in self._operations.values() if x.work and x.id in self._assigned)
        return {x: self._precisions.get(x, self._plain) for x in ids if x not in kept}

    def _read_exactly(self, exact: Set[int]) -> set[Hashable]:
        """The values that reach an output, a position or an `exact` operation with no rounding."""
        values = set(self._writer.outline.outputs)
        for step in reversed(self._writer.outline.steps):
            id_ = step.source.id if step.source else -1
            if id_ in exact or (id_ not in self._narrow and not values.isdisjoint(step.results)):
                values.update(step.data)
            values.update(step.positions)
        return values

    def explained(self, kept: Set[int], experiments: Experiments) -> dict[str, Kept]:
        """The nodes that compute and stay wide, by name, in the order of the graph."""
        searched = kept - self._units.whole(self._reasons)
        blame = shares(experiments.roundings, self._required) if searched else {}
        found = {x: reasons.of_rounding(blame.get(x)) for x in searched} | self._reasons
        learned = self._writer.unwritable.keys() - self._reasons.keys()
        found |= {x: ("unsupported", self._writer.unwritable[x], None) for x in learned}
        named, repeats = dict[str, Kept](), Counter[str]()
        shown = (kept | self._asked) & self.computing
        for x in (each for each in self._sources if each in shown):
            source, operation = self._sources[x], self._operations.get(x)
            # Exporters leave many casts from float32 to itself, which compute nothing when kept.
            if not (x in self._casts and operation and operation.operand_peak):
                repeats[source.name] += 1  # A line of a module may have several.
                number = repeats[source.name] if source.typing else x
                name = f"{source.name}#{number}" if source.name in named else source.name
                reason = found.get(x, ("fused", self._writer.unit_reason, None))
                named[name] = Kept(source.name, source.op, *reason, source.layer)
        return named


def _unvouched(
    seen: Observations, large: Mapping[int, Operation]
) -> Iterator[tuple[int, Operation]]:
    """Where one layer overflows, the same operation in the others, with the one that does."""

    def role(operation: Operation) -> tuple[str, ...]:
        block = block_of(operation.layer)
        stem, _, number = block.rpartition(".")
        place = (stem, operation.layer.removeprefix(block)) if number.isdigit() else (block,)
        return *place, operation.op, re.sub(r"(?<![:\d])\d+", "", operation.node)

    overflowing = {role(x): x for x in large.values() if x.layer and not x.stays_in_range}
    for id_ in seen.narrow - large.keys():
        operation = seen.operations[id_]
        twin = overflowing.get(role(operation))
        if twin and twin.layer != operation.layer and seen.rows[id_] < VOUCHING_ROWS:
            yield id_, twin


def _weight_shares(writer: Writer, computing: Set[int]) -> dict[int, float]:
    """The share of the weights that each operation reads, directly or through a lookup or view."""
    sizes = dict(writer.constant_sizes)
    total, shares = max(sum(sizes.values()), 1), {}
    for step in writer.outline.steps:
        size = sum(sizes.get(name, 0) for name in set(step.data))
        if step.source and step.source.id in computing:
            shares[step.source.id] = size / total
        else:
            sizes |= dict.fromkeys(step.results, min(size, total))
    return shares
