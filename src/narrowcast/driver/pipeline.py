"""The pipeline, from a traced or imported graph to something that runs."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

from narrowcast.backends.cpu.codegen.kernel import emit_kernel
from narrowcast.backends.cpu.codegen.runner import lone_runner, runner_module
from narrowcast.backends.cpu.runtime.executable import Executable, Runner
from narrowcast.backends.cpu.runtime.loader import Library
from narrowcast.backends.cpu.runtime.pool import ThreadPool, thread_count
from narrowcast.backends.cpu.schedule.program import schedule
from narrowcast.backends.gpu.runtime import KINDS, device_name
from narrowcast.backends.llvm.builder import module_text
from narrowcast.backends.llvm.disk_cache import compile_described
from narrowcast.backends.weights import WeightStore
from narrowcast.errors import ArgumentError
from narrowcast.formats import Data
from narrowcast.ir import Graph, verify
from narrowcast.reference import interpret
from narrowcast.schedule.access import Strides
from narrowcast.schedule.kernels import Kernel
from narrowcast.support.memory import drop_spares, release_pages
from narrowcast.targets import Target, host
from narrowcast.transforms.inline import inline
from narrowcast.transforms.loosen import loosen
from narrowcast.transforms.simplify import simplify

HOST_DEVICES = ("cpu", "reference")
PASSES = [loosen, inline, simplify]
KERNELS_KEPT = 2048

Runnable = Callable[[Sequence[Data]], list[Data]]


def check_device(device: str) -> str:
    """The device's usual name. A GPU is not opened until it is used."""
    if device in HOST_DEVICES:
        return device
    match = re.fullmatch(r"(\w+)(?::([0-9]{1,4}))?", device) if isinstance(device, str) else None
    if not match or match[1] not in KINDS:
        raise ArgumentError(
            f"device must be one of {', '.join((*HOST_DEVICES, *KINDS))}, or a GPU with its "
            f"number, such as cuda:1; got {device!r}"
        )
    return device_name(match[1], int(match[2] or 0))


def prepare(graph: Graph) -> Graph:
    for run_pass in PASSES:
        graph = run_pass(graph)
    verify(graph)
    return graph


def compile_graph(
    graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore
) -> Runnable:
    """A function from arguments with these strides to results, all in stored form."""
    if device == "reference":
        return partial(interpret, inline(graph))
    if device == "cpu":
        return build(prepare(graph), strides, host(), weights)
    from narrowcast.backends.gpu import backend as gpu

    chosen = gpu.trusted_device(device, _evaluate_on_host)
    return gpu.build_on_gpu(prepare(graph), strides, chosen, weights, _evaluate_on_host)


def _evaluate_on_host(expression: Graph) -> Data:
    return build(expression, [], host(), None)([])[0]


def build(
    graph: Graph, strides: Sequence[Strides], target: Target, weights: WeightStore | None
) -> Executable:
    """Compile a prepared graph, for a target that this machine can run.

    Without a weight store, expressions of constants are part of the program.
    """

    def evaluate(expression: Graph) -> Data:
        (result,) = build(expression, [], target, None)([])
        for node in expression.nodes:
            if node.op == "const":  # The program reads the result instead, from now on.
                release_pages(node["value"].data)
        return result

    drop_spares()  # Rounding weights needs memory, and leaves blocks that no run will ask for.
    program = schedule(graph, strides, target, thread_count(), keep_weights=weights is not None)
    kernels = {kernel: load_kernel(kernel, target) for kernel in program.kernels}
    store = WeightStore() if weights is None else weights
    arrays = {buffer: store.fetch(buffer, evaluate) for buffer in program.weights}
    drop_spares()
    is_shared = any(launch.threads > 1 for launch in program.launches)
    return Executable(program, kernels, arrays, _pool().run if is_shared else _alone())


@lru_cache(maxsize=KERNELS_KEPT)
def load_kernel(kernel: Kernel, target: Target) -> Library:
    def write_module() -> str:
        return module_text(emit_kernel(kernel, target))

    return Library(compile_described(repr(kernel), write_module, target), "kernel")


@cache
def _alone() -> Runner:
    """For small programs: it compiles in half the time, and has no use for its last argument."""
    runner = compile_described("lone runner", lambda: module_text(*lone_runner(host())), host())
    return Library(runner, "runner.run").function("runner.run", 3)


@cache
def _pool() -> ThreadPool:
    runner = compile_described("runner", lambda: runner_module(host()), host())
    return ThreadPool(Library(runner, "run", "serve"))
