"""The end of the pipeline on a GPU: schedule, compile, load, and upload the weights."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from narrowcast.backends.gpu.codegen import kernel_module
from narrowcast.backends.gpu.probe import require_exact_arithmetic
from narrowcast.backends.gpu.runtime import open_device
from narrowcast.backends.gpu.runtime.device import Device
from narrowcast.backends.gpu.runtime.executable import GpuExecutable, Linked
from narrowcast.backends.gpu.schedule.kernels import Kernel
from narrowcast.backends.gpu.schedule.program import schedule
from narrowcast.backends.llvm.disk_cache import compile_described
from narrowcast.backends.weights import WeightStore
from narrowcast.formats import Data
from narrowcast.ir import Graph
from narrowcast.schedule.access import Strides
from narrowcast.targets import Target

KERNELS_KEPT = 2048


def build_on_gpu(
    graph: Graph,
    strides: Sequence[Strides],
    device: Device,
    weights: WeightStore,
    evaluate: Callable[[Graph], Data],
) -> GpuExecutable:
    """Compile a prepared graph. `evaluate` computes a weight on the host."""

    def link(starts: tuple[int, ...]) -> Linked:
        program = schedule(graph, strides, device.target, True, starts)
        functions = {kernel: load_function(kernel, device) for kernel in program.kernels}
        uploaded = {x: weights.fetch_on(device, x, evaluate) for x in program.weights}
        return Linked(device, program, functions, uploaded)

    return GpuExecutable(device, link, len(graph.inputs))


@cache
def trusted_device(name: str, evaluate: Callable[[Graph], Data]) -> Device:
    """The device, if its arithmetic is exact. PTX defines that, where OpenCL leaves it open."""
    device = open_device(name)

    def run(graph: Graph, arguments: Sequence[Data]) -> Data:
        executable = build_on_gpu(graph, [(1,)] * len(arguments), device, WeightStore(), evaluate)
        result: Data = executable(arguments)[0].download()
        return result

    if device.target.dialect == "spirv":
        require_exact_arithmetic(f"{name} ({device.model})", run)
    return device


@lru_cache(maxsize=KERNELS_KEPT)
def load_function(kernel: Kernel, device: Device) -> Any:
    code = compile_kernel(kernel, device.target)
    with device.active():
        return device.load(code)


def compile_kernel(kernel: Kernel, target: Target) -> bytes:
    return compile_described(repr(kernel), lambda: kernel_module([kernel], target), target)
