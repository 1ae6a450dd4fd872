"""GPUs as a back end: schedule, compile, load, and upload the weights."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

from narrowcast.backends.c_names import ExportNames
from narrowcast.backends.device import Device
from narrowcast.backends.gpu.codegen import kernel_module
from narrowcast.backends.gpu.cuda.calls import Request
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.backends.gpu.executable import GpuExecutable, Linked
from narrowcast.backends.gpu.matrix_probe import strides_of
from narrowcast.backends.gpu.methods import METHODS
from narrowcast.backends.gpu.opencl import OpenCLDevice
from narrowcast.backends.gpu.probe import require_exact_arithmetic
from narrowcast.backends.gpu.schedule.kernels import GpuKernel, launch_shared_bytes
from narrowcast.backends.gpu.schedule.program import GpuProgram, schedule
from narrowcast.backends.gpu.trust import Trust
from narrowcast.backends.llvm import machine_code
from narrowcast.backends.llvm.disk_cache import compile_described
from narrowcast.backends.protocol import CompilerBackend, Runnable, TargetCode
from narrowcast.backends.registry import evaluate_on_host, open_device
from narrowcast.backends.weights import WeightStore
from narrowcast.errors import UnsupportedError
from narrowcast.formats import Data
from narrowcast.ir import Graph
from narrowcast.schedule.access import Strides
from narrowcast.schedule.methods import ProductMethod
from narrowcast.targets import Target

KERNELS_KEPT = 2048
KINDS: dict[str, Callable[[str, int], Device]] = {"cuda": CudaDevice, "opencl": OpenCLDevice}


class GpuBackend(CompilerBackend):
    methods = METHODS

    def compile(
        self, graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore | None
    ) -> Runnable:
        store = WeightStore() if weights is None else weights
        return _build(graph, strides, trust_in(device), store)

    def lower(
        self, graph: Graph, strides: Sequence[Strides], target: Target, names: ExportNames
    ) -> TargetCode:
        return _KernelModule(graph, strides, target)

    def open(self, device: str) -> Device:
        kind, _, ordinal = device.partition(":")
        return KINDS[kind](device, int(ordinal or 0))


BACKEND = GpuBackend()


class _KernelModule:
    """A program's kernels. The host's part, which launches them, is not exported."""

    def __init__(self, graph: Graph, strides: Sequence[Strides], target: Target) -> None:
        self._graph, self._strides, self._target = graph, strides, target

    @cached_property
    def llvm(self) -> str:
        kernels = schedule(self._graph, self._strides, self._target, True).kernels
        return kernel_module(kernels, self._target)

    @property
    def object(self) -> bytes:
        return machine_code.to_object(self.llvm, self._target)

    @property
    def header(self) -> str:
        raise UnsupportedError(f"expected a CPU target for a C header; got {self._target.name}")


def _build(
    graph: Graph, strides: Sequence[Strides], trust: Trust, weights: WeightStore
) -> GpuExecutable:
    def link(starts: tuple[int, ...], refused: frozenset[Request]) -> Linked:
        while True:
            program = schedule(graph, strides, trust.target, True, starts, trust.methods(refused))
            if trust.admits(program.kernels):
                return _linked(program, trust.device, weights)

    return GpuExecutable(trust.device, link, len(graph.inputs))


def _linked(program: GpuProgram, device: Device, weights: WeightStore) -> Linked:
    functions = {kernel: load_function(kernel, device) for kernel in program.kernels}
    uploaded = {x: weights.fetch_on(device, x, evaluate_on_host) for x in program.weights}
    return Linked(device, program, functions, uploaded)


@cache
def trust_in(name: str) -> Trust:
    """Its arithmetic must be exact. PTX defines that, where OpenCL leaves it open."""
    device = open_device(name)

    def try_out(graph: Graph, arguments: Sequence[Data], *methods: ProductMethod) -> Data:
        def link(starts: tuple[int, ...], _: object) -> Linked:
            program = schedule(graph, strides_of(arguments), device.target, True, starts, methods)
            return _linked(program, device, WeightStore())

        result: Data = GpuExecutable(device, link, len(arguments))(arguments)[0].download()
        return result

    if device.target.dialect == "spirv":
        require_exact_arithmetic(f"{name} ({device.model})", try_out)
    return Trust(device, try_out)


@lru_cache(maxsize=KERNELS_KEPT)
def load_function(kernel: GpuKernel, device: Device) -> Any:
    code = compile_kernel(kernel, device.target)
    with device.active():
        return device.load(code, launch_shared_bytes(kernel))


def compile_kernel(kernel: GpuKernel, target: Target) -> bytes:
    return compile_described(repr(kernel), lambda: kernel_module([kernel], target), target)
