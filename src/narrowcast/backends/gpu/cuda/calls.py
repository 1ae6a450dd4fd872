"""A product whose plan names a vendor's library, as a call that the library accepts.

An operand stays where it is if the routine can read it there. Otherwise it is copied first, by one
of our map kernels, or once by the weight store if the program owns it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast.backends.gpu.schedule.launches import GpuLaunch, lower_stage
from narrowcast.formats import DType, storage
from narrowcast.ir import Node, Shape, Source, make
from narrowcast.ir.contraction import windows_of
from narrowcast.schedule.access import Access, Buffer, coalesce, row_major, whole
from narrowcast.schedule.plans import ProductPlan
from narrowcast.schedule.stages import DotStage, MapStage
from narrowcast.schedule.terms import Term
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


@dataclass(frozen=True, eq=False)
class VendorCall:
    plan: ProductPlan
    problem: Gemm | Geometry
    operands: list[Access]
    """`a` and `b`, or the filters and the image, and then the result."""
    sources: tuple[Source, ...]
    work: Work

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
        filters, image = (operand.shape for operand in stage.dot.inputs)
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
    call = VendorCall(stage.plan, problem, [a, b, stage.destination], sources, work_of([stage]))
    return [*(x for copy in operands.copies for x in lower_stage(copy, target)), call]


class _Operands:
    def __init__(self, source: Source | None, multiple: int) -> None:
        self.source, self.multiple = source, multiple
        self.copies: list[MapStage] = []

    def dense(self, access: Access, shape: Shape, dtype: DType) -> Access:
        access = _with_weight_in(access, dtype)
        is_aligned = access.offset * storage(dtype).itemsize % ALIGNMENT == 0
        if _type(access) == dtype and is_aligned and _is_row_major(access, shape):
            return access
        return self._copy(access, shape, dtype)

    def matrices(self, access: Access, shape: Shape, dtype: DType) -> tuple[Access, MatrixLayout]:
        """`shape` ends with the summed axis."""
        access = _with_weight_in(access, dtype)
        layout = self._layout(access, shape) if _type(access) == dtype else None
        if layout is None:
            # One matrix that the whole batch shares is copied once.
            kept = shape if any(access.strides[:-2]) else shape[-2:]
            distinct = access._replace(strides=access.strides[-len(kept) :])
            access = self._copy(distinct, kept, dtype).stretched(kept, shape)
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

    def _copy(self, access: Access, shape: Shape, dtype: DType) -> Access:
        buffer = access.buffer
        assert buffer is not None
        is_transposed = len(shape) == 2 and access.strides == row_major(shape[::-1])[::-1]
        if buffer.weight and is_transposed and buffer.size == math.prod(shape):
            matrix = make("reshape", buffer.weight, shape=shape[::-1])
            return whole(_weight(make("transpose", matrix, axes=(1, 0))), shape)
        destination = whole(Buffer(dtype, math.prod(shape)), shape)
        value = Term("load", buffer.dtype, access=access).cast(dtype)
        store = Term("store", dtype, (value,), access=destination, source=self.source)
        self.copies.append(MapStage(shape, store))
        return destination


def _type(access: Access) -> DType:
    assert access.buffer is not None
    return access.buffer.dtype


def _is_row_major(access: Access, shape: Shape) -> bool:
    return coalesce(shape, [access.strides])[1] == [row_major((math.prod(shape),))]


def _with_weight_in(access: Access, dtype: DType) -> Access:
    node = access.buffer.weight if access.buffer else None
    if node is None or node.dtype == dtype:
        return access
    return access._replace(buffer=_weight(make("cast", node, dtype=dtype)))


def _weight(node: Node) -> Buffer:
    return Buffer(node.dtype, node.size, "weight", weight=node)
