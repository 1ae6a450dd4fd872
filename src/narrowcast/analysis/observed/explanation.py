"""From a user's observed values to a report on them, one sample at a time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from narrowcast.analysis.cluster.workers import Map, Progress
from narrowcast.analysis.measure.metric import Score, worst
from narrowcast.analysis.observed.ensemble import Arithmetic, Ensemble
from narrowcast.analysis.observed.given import values_in
from narrowcast.analysis.report.observed import Observed, ObservedValue
from narrowcast.analysis.run.runner import Run
from narrowcast.analysis.run.steps import Stepper, named
from narrowcast.analysis.run.versions import OperationPrograms
from narrowcast.analysis.verdict.comparison import Comparison
from narrowcast.api.arrays.array import as_arrays
from narrowcast.errors import ArgumentError, OperandTypeError, UnsupportedError
from narrowcast.trace import Stored
from narrowcast.trace.tree import unflatten
from narrowcast.transforms.precision.engines import ENGINES
from narrowcast.transforms.precision.grouping import Grouping


class _Found(NamedTuple):
    values: list[ObservedValue]
    score: Score | None
    """By the verdict's own metric, if every output that it judges was observed."""


def explanation(
    comparison: Comparison, pairs: Iterator[tuple[Any, Any]], map_: Map, progress: Progress
) -> Observed:
    """`pairs` has each sample with what was observed for it."""

    def tasks() -> Iterator[tuple[int, Any, Any]]:
        for number, pair in enumerate(pairs, start=1):
            progress(f"comparing the observed values of sample {number}")
            yield number, *pair

    check, scores, doubtful = Check(replace(comparison)), [], None
    values: dict[str, ObservedValue] = {}
    for task, found in map_(check, tasks()):
        scores.append(found.score)
        for value in found.values:
            values[value.name] = max(values.get(value.name, value), value, key=lambda x: x.excess)
        if doubtful is None and not all(x.explained for x in found.values):
            doubtful = task
    errors = []
    if complete := [x for x in scores if x is not None] * (None not in scores):
        with np.errstate(all="ignore"):
            errors = [x.error for x in comparison.judge.metric.settle(complete, [])]
    if doubtful:
        progress("trying other engines' arithmetic")
    others = list(check.explaining_engines(*doubtful)) if doubtful else []
    return Observed(list(values.values()), bool(errors), worst(errors) if errors else None, others)


@dataclass
class Check:
    """For any process to call with a sample."""

    comparison: Comparison

    @cached_property
    def _programs(self) -> OperationPrograms:
        return OperationPrograms()

    def __call__(self, task: tuple[int, Any, Any]) -> _Found:
        number, sample, result = task
        run = self.comparison.run(sample)
        observed = values_in(result, _outputs(run.stepper), number)
        values = self._values(run, observed, number, self.comparison.grouping)
        return _Found(values, self._score(run, observed))

    def explaining_engines(self, number: int, sample: Any, result: Any) -> Iterator[str]:
        """Those, other than the one that was named, whose rounding reaches as far."""
        comparison = self.comparison
        run = comparison.run(sample)
        observed = values_in(result, _outputs(run.stepper), number)
        for engine in (x for x in ENGINES.values() if x != comparison.engine):
            with suppress(OperandTypeError, UnsupportedError):  # It cannot run this program.
                grouping = comparison.program.grouping(engine, comparison.narrowing)
                values = [] if grouping.gaps else self._values(run, observed, number, grouping)
                if values and all(x.explained for x in values):
                    yield engine.name

    def _values(
        self, run: Run, observed: Mapping[str, Stored], number: int, grouping: Grouping | None
    ) -> list[ObservedValue]:
        """Under the arithmetic that explains most. Only a jump makes one differ in kind."""
        stepper = self._stepper(run, observed)
        own = _outputs(stepper)
        if unknown := [name for name in observed if name not in own]:
            raise ArgumentError(f"expected observed values among {own[:8]}; got {unknown[:8]}")
        wanted = {name: observed.get(name) for name in own}
        attempts = []
        for arithmetic in _possibilities(grouping):
            ensemble = Ensemble(stepper, wanted, arithmetic)
            attempts.append(list(_described(ensemble, number)))
            if not ensemble.has_jumped or all(x.explained for x in attempts[-1]):
                break
        return min(attempts, key=lambda values: [not x.explained for x in values])

    def _stepper(self, run: Run, observed: Mapping[str, Stored]) -> Stepper:
        bound = run.program.exposing(list(observed)).bound(run.sample)
        return Stepper(bound, self.comparison.narrowing, self._programs)

    def _score(self, run: Run, observed: Mapping[str, Stored]) -> Score | None:
        standard, names = self.comparison.standard(run), _outputs(run.stepper)
        if not observed.keys() >= standard.blank.wide.keys():
            return None
        given = {x: as_arrays([observed[x]], "cpu")[0] for x in names if x in observed}
        is_whole = len(given) == len(names)
        result = unflatten(given.values(), run.stepper.bound.structure) if is_whole else given
        return standard.score(standard.case(result))


def _possibilities(grouping: Grouping | None) -> Sequence[Arithmetic]:
    """The harshest comes first. What is fused rounds less, but may not overflow where that does."""
    plain = grouping._replace(engine=grouping.engine.unoptimised) if grouping else None
    fused = [Arithmetic(grouping, jumps=True)] if grouping and plain != grouping else []
    return [Arithmetic(plain, jumps=True), *fused, Arithmetic(plain, jumps=False)]


def _outputs(stepper: Stepper) -> list[str]:
    return list(named(unflatten(itertools.count(), stepper.bound.structure)))


def _described(ensemble: Ensemble, number: int) -> Iterator[ObservedValue]:
    for name, distance in ensemble.distances().items():
        source = ensemble.maker(name).source
        node, op, layer = (source.name, source.op, source.layer) if source else (name, "", "")
        yield ObservedValue(name, node, op, layer, number, *distance)
