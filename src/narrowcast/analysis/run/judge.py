"""What a sample's narrow outputs are held to: which outputs, of which program, by which metric."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from narrowcast.analysis.measure.default import destruction, with_losses
from narrowcast.analysis.measure.metric import Case, Metric, Outputs, Score
from narrowcast.analysis.measure.parts import labelled
from narrowcast.analysis.measure.statistics import as_numbers
from narrowcast.analysis.run.runner import Run
from narrowcast.analysis.run.steps import Mix, Stepper, named
from narrowcast.analysis.run.versions import held
from narrowcast.errors import ArgumentError, OperandTypeError
from narrowcast.formats import Data, Format
from narrowcast.ir import Graph
from narrowcast.trace import stored
from narrowcast.trace.tree import unflatten

_CACHE = re.compile(
    r"(present|past_key_values)(\.|_\d|_(key|value)\w*[._]\d)|cache\w*\.([\w.]+\.)?\d"
)
"""It has a layer's number, unlike `present_value`."""


@dataclass(frozen=True)
class Judge:
    metric: Metric
    patterns: tuple[str, ...] | None
    """Globs over the outputs that are judged. None is all but a cache."""

    def chosen(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        if self.patterns is None:
            return [name for name in names if not _is_cache(name)] or names
        for pattern in self.patterns:
            if not any(_matches(name, pattern) for name in names):
                shown = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
                raise ArgumentError(f"outputs={pattern!r} matches nothing; expected one of {shown}")
        return [name for name in names if any(_matches(name, x) for x in self.patterns)]

    def standard(self, narrow: Run, wide: Run) -> "Standard":
        result, stepper = wide.wide(), wide.stepper
        outputs = named(result)
        own = list(named(unflatten(itertools.count(), narrow.stepper.bound.structure)))
        if not own:
            raise ArgumentError("expected a program that returns arrays to judge; got no result")
        counterparts = {name: name for name in own if name in outputs}
        if not counterparts:
            if len(own) != len(outputs):
                raise ArgumentError(
                    f"expected a reference with the outputs {own[:8]}, or with as many under other "
                    f"names; got {list(outputs)[:8]}"
                )
            counterparts = dict(zip(own, outputs, strict=True))
        judged = {name: counterparts[name] for name in self.chosen(counterparts)}
        places = {name: list(outputs).index(other) for name, other in judged.items()}
        return Standard(
            self.metric,
            Case(
                narrow={},
                wide={name: _values(outputs[other]) for name, other in judged.items()},
                feeds=narrow.program.feeds(narrow.sample),
                parts=_parts(stepper, places) if self.metric.is_local else {},
                raw=(None, result, narrow.sample),
            ),
            caches=[] if self.patterns else [name for name in counterparts if name not in judged],
        )


class Standard(NamedTuple):
    """One sample's wide outputs, ready for any number of narrow runs to be scored against."""

    metric: Metric
    blank: Case
    caches: list[str]
    """The outputs that are left out by default."""

    def case(self, narrow: Any) -> Case:
        outputs = named(narrow)
        values = {name: _values(outputs[name]) for name in self.blank.wide}
        return self.blank._replace(narrow=values, raw=(narrow, *self.blank.raw[1:]))

    @np.errstate(all="ignore")
    def score(self, case: Case) -> Score:
        return self.metric.score(case)

    @np.errstate(all="ignore")
    def with_destruction(self, score: Score, case: Case, fmt: Format) -> Score:
        """`case` is of a run in which only the values outside the range of `fmt` were rounded."""
        return with_losses(score, destruction(case, fmt.smallest_normal))

    def failed(self, failure: str) -> Score:
        return Score(dict.fromkeys(self.blank.wide), failure=failure)


def output_patterns(outputs: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    patterns = (
        tuple(outputs)
        if isinstance(outputs, Iterable) and not isinstance(outputs, str)
        else (outputs,)
    )
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise OperandTypeError(f"expected names or globs of the outputs to judge; got {outputs!r}")
    return patterns


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def has_cache(outputs: Iterable[str]) -> bool:
    return any(map(_is_cache, outputs))


def _is_cache(name: str) -> bool:
    """Keys and values that are only fed back. The logits have read them already."""
    return bool(_CACHE.match(name))


def _values(output: Any) -> Data:
    return as_numbers(held(stored(output)))


def _parts(stepper: Stepper, places: Mapping[str, int]) -> Outputs:
    graph, arguments = stepper.graphs[-1]
    labels = labelled(graph, stepper.versions.constants(graph))
    found = {name: label for name, at in places.items() if (label := labels[at])}
    if not found:
        return {}
    program = Graph(graph.inputs, tuple(found.values()))
    arrays = Mix(stepper.versions, {}).run(program, [argument() for argument in arguments])
    return dict(zip(found, map(as_numbers, arrays), strict=True))
