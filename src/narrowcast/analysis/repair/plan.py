"""From a diagnosis to the operations that stay wide, and the reason for each."""

from collections.abc import Hashable, Iterator, Set
from dataclasses import replace
from functools import cached_property

from narrowcast.analysis.conversion import Kept
from narrowcast.analysis.repair.ranges import HEADROOM, near_the_limit
from narrowcast.analysis.repair.ranking import shares
from narrowcast.analysis.repair.search import Candidates, fewest
from narrowcast.analysis.repair.sensitivity import Rounding, roundings
from narrowcast.analysis.repair.trials import Trials
from narrowcast.analysis.repair.work import product_work, weight_shares
from narrowcast.analysis.report import Operation, Report
from narrowcast.analysis.subject import Subject
from narrowcast.analysis.workers import Progress
from narrowcast.analysis.writer import SCALE, read_exactly, scalable, unwritable
from narrowcast.api.model import Model
from narrowcast.passes.assign import Narrowing, assign

WEIGHT_PRICE = 100
"""Leaving a hundredth of the weights wide is as bad as keeping one more node."""


class Planner:
    def __init__(
        self,
        model: Model,
        narrowing: Narrowing,
        diagnosis: Report,
        trials: Trials,
        progress: Progress,
    ) -> None:
        self._wide, self._outline, self._narrowing = Subject(model), model.source.outline, narrowing
        self._source, self._trials, self._progress = model.source, trials, progress
        self._operations = {each.id: each for each in diagnosis.operations}
        faults = [each for each in diagnosis.findings if each.kind != "precision"]
        self._findings = {x: each for each in reversed(faults) for x in each.ids}
        self._narrow = {each.id for each in diagnosis.operations if each.fmt}
        narrowable = assign(self._outline, replace(narrowing, keep=())).formats
        self._asked = narrowable.keys() - assign(self._outline, narrowing).formats.keys()
        self._work = product_work(graph for graph, _ in self._wide.graphs(trials.hardest))
        self._weights = weight_shares(model.source, self._operations)
        near = near_the_limit(self._outline, self._operations, narrowing.fmt)
        self._large = {each.id for each in near} & self._narrow
        self.scaled = {
            x
            for x in scalable(model, narrowing, self._large)
            if self._operations[x].peak <= narrowing.fmt.max
            and self._operations[x].operand_peak <= narrowing.fmt.max / HEADROOM
        }
        """The products that get their headroom from a scale, unless they are kept."""
        self._unwritable = unwritable(model, narrowing.fmt) - self._asked
        self._required = (self._large - self.scaled) | self._unwritable

    def keep_set(self, target: float) -> set[int] | None:
        """What to keep wide, for the trials' error to be at most `target`."""
        candidates = Candidates(
            suspects=self._findings.keys(),
            others={
                x: 1 + WEIGHT_PRICE * self._weights[x] for x in self._narrow - self._work.keys()
            },
            products={x: work or 1 for x, work in self._work.items() if x in self._narrow},
            roundings=lambda: self._roundings,
        )
        return fewest(self._required, candidates, lambda kept: self._trials.error(kept) <= target)

    def wide_work(self, kept: Set[int]) -> float | None:
        """The share of the products' multiply-adds that is wide, or None if there are none."""
        wide = sum(work for x, work in self._work.items() if x in kept or x in self._asked)
        return wide / total if (total := self._work.total()) else None

    def is_futile(self, kept: Set[int]) -> bool:
        """Whether the error has forced out of the format all that a conversion is made for."""
        return kept != self._required and kept >= self._narrow & (self._work.keys() or self._narrow)

    def notes(self, kept: Set[int]) -> Iterator[str]:
        fmt = self._narrowing.fmt
        if self._narrow <= kept:
            yield f"every computing node stays wide, so nothing is computed in {fmt}"
        for product in (self._operations[x] for x in sorted(self.scaled - kept)):
            yield (
                f"{product.op} at {product.node} reaches {product.peak:.5g}, and {fmt} ends at "
                f"{fmt.max:.5g}; it stays narrow and works at 1/{SCALE} scale"
            )

    def exact_values(self, kept: Set[int]) -> set[Hashable]:
        """What must not be rounded, since its reader is wide for another reason than range."""
        return read_exactly(self._source, self._narrow, self._asked | (kept - self._large))

    @cached_property
    def _roundings(self) -> list[Rounding]:
        self._progress("estimating what each rounding costs")
        estimated = roundings(self._wide, self._trials.hardest, self._narrowing)
        covered = {x for rounding in estimated for x in rounding.operations}
        return [*estimated, *self._guessed_roundings(self._narrow - covered)]

    def _guessed_roundings(self, ids: Set[int]) -> Iterator[Rounding]:
        """Where there is no derivative, take an operation's own error to reach the outputs."""
        writers: dict[Hashable, frozenset[int]] = {}
        for step in self._outline.steps:
            before = frozenset[int]().union(*(writers.get(x, ()) for x in step.data))
            if not (step.source and (operation := self._operations.get(step.source.id))):
                writers |= dict.fromkeys(step.results, before)
                continue
            writers |= dict.fromkeys(step.results, frozenset({operation.id} & self._narrow))
            if operation.id in ids:
                error = 1 if operation.own_error is None else min(operation.own_error, 1)
                yield Rounding(before | {operation.id}, error**2)

    def explained(self, kept: Set[int]) -> dict[str, Kept]:
        """The nodes that compute and stay wide, by name, in the order of the graph."""
        unexplained = kept - self._required - self._findings.keys()
        blame = shares(self._roundings, self._required) if unexplained else {}
        named: dict[str, Kept] = {}
        for x, operation in self._operations.items():
            # Exporters leave many casts from float32 to itself, which compute nothing when kept.
            hands_on = operation.op == "Cast" and x in self._large and operation.operand_peak
            if (x in kept or x in self._asked) and not hands_on:
                name = f"{operation.node}#{x}" if operation.node in named else operation.node
                named[name] = self._explanation(operation, blame.get(x))
        return named

    def _explanation(self, operation: Operation, blame: float | None) -> Kept:
        node, op, fmt = operation.node, operation.op, self._narrowing.fmt
        if operation.id in self._asked:
            return Kept(node, op, "asked", "matches a pattern to keep")
        if operation.id in self._unwritable:
            return Kept(node, op, "unsupported", f"ONNX does not define {op} for {fmt}")
        if operation.id in self._required:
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
        if finding := self._findings.get(operation.id):
            if finding.node == node:
                return Kept(node, op, finding.kind, finding.message)
            reason = f"would round again what is kept wide for {finding.op} at {finding.node}"
            return Kept(node, op, finding.kind, reason)
        if blame is None:
            return Kept(node, op, "precision", "the error is too large with it narrow")
        reason = f"its roundings cause about {100 * blame:.2g}% of the squared error"
        return Kept(node, op, "precision", reason, blame)
