"""The interpreter as a back end: the `reference` device. It compiles nothing."""

from collections.abc import Sequence
from functools import partial

from narrowcast.backends.protocol import CompilerBackend, Runnable
from narrowcast.backends.weights import WeightStore
from narrowcast.ir import Graph
from narrowcast.reference import interpret
from narrowcast.schedule.access import Strides


class InterpreterBackend(CompilerBackend):
    is_oracle = True

    def compile(
        self, graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore | None
    ) -> Runnable:
        return partial(interpret, graph)


BACKEND = InterpreterBackend()
