"""A program's gradients as a program of their own, in which each backward step is an operation.

So they are judged and diagnosed as any outputs are, and each step rounds as the one that it undoes.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from narrowcast.analysis.run.steps import named
from narrowcast.api.arrays.array import as_arrays
from narrowcast.api.compiling.programs import Programs, Traced
from narrowcast.api.program import Bound, Program, Trainable
from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT32, Format
from narrowcast.ir import Graph, Node, placeholder, rewrite, with_subgraphs
from narrowcast.ir.outline import outline_of
from narrowcast.ops.core import convert, reshaped, widen
from narrowcast.trace import Stored, Tracer, stored, tracing
from narrowcast.trace.tree import flatten, unflatten
from narrowcast.transforms.autodiff.reverse import pull_back
from narrowcast.transforms.precision.narrow import narrow
from narrowcast.transforms.precision.narrowing import Narrowing

PREFIX = "gradient of "
_BACKWARD = 2**62
"""The ids of backward steps start here, past those of any front end."""


class Backward(NamedTuple):
    graph: Graph
    """Its last input is the scale of the loss, and its outputs are the scaled gradients."""
    arguments: list[Stored]
    names: list[str]


@dataclass
class GradientProgram(Program):
    inner: Program
    narrowing: Narrowing | None = None
    idle: Set[str] = frozenset()
    """The gradients that are left out."""
    packs_weights = False
    _programs: Programs = field(default_factory=lambda: Programs(capacity=2))

    def __post_init__(self) -> None:
        self.original = self.inner.original

    def __call__(self, sample: Any) -> Any:
        return next(self.at_scales(sample, iter([1.0])))

    def at_scales(self, sample: Any, scales: Iterator[float]) -> Iterator[dict[str, Any]]:
        """The gradients of the loss times each scale, from one compilation."""
        graph, arguments, names = self._backward(sample)
        if self.narrowing:
            graph = narrow(graph, self.narrowing.recipe(outline_of(graph)))
        compiled = self._programs.add(None, Traced(graph, None), arguments, "cpu")
        for scale in scales:
            results = compiled([*arguments[:-1], stored(np.array(scale, np.float32))])
            yield dict(zip(names, as_arrays(results, "cpu"), strict=True))

    def is_sample(self, inputs: Any) -> bool:
        return self.inner.is_sample(inputs)

    def feeds(self, sample: Any) -> Mapping[str, Any]:
        return self.inner.feeds(sample)

    def bound(self, sample: Any) -> Bound:
        graph, arguments, names = self._backward(sample)
        return Bound(
            outline_of(graph),
            dict(zip(graph.inputs, arguments, strict=True)),
            lambda evaluator: evaluator.run(graph, list(map(evaluator.given, arguments))),
            flatten(dict.fromkeys(names, 0))[1],
        )

    def typed_for(self, narrowing: Narrowing | None) -> GradientProgram:
        return GradientProgram(self.inner.typed_for(narrowing), self.narrowing, self.idle)

    def narrowed(self, narrowing: Narrowing) -> GradientProgram:
        return GradientProgram(self.inner, narrowing, self.idle)

    def _backward(self, sample: Any) -> Backward:
        trainable = self.inner.trainable(sample)
        graph, loss = trainable.graph, _loss_of(trainable)
        learned = {
            PREFIX + x: at for x, at in trainable.learned.items() if PREFIX + x not in self.idle
        }
        scale, active = placeholder(FLOAT32, ()), set(learned.values())
        with tracing() as trace:
            trace.source_ids = count(_BACKWARD)
            flags = [at in active for at in range(len(graph.inputs))]
            alone = Graph(graph.inputs, (loss,))
            _, pullback = pull_back(alone, list(map(Tracer, graph.inputs)), flags, [True])
            gradients = pullback([reshaped(convert(Tracer(scale), loss.dtype), loss.shape)])
            found = {
                name: widen(convert(gradient, graph.inputs[at].dtype)).node
                for name, at in learned.items()
                if (gradient := gradients[at]) is not None
            }
        if not found:
            raise ArgumentError(
                "expected a loss that depends on a float argument, or on a parameter that "
                "requires a gradient; got one that has no gradients"
            )
        whole = _renumbered(Graph((*graph.inputs, scale), tuple(found.values())), Counter())
        return Backward(whole, [*trainable.arguments, stored(np.ones((), np.float32))], list(found))


def is_backward(id_: int) -> bool:
    return id_ >= _BACKWARD


def _loss_of(trainable: Trainable) -> Node:
    outputs = named(unflatten(trainable.graph.outputs, trainable.structure))
    loss: Node | None = outputs.get("loss", next(iter(outputs.values()), None))
    if loss is None or loss.size != 1 or not isinstance(loss.dtype, Format):
        given = ", ".join(f"{name} {x.type}" for name, x in [*outputs.items()][:4])
        raise ArgumentError(
            "gradients=True expects a loss: one float, as the first result or under the name "
            f"'loss'; got {given or 'no result'}"
        )
    return loss


def _renumbered(graph: Graph, counts: Counter[tuple[str, str]]) -> Graph:
    """A step's id follows from its name, so that a slice more in one sample shifts no other."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        if not (node.op == "call" and (source := node.source) and is_backward(source.id)):
            return with_subgraphs(node, inputs, lambda inner: _renumbered(inner, counts))
        key = source.name, source.op
        counts[key] += 1
        id_ = _BACKWARD + (zlib.crc32(repr(key).encode()) << 24) + counts[key]
        return replace(node, inputs=tuple(inputs), source=source._replace(id=id_))

    return rewrite(graph, rule)
