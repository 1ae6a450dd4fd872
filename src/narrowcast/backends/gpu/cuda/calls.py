"""A product whose plan names a vendor's library, as a call that the library accepts.

An operand stays where it is if the routine can read it there. Otherwise it is copied first.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast.backends.gpu.schedule.copies import Copies, type_of, with_weight_in
from narrowcast.backends.gpu.schedule.launches import GpuLaunch, lower_stage
from narrowcast.formats import DType, storage
from narrowcast.ir import Shape, Source
from narrowcast.ir.contraction import MatrixSizes, matrix_sizes, windows_of
from narrowcast.schedule.access import Access, Buffer, coalesce, row_major
from narrowcast.schedule.plans import ProductPlan
from narrowcast.schedule.stages import DotStage
from narrowcast.schedule.work import Work, work_of
from narrowcast.targets import Target

ALIGNMENT = 16
"""In bytes: what every buffer's base has, and what cuBLASLt and cuDNN are told to expect."""
INDEX_LIMIT = 2**31
"""The routines take sizes and leading dimensions as 32-bit integers."""


class MatrixLayout(NamedTuple):
    """How a batch of matrices lies in memory. Distances count elements."""

    along_depth: bool
    """Whether neighbours along the summed axis are adjacent, rather than along the other."""
    leading: int
    """The distance between neighbours along the axis where they are not adjacent."""
    step: int
    """The distance from one matrix to the next, which is 0 if they are all the same one."""


class Gemm(NamedTuple):
    """[batch, rows, depth] times [batch, depth, columns], into a row-major result."""

    batch: int
    rows: int
    columns: int
    depth: int
    a: MatrixLayout
    b: MatrixLayout


class Geometry(NamedTuple):
    """A cross-correlation with zeros on both sides of each axis. Channels come first."""

    image: Shape
    filters: Shape
    result: Shape
    padding: Shape
    strides: Shape
    dilations: Shape


class Request(NamedTuple):
    """Enough of a call to know its product again, when the program is planned anew."""

    engine: str
    sizes: MatrixSizes


@dataclass(frozen=True, eq=False)
class VendorCall:
    plan: ProductPlan
    problem: Gemm | Geometry
    operands: list[Access]
    """`a` and `b`, or the filters and the image and perhaps a bias, and then the result."""
    sources: tuple[Source, ...]
    work: Work
    request: Request

    @property
    def has_bias(self) -> bool:
        return len(self.operands) > 3

    @property
    def buffers(self) -> list[Buffer]:
        return [operand.buffer for operand in self.operands if operand.buffer]


def lower_vendor(stage: DotStage, target: Target, multiple: int) -> list[GpuLaunch | VendorCall]:
    """The copies that must come first, and the call. Offsets must count from aligned bases.

    With a `multiple` above 1, the routine reads along the summed axis, from multiples of that.
    """
    operands = _Operands(stage.source, multiple)
    a_type, b_type = stage.plan.inputs
    problem: Gemm | Geometry
    if windows := windows_of(stage.dot):
        filters, image = (operand.shape for operand in stage.dot.inputs[:2])
        padding = tuple(before for before, _ in windows.padding)
        problem = Geometry(image, filters, stage.shape, padding, windows.strides, windows.dilations)
        a = operands.dense(stage.a, problem.filters, a_type)
        b = operands.dense(stage.b, problem.image, b_type)
    else:
        *batch, rows, columns = stage.shape
        depth_last = stage.b.transposed([*range(len(batch)), -1, -2])
        a, a_layout = operands.matrices(stage.a, (*batch, rows, stage.depth), a_type)
        b, b_layout = operands.matrices(depth_last, (*batch, columns, stage.depth), b_type)
        problem = Gemm(math.prod(batch), rows, columns, stage.depth, a_layout, b_layout)
    sources = (stage.source,) if stage.source else ()
    bias = [operands.dense(x, stage.shape[1:2], stage.plan.result) for x in stage.parameters]
    work, request = work_of([stage]), Request(stage.plan.engine, matrix_sizes(stage.dot))
    call = VendorCall(stage.plan, problem, [a, b, *bias, stage.destination], sources, work, request)
    return [*(x for copy in operands.copies.stages for x in lower_stage(copy, target)), call]


class _Operands:
    def __init__(self, source: Source | None, multiple: int) -> None:
        self.copies, self.multiple = Copies(source), multiple

    def dense(self, access: Access, shape: Shape, dtype: DType) -> Access:
        access = with_weight_in(access, dtype)
        is_aligned = access.offset * storage(dtype).itemsize % ALIGNMENT == 0
        if type_of(access) == dtype and is_aligned and _is_row_major(access, shape):
            return access
        return self.copies.of(access, shape, dtype)

    def matrices(self, access: Access, shape: Shape, dtype: DType) -> tuple[Access, MatrixLayout]:
        """`shape` ends with the summed axis."""
        access = with_weight_in(access, dtype)
        layout = self._layout(access, shape) if type_of(access) == dtype else None
        if layout is None:
            access = self.copies.of_matrices(access, shape, dtype)
            layout = self._layout(access, shape)
            assert layout is not None
        return access, layout

    def _layout(self, access: Access, shape: Shape) -> MatrixLayout | None:
        (*batch, count, depth), (*steps, across, along) = shape, access.strides
        _, [(step, *more)] = coalesce(tuple(batch), [tuple(steps)])
        if along == 1 or depth == 1:
            layout, least = MatrixLayout(True, across if count > 1 else depth, step), depth
        elif (across == 1 or count == 1) and self.multiple == 1:
            layout, least = MatrixLayout(False, along, step), count
        else:
            return None
        distances = (access.offset, layout.leading, step)
        is_aligned = all(distance % self.multiple == 0 for distance in distances)
        fits = not more and step >= 0 and least <= layout.leading < INDEX_LIMIT
        return layout if fits and is_aligned else None


def _is_row_major(access: Access, shape: Shape) -> bool:
    return coalesce(shape, [access.strides])[1] == [row_major((math.prod(shape),))]
