"""Runs a GPU kernel's own IR on this machine, with `machine.c` for its threads and memories.

The IR is changed only where it names the hardware or its own instructions, and to check each
access first. So this shows that schedules and kernels are right, and nothing about
LLVM's GPU back ends or any driver.
"""

import ctypes
import itertools
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import tools
from backends.gpu.kernels.instructions import modelled
from backends.gpu.kernels.warps import with_warps
from numpy.lib.array_utils import byte_bounds

import narrowcast as nc
from narrowcast.api.compiling.families import strides_of
from narrowcast.backends.cpu.runtime.loader import Library
from narrowcast.backends.gpu.codegen import kernel_module
from narrowcast.backends.gpu.schedule.kernels import launch_shared_bytes
from narrowcast.backends.gpu.schedule.program import schedule
from narrowcast.backends.llvm import machine_code as llvm
from narrowcast.backends.weights import WeightStore
from narrowcast.driver.pipeline import prepare
from narrowcast.formats import storage
from narrowcast.ir import index_error
from narrowcast.reference import interpret
from narrowcast.schedule.stages import BranchStep, LoopStep
from narrowcast.support.memory import allocate
from narrowcast.targets import find_target, host
from narrowcast.trace.tree import unflatten

READ_ONLY, WRITABLE, SHARED, STATUS = range(4)

_BUILTINS = {
    "thread_index": r"llvm.nvvm.read.ptx.sreg.tid.x|llvm.amdgcn.workitem.id.x|_Z12get_local_idj",
    "block_index": r"llvm.nvvm.read.ptx.sreg.ctaid.x|llvm.amdgcn.workgroup.id.x|_Z12get_group_idj",
}
_BARRIER = r"call void @(llvm.nvvm.barrier[\w.]*|llvm.amdgcn.s.barrier|_Z7barrierj)\(.*\)"
_ACCESS = r"^.*\b(load|store) (?:<(\d+) x )?(\w+)>?.*, ptr addrspace\(([13])\) (\S+), align (\d+)$"
_SHARED_ARRAY = r"@([\w.]+) = internal addrspace\(3\) global \[(\d+) x (\w+)\]"
_BYTES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8}


class Fault(Exception):
    """A kernel did what a GPU may punish."""


def simulate(function, *args, target="sm_90", mutate=None):
    """Like `nc.jit(function)(*args)` on a GPU. `mutate` may edit each kernel's IR."""
    traced, program, inputs = planned(function, *args, target=target)
    run = _Run(program, inputs, find_target(target), mutate)
    run.perform(program.steps)
    arrays = map(nc.Array, run.outputs, [node.dtype for node in traced.graph.outputs])
    return unflatten(arrays, traced.structure)


def planned(function, *args, target="sm_90"):
    """The traced function, its GPU program, and its arguments' data, which stay where they are."""
    traced, arguments = nc.jit(function).trace(*args)
    inputs = [argument.data for argument in arguments]
    starts = [data.ctypes.data % 16 // data.itemsize for data in inputs]
    strides = list(map(strides_of, arguments))
    program = schedule(prepare(traced.graph), strides, find_target(target), True, starts)
    return traced, program, inputs


class _Run:
    def __init__(self, program, inputs, target, mutate):
        self.program, self.inputs, self.target, self.mutate = program, inputs, target, mutate
        self.outputs = [_garbage(shape, storage(dtype)) for dtype, shape in program.outputs]
        self.arena = _garbage((program.arena.nbytes,), np.dtype("uint8"))
        self.status, store, self.weights = np.zeros(2, np.int64), WeightStore(), {}
        for buffer in program.weights:
            weight = store.fetch(buffer, lambda graph: interpret(graph, [])[0])
            self.weights[buffer] = _garbage(weight.shape, weight.dtype)
            self.weights[buffer][...] = weight

    def perform(self, steps):
        for step in steps:
            if isinstance(step, LoopStep):
                while self._data(step.flag)[0]:
                    self.perform(step.body)
            elif isinstance(step, BranchStep):
                self.perform(step.if_true if self._data(step.flag)[0] else step.if_false)
            else:
                self._launch(step)
            if self.status[0]:
                raise index_error(self.program.checks[self.status[0] - 1], int(self.status[1]))

    def _data(self, buffer):
        if buffer is self.program.status:
            return self.status
        if buffer is self.program.arena:
            return self.arena
        if buffer.kind == "temporary":
            part = self.arena[self.program.offsets[buffer] :][: buffer.nbytes]
            return part.view(storage(buffer.dtype))
        if buffer.kind == "weight":
            return self.weights[buffer]
        return (self.inputs if buffer.kind == "input" else self.outputs)[buffer.position]

    def _region(self, buffer):
        data = self._data(buffer)
        low, high = byte_bounds(data)
        kind = READ_ONLY if buffer.kind in ("input", "weight") else WRITABLE
        return low, high - low, data.itemsize, STATUS if data is self.status else kind, 0

    def _launch(self, launch):
        buffers, numbers = self.program.arguments[launch]
        library, parameter_count, shared = _loaded(launch.kernel, self.target, self.mutate)
        assert len(buffers) + len(numbers) == parameter_count <= 1024 // 8
        pointers = [self._data(buffer).ctypes.data & -16 for buffer in buffers]
        words = np.array([*pointers, *numbers], np.int64)
        # Of the arena, a launch may touch only its own temporaries.
        allowed = {*buffers, *launch.buffers} - {self.program.arena}
        regions = np.array([*shared, *map(self._region, allowed)], np.int64)
        places = (library["enter"], words.ctypes.data, launch.grid, launch.block)
        if fault := _machine()(*places, regions.ctypes.data, len(regions)):
            raise Fault(f"{fault.decode()} in a {type(launch.kernel).__name__}")


def _garbage(shape, dtype):
    data, _ = allocate(shape, dtype)
    data.reshape(-1).view(np.uint8)[:] = 0x5B
    return data


@cache
def _machine():
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "machine.so"), Path(__file__).with_name("machine.c")
        # A fortified longjmp refuses to go from one stack to another.
        options = ["-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-ffp-contract=off"]
        options += [source, "-lm", "-o", built]
        subprocess.run([tools.program("cc", "gcc"), *options], check=True)
        launch = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL).simulated_launch
    launch.argtypes, launch.restype = [ctypes.c_int64] * 6, ctypes.c_char_p
    return launch


@cache
def _loaded(kernel, target, mutate):
    """A kernel's code, how many parameters it has, and the regions of its shared memory."""
    _machine()
    text = kernel_module([kernel], target)
    text = mutate(text) if mutate else text
    sized = rf"internal \1 [{launch_shared_bytes(kernel) // 2} x i16] undef"
    text = re.sub(r"external (addrspace\(3\) global) \[0 x i8\]", sized, text)
    arrays = {name: (int(n), _BYTES[item]) for name, n, item in re.findall(_SHARED_ARRAY, text)}
    assert sum(count * size for count, size in arrays.values()) <= target.shared_bytes
    text = modelled(with_warps(_for_host(text), target.name))
    types = re.findall(r"(ptr|i64) [a-z ]*%", re.search(r"@kernel\(.*", text)[0])
    library = Library(llvm.to_object(text + _entry(types), host()), "enter", *arrays)
    shared = [(library[name], n * size, size, SHARED, 0) for name, (n, size) in arrays.items()]
    return library, len(types), shared


def _for_host(text):
    numbers = itertools.count()

    def checked(access):
        op, lanes, item, space, address, alignment = access.groups()
        size, flags = int(lanes or 1) * _BYTES[item], (int(space == "3"), int(op == "store"))
        check = f"ptr {address}, i64 {size}, i64 {alignment}, i32 {flags[0]}, i32 {flags[1]}"
        return f"  call void @simulated_access({check})\n{access[0]}"

    text, count = re.subn(_ACCESS, checked, text, flags=re.MULTILINE)
    assert count == len(re.findall(r"\b(load|store) .*addrspace\([13]\)", text))
    text = re.sub(_BARRIER, lambda _: f"call void @simulated_barrier(i32 {next(numbers)})", text)
    for name, spellings in _BUILTINS.items():
        text = re.sub(f"@({spellings})", f"@simulated_{name}", text)
    text = re.sub(r'call (\w+) asm "", "=v,0"\((.*)\)', r"bitcast \2 to \1", text)
    text = re.sub(r"define \w+_kernel (.*#0).*{", r"define \1 {", text)
    text = re.sub(r"(,| internal)? addrspace\(\d\)|fence .*|declare .*barrier.*", "", text)
    return f"""{text}
declare void @simulated_barrier(i32)
declare void @simulated_access(ptr, i64, i64, i32, i32)
"""


def _entry(types):
    """A function that calls the kernel with the words of an array."""
    lines = [
        f"%at{n} = getelementptr i64, ptr %words, i64 {n}\n%word{n} = load {each}, ptr %at{n}"
        for n, each in enumerate(types)
    ]
    call = f"call void @kernel({', '.join(f'{each} %word{n}' for n, each in enumerate(types))})"
    return "\n".join(["define void @enter(ptr %words) {", *lines, call, "ret void", "}"])
