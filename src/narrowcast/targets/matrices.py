"""Matrix instructions as records: their shapes, types and fragments, and whose arithmetic they are.

An instruction computes C + A B once, with all the lanes of a warp. Each lane holds a few elements
of each matrix, and that is its fragment.
"""

from typing import NamedTuple

from narrowcast.formats import BFLOAT16, FLOAT16, Format
from narrowcast.formats.format import TF32

Place = tuple[int, int]
"""In A a row and a step of the depth, in B a column and a step, and in C a row and a column."""


class Fragment(NamedTuple):
    """Lane `n` holds `elements`, moved by `n // group` times `outer` and `n % group` times `inner`.

    All those moves have different bits, so adding them never carries.
    """

    elements: tuple[Place, ...]
    """Those of lane 0, in the order of its registers, and from their low bits up."""
    group: int
    outer: Place
    inner: Place


class MatrixInstruction(NamedTuple):
    intrinsic: str
    operands: Format
    """Of both A and B. C is float32."""
    register: str
    """LLVM's type of one argument of the intrinsic. A fragment of A or B may fill several."""
    shape: tuple[int, int, int]
    """Rows, columns and depth."""
    a: Fragment
    b: Fragment
    c: Fragment
    unit: str
    """The name of the `MatrixUnit` that adds as it does."""

    @property
    def lanes(self) -> int:
        rows, columns, _ = self.shape
        return rows * columns // len(self.c.elements)

    @property
    def itemsize(self) -> int:
        """The bytes of an element of A or B in a register. That of tf32 is a float32."""
        return self.operands.storage.itemsize


def mma_sync(unit: str) -> tuple[MatrixInstruction, ...]:
    """NVIDIA's, from sm_80. A register holds two neighbouring steps, or one of tf32."""

    def instruction(name: str, operands: Format, register: str) -> MatrixInstruction:
        run = 4 // operands.storage.itemsize
        steps = [range(first, first + run) for first in (0, 4 * run)]
        a = tuple((row, step) for half in steps for row in (0, 8) for step in half)
        b = tuple((0, step) for half in steps for step in half)
        return MatrixInstruction(
            f"llvm.nvvm.mma.m16n8k{8 * run}.row.col.{name}",
            operands,
            register,
            shape=(16, 8, 8 * run),
            a=Fragment(a, group=4, outer=(1, 0), inner=(0, run)),
            b=Fragment(b, group=4, outer=(1, 0), inner=(0, run)),
            c=Fragment(((0, 0), (0, 1), (8, 0), (8, 1)), group=4, outer=(1, 0), inner=(0, 2)),
            unit=unit,
        )

    return (
        instruction("bf16", BFLOAT16, "i32"),
        instruction("f32.f32", FLOAT16, "<2 x half>"),
        instruction("tf32", TF32, "i32"),
    )


def mfma(unit: str) -> tuple[MatrixInstruction, ...]:
    """AMD's, from gfx90a."""
    factor = Fragment(((0, 0), (0, 1), (0, 2), (0, 3)), group=16, outer=(0, 4), inner=(1, 0))
    total = Fragment(((0, 0), (1, 0), (2, 0), (3, 0)), group=16, outer=(4, 0), inner=(0, 1))
    kinds = [("bf16.1k", BFLOAT16, "<4 x i16>"), ("f16", FLOAT16, "<4 x half>")]
    return tuple(
        MatrixInstruction(
            f"llvm.amdgcn.mfma.f32.16x16x16{name}",
            operands,
            register,
            shape=(16, 16, 16),
            a=factor,
            b=factor,
            c=total,
            unit=unit,
        )
        for name, operands, register in kinds
    )
