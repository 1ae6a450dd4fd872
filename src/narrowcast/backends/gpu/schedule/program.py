"""A GPU program: a tree of launch, loop and branch steps over an arena.

The host steps through the tree, and reads a flag from the arena for each loop and branch. Launches
run one after another.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from narrowcast.backends.gpu.cuda.calls import VendorCall
from narrowcast.backends.gpu.methods import METHODS
from narrowcast.backends.gpu.schedule.kernels import MOST_NUMBERS, MOST_POINTERS, GpuKernel
from narrowcast.backends.gpu.schedule.launches import GpuLaunch, lower_stage
from narrowcast.backends.gpu.schedule.operands import fit_operands
from narrowcast.backends.gpu.schedule.rows import Rows, share_rows
from narrowcast.formats import INT64, storage
from narrowcast.ir import Graph, Node, TensorType
from narrowcast.ir.primitives import constant
from narrowcast.schedule.access import Buffer, Strides
from narrowcast.schedule.arena import plan_arena
from narrowcast.schedule.bodies import as_scalar_loop
from narrowcast.schedule.fuse import fuse
from narrowcast.schedule.methods import ProductMethod
from narrowcast.schedule.products import plan_products
from narrowcast.schedule.stages import (
    BranchStep,
    DotStage,
    LoopStep,
    ScalarLoopStage,
    StageStep,
    walk,
)
from narrowcast.schedule.tails import count_uses, fuse_tails
from narrowcast.targets import Target

GpuStep = (
    GpuLaunch | VendorCall | LoopStep[GpuLaunch | VendorCall] | BranchStep[GpuLaunch | VendorCall]
)


class Arguments(NamedTuple):
    """A launch's parameters: a pointer to each buffer, then each number in 64 bits."""

    buffers: tuple[Buffer, ...]
    """The program's status and arena, inputs, outputs and weights."""
    numbers: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class GpuProgram:
    steps: list[GpuStep]
    input_count: int
    outputs: list[TensorType]
    offsets: dict[Buffer, int]
    """Where in the arena each temporary is, in bytes."""
    arena: Buffer
    status: Buffer
    """Two words, zero before a run. After it: 1 plus a position in `checks`, and the bad index."""

    @cached_property
    def launches(self) -> list[GpuLaunch]:
        return [step for step in walk(self.steps) if isinstance(step, GpuLaunch)]

    @property
    def kernels(self) -> list[GpuKernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.launches))

    @property
    def weights(self) -> list[Buffer]:
        leaves = (step for step in walk(self.steps) if not isinstance(step, LoopStep | BranchStep))
        used = [step.buffers for step in leaves] + [[*x.buffers] for x in self.arguments.values()]
        return list(dict.fromkeys(x for buffers in used for x in buffers if x.weight))

    @cached_property
    def checks(self) -> list[Node]:
        return [check for launch in self.launches for check in launch.checks]

    @cached_property
    def arguments(self) -> dict[GpuLaunch, Arguments]:
        linked, code = {}, 1
        for launch in self.launches:
            linked[launch] = self._link(launch, code)
            code += len(launch.checks)
        return linked

    def _link(self, launch: GpuLaunch, first_code: int) -> Arguments:
        buffers, numbers = [self.status], [launch.first_block, first_code, *launch.numbers]
        for buffer, offset, strides, lookup in launch.operands:
            if buffer and buffer.kind == "temporary":
                offset += self.offsets[buffer] // storage(buffer.dtype).itemsize
                buffer = self.arena
            buffers += [buffer] if buffer else []
            numbers += [offset, *(lookup or ()), *strides]
        if spare := numbers[MOST_NUMBERS:]:
            table = constant(np.array(spare, np.int64), INT64)
            buffers.append(Buffer(INT64, table.size, "weight", weight=table))
        assert len(buffers) <= MOST_POINTERS
        return Arguments(tuple(buffers), tuple(numbers[:MOST_NUMBERS]))


def schedule(
    graph: Graph,
    strides: Sequence[Strides],
    target: Target,
    keep_weights: bool,
    starts: Sequence[int] | None = None,
    methods: Sequence[ProductMethod] = METHODS,
) -> GpuProgram:
    """Plan an inlined graph. `starts` gives how many elements each input is after its pointer."""
    stages = fuse(plan_products(graph, methods, target), strides, keep_weights)
    stages = fit_operands(stages, starts or [0] * len(strides))
    steps = _plan(stages, target, count_uses(stages))
    offsets, arena_bytes = plan_arena(steps)
    arena, status = Buffer(np.dtype("uint8"), arena_bytes), Buffer(INT64, 2)
    outputs = [output.type for output in graph.outputs]
    return GpuProgram(steps, len(graph.inputs), outputs, offsets, arena, status)


def _plan(
    stages: Sequence[StageStep], target: Target, uses: Counter[Buffer | None]
) -> list[GpuStep]:
    steps: list[GpuStep] = []
    for stage in share_rows(fuse_tails(stages, uses), uses, target):
        match stage:
            case LoopStep(flag, body) if whole := _as_one_kernel(body):
                steps.append(LoopStep(flag, lower_stage(whole, target)))
            case LoopStep(flag, body):
                steps.append(LoopStep(flag, _plan(body, target, uses)))
            case BranchStep(flag, yes, no):
                steps.append(BranchStep(flag, _plan(yes, target, uses), _plan(no, target, uses)))
            case Rows():
                steps += stage.lower(target)
            case DotStage():
                steps += stage.emitter(stage, target)
            case _:
                steps += lower_stage(stage, target)
    return steps


def _as_one_kernel(body: Sequence[StageStep]) -> ScalarLoopStage | None:
    """A loop over single elements, which one thread runs without going back to the host."""
    whole = as_scalar_loop(body)
    return whole if whole and len(whole.accesses()) <= MOST_POINTERS - 2 else None
