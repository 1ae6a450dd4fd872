"""The end of the pipeline on the CPU: schedule, compile, load, and pack the weights."""

from collections.abc import Sequence
from functools import cache, lru_cache

from narrowcast.backends.cpu.codegen.kernel import emit_kernel
from narrowcast.backends.cpu.codegen.runner import lone_runner, runner_module
from narrowcast.backends.cpu.runtime.executable import ExactExecutable, NativeRunner
from narrowcast.backends.cpu.runtime.general import GeneralExecutable
from narrowcast.backends.cpu.runtime.loader import Library
from narrowcast.backends.cpu.runtime.pool import ThreadPool
from narrowcast.backends.cpu.schedule.kernels import CpuKernel
from narrowcast.backends.cpu.schedule.program import CpuProgram, schedule
from narrowcast.backends.llvm.builder import module_text
from narrowcast.backends.llvm.disk_cache import compile_described
from narrowcast.backends.weights import WeightStore
from narrowcast.formats import Data
from narrowcast.ir import Graph
from narrowcast.ir.sizes import typical
from narrowcast.schedule.access import Buffer, Strides
from narrowcast.support.memory import drop_spares, release_pages
from narrowcast.support.threads import thread_count
from narrowcast.targets import Target, host

KERNELS_KEPT = 2048


def build(
    graph: Graph, strides: Sequence[Strides], target: Target, weights: WeightStore | None
) -> ExactExecutable:
    """Compile a prepared graph, for a target that this machine can run.

    Without a weight store, expressions of constants are part of the program.
    """
    program = schedule(graph, strides, target, thread_count(), keep_weights=weights is not None)
    return ExactExecutable(program, *_loaded(program, target, weights))


def build_general(
    graph: Graph, strides: Sequence[Strides], target: Target, weights: WeightStore
) -> GeneralExecutable:
    program = schedule(graph, strides, target, thread_count(), keep_weights=True)
    return GeneralExecutable(program, *_loaded(program, target, weights))


def _loaded(
    program: CpuProgram, target: Target, weights: WeightStore | None
) -> tuple[dict[CpuKernel, Library], dict[Buffer, Data], NativeRunner]:
    def evaluate(expression: Graph) -> Data:
        (result,) = build(expression, [], target, None)([])
        for node in expression.nodes:
            if node.op == "const":  # The program reads the result instead, from now on.
                release_pages(node["value"].data)
        return result

    drop_spares()  # Rounding weights needs memory, and leaves blocks that no run will ask for.
    kernels = {kernel: load_kernel(kernel, target) for kernel in program.kernels}
    store = WeightStore() if weights is None else weights
    arrays = {buffer: store.fetch(buffer, evaluate) for buffer in program.weights}
    drop_spares()
    is_shared = any(typical(launch.threads) > 1 for launch in program.launches)
    return kernels, arrays, _pool().run if is_shared else _alone()


@lru_cache(maxsize=KERNELS_KEPT)
def load_kernel(kernel: CpuKernel, target: Target) -> Library:
    def write_module() -> str:
        return module_text(emit_kernel(kernel, target))

    return Library(compile_described(repr(kernel), write_module, target), "kernel")


@cache
def _alone() -> NativeRunner:
    """For small programs: it compiles in half the time, and has no use for its last argument."""
    runner = compile_described("lone runner", lambda: module_text(*lone_runner(host())), host())
    return Library(runner, "runner.run").function("runner.run", 3)


@cache
def _pool() -> ThreadPool:
    runner = compile_described("runner", lambda: runner_module(host()), host())
    return ThreadPool(Library(runner, "run", "serve"))
