"""The intrinsics that a dialect lacks, or that LLVM gets wrong there."""

import operator
from collections.abc import Callable

from narrowcast.backends.llvm.codes import bits_of
from narrowcast.backends.llvm.values import Value, type_text


def _minimum(a: Value, b: Value) -> Value:
    """OpenCL's `fmin` drops a NaN, and does not order the zeros."""
    tie = (bits_of(a) | bits_of(b)).bitcast(a.dtype)
    return a.equals(b).select(tie, ((a < b) | a.is_nan()).select(a, b))


def _maximum(a: Value, b: Value) -> Value:
    tie = (bits_of(a) & bits_of(b)).bitcast(a.dtype)
    return a.equals(b).select(tie, ((a > b) | a.is_nan()).select(a, b))


def _fence(x: Value) -> Value:
    """LLVM 22 ends the process on a fence around a value that all of a wavefront shares.

    Empty assembly hides a value just as well, and says which kind of register holds it.
    """
    call = f'call {type_text(x.dtype)} asm "", "=v,0"'
    lanes = [x.builder.emit(f"{call}({lane.typed})", x.dtype) for lane in x.split()]
    return Value.joined(lanes) if x.lanes > 1 else lanes[0]


_Replacements = dict[str, Callable[..., Value]]
_SPIRV: _Replacements = {
    "llvm.umin.i1": operator.and_,
    "llvm.umax.i1": operator.or_,
    "llvm.minimum": _minimum,
    "llvm.maximum": _maximum,
    # OpenCL's `mad` may be as inexact as it likes.
    "llvm.fmuladd": lambda a, b, c: a.intrinsic("fma", b, c),
}
_AMDGPU: _Replacements = {"llvm.arithmetic.fence": _fence}
_BY_DIALECT: dict[str | None, _Replacements] = {"spirv": _SPIRV, "amdgpu": _AMDGPU}


def replacement(intrinsic: str, dialect: str | None) -> Callable[..., Value] | None:
    """What to emit in its place, if anything. A name without a type stands for every type."""
    known = _BY_DIALECT.get(dialect, {})
    return known.get(intrinsic) or known.get(intrinsic.rpartition(".")[0])
