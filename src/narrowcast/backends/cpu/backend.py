"""The CPU as a back end."""

from collections.abc import Sequence

from narrowcast.backends.c_names import ExportNames
from narrowcast.backends.cpu.build import build, build_general
from narrowcast.backends.cpu.methods import METHODS
from narrowcast.backends.protocol import CompilerBackend, General, Runnable, TargetCode
from narrowcast.backends.weights import WeightStore
from narrowcast.ir import Graph
from narrowcast.schedule.access import Strides
from narrowcast.targets import Target, host
from narrowcast.transforms.repeats import read_in_place
from narrowcast.transforms.tabulate import tabulate


class CpuBackend(CompilerBackend):
    methods = METHODS
    passes = (read_in_place, tabulate)
    takes_sizes = True

    def compile(
        self, graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore | None
    ) -> Runnable:
        return build(graph, strides, host(), weights)

    def compile_general(
        self, graph: Graph, strides: Sequence[Strides], weights: WeightStore
    ) -> General:
        return build_general(graph, strides, host(), weights)

    def lower(
        self, graph: Graph, strides: Sequence[Strides], target: Target, names: ExportNames
    ) -> TargetCode:
        from narrowcast.backends.cpu.export.module import Export  # Few programs are exported.

        return Export(graph, target, names)


BACKEND = CpuBackend()
