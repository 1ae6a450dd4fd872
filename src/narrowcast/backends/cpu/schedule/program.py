"""A program: a tree of launch, loop and branch steps over an arena."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from narrowcast.backends.cpu.methods import METHODS
from narrowcast.backends.cpu.schedule.kernels import CpuKernel
from narrowcast.backends.cpu.schedule.launches import CpuLaunch, CpuStep, LaunchPlanner
from narrowcast.ir import Graph, TensorType
from narrowcast.ir.primitives import is_in_place
from narrowcast.schedule.access import Buffer, Strides
from narrowcast.schedule.arena import plan_arena
from narrowcast.schedule.fuse import fuse
from narrowcast.schedule.products import plan_products
from narrowcast.schedule.stages import walk
from narrowcast.schedule.tails import count_uses
from narrowcast.targets import Target


@dataclass(frozen=True, eq=False)
class CpuProgram:
    steps: list[CpuStep]
    input_count: int
    outputs: list[TensorType]
    offsets: dict[Buffer, int]
    arena_bytes: int

    @cached_property
    def launches(self) -> list[CpuLaunch]:
        return [step for step in walk(self.steps) if isinstance(step, CpuLaunch)]

    @property
    def weights(self) -> list[Buffer]:
        operands = (x for launch in self.launches for call in launch.calls for x in call.operands)
        return list(dict.fromkeys(x.buffer for x in operands if x.buffer and x.buffer.weight))

    @property
    def kernels(self) -> list[CpuKernel]:
        return list(dict.fromkeys(x.kernel for launch in self.launches for x in launch.calls))


def schedule(
    graph: Graph, strides: Sequence[Strides], target: Target, threads: int, keep_weights: bool
) -> CpuProgram:
    """Plan an inlined graph. `threads` only sizes the blocks of products; it changes no bit."""
    stages = fuse(plan_products(graph, METHODS, target), strides, keep_weights)
    steps = LaunchPlanner(target, threads, count_uses(stages)).plan(stages)
    outputs = [TensorType(x.dtype, (0,)) if is_in_place(x) else x.type for x in graph.outputs]
    return CpuProgram(steps, len(graph.inputs), outputs, *plan_arena(steps))
