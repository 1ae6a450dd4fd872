"""The function that a C program calls: it fills a frame, and runs the program to its end.

Its parameters are the inputs, the outputs and the workspace. An input of no axes passes by value,
and all else by address. It gives 0, or the number, from 1, of the index check that failed.
"""

from collections.abc import Sequence

import numpy as np

from narrowcast.backends.cpu.codegen.environment import default_float_environment
from narrowcast.backends.cpu.runtime.linking import Symbol
from narrowcast.backends.cpu.schedule.kernels import Frame
from narrowcast.backends.cpu.schedule.program import CpuProgram
from narrowcast.backends.llvm.builder import Builder
from narrowcast.backends.llvm.values import BIT, I32, I64, Scalar, Value, type_text, width
from narrowcast.formats import FLOAT32, FLOAT64, DType, storage
from narrowcast.ir import TensorType
from narrowcast.targets import Target

_ALIGNMENT = 64


def c_scalar(dtype: DType) -> Scalar:
    """The C type of an element. What C lacks crosses as its code, in an unsigned integer."""
    return np.dtype(dtype.name) if dtype in (FLOAT32, FLOAT64) else storage(dtype)


def workspace_bytes(program: CpuProgram) -> int:
    """With room to spare, so that a workspace may start at any address."""
    scratch_bytes = max((launch.scratch_bytes for launch in program.launches), default=0)
    return program.arena_bytes + scratch_bytes + _ALIGNMENT


def emit_start(
    program: CpuProgram, run: Builder, instructions: Symbol, checks: Sequence[Symbol]
) -> Builder:
    """`start(frame, workspace)`, for a frame that has its arrays. It leaves a check's number."""
    builder = Builder(run.target, "runner.start", 2)
    frame_address, workspace = builder.parameters
    frame, arena = builder.at(frame_address), (workspace + (_ALIGNMENT - 1)) & -_ALIGNMENT
    for word in range(Frame.ARRAYS):
        frame[word] = 0
    frame[Frame.ARENA], frame[Frame.SCRATCH] = arena, arena + program.arena_bytes
    with default_float_environment(builder), builder.repeat_while(lambda: frame[Frame.RESUME] >= 0):
        builder.invoke(run, Value(builder, str(instructions), I64), frame_address, 0)
    status, failed = frame[Frame.STATUS], builder.constant(0)
    for number, check in enumerate(checks, start=1):
        failed = status.equals(Value(builder, str(check), I64)).select(number, failed)
    frame[Frame.STATUS] = failed
    return builder


def entry_text(name: str, inputs: Sequence[TensorType], output_count: int, start: Builder) -> str:
    """The entry point. It reads only the bits of each scalar's own type."""
    arrays = [*inputs, *[None] * output_count]
    parameters, body = [], [f"%frame = alloca [{Frame.ARRAYS + len(arrays)} x i64]"]
    for position, array in enumerate(arrays):
        address = f"%array{position}"
        if array is None or array.shape:
            parameters.append(f"ptr {address}")
        else:
            scalar, value = c_scalar(array.dtype), f"%scalar{position}"
            parameters.append(f"{type_text(scalar)}{_extension(scalar, start.target)} {value}")
            stored = f"{type_text(scalar)} {value}"
            if scalar == BIT:
                body.append(f"%byte{position} = zext {stored} to i8")
                stored = f"i8 %byte{position}"
            body += [f"{address} = alloca i64", f"store {stored}, ptr {address}"]
        slot = f"%slot{position} = getelementptr i64, ptr %frame, i64 {Frame.ARRAYS + position}"
        body += [slot, f"store ptr {address}, ptr %slot{position}"]
    body += [
        "%frame.word = ptrtoint ptr %frame to i64",
        "%workspace.word = ptrtoint ptr %workspace to i64",
        f"call void @{start.name}(i64 %frame.word, i64 %workspace.word)",
        f"%failed = getelementptr i64, ptr %frame, i64 {Frame.STATUS:d}",
        "%number = load i64, ptr %failed",
        "%status = trunc i64 %number to i32",
        "ret i32 %status",
    ]
    signature = f"@{name}({', '.join([*parameters, 'ptr %workspace'])})"
    head = f"define{_extension(I32, start.target)} i32 {signature} nounwind {{"
    return "\n  ".join([head, *body]) + "\n}\n"


def _extension(scalar: Scalar, target: Target) -> str:
    """How the target's C ABI fills the rest of a register, as an LLVM attribute."""
    if scalar.kind == "f" or width(scalar) >= target.extends_to:
        return ""
    signed = scalar.kind == "i" or (width(scalar) == 32 and target.sign_extends_words)
    return " signext" if signed else " zeroext"
