"""The start of every GPU kernel: its arguments, as `gpu/schedule/kernels.py` lays them out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from narrowcast.backends.gpu.codegen.builder import GpuBuilder
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.entry import Entry, KernelOperand, unravel
from narrowcast.backends.llvm.legalize import memory_type
from narrowcast.backends.llvm.values import BIT, I32, I64, Value
from narrowcast.formats import DType
from narrowcast.schedule.bodies import KernelBody


class Thread(Entry):
    builder: GpuBuilder

    def __init__(self, builder: GpuBuilder, rank: int, may_overwrite: bool) -> None:
        """Unless it `may_overwrite` what it reads, its loads can go ahead of earlier stores."""
        self.builder, self._may_overwrite = builder, may_overwrite
        self._status = builder.next_pointer(I32)  # Atomics on 64 bits are optional in OpenCL.
        first_block, self._first_code = self.numbers(2)
        self.shape = self.numbers(rank)
        self.block = first_block + builder.index(builder.dialect.block_index)
        # The mask changes nothing, but lets LLVM divide it with shifts, and in 32 bits.
        self.index = builder.index(builder.dialect.thread_index) & (builder.threads - 1)

    def numbers(self, count: int) -> list[Value]:
        return [self.builder.next_number() for _ in range(count)]

    def operand(
        self, dtype: DType, in_memory: bool = True, looks_up: bool = False, is_read: bool = False
    ) -> KernelOperand:
        (offset,), zero = self.numbers(1), self.builder.constant(0)
        lookup_stride, lookup_size = self.numbers(2) if looks_up else (zero, zero)
        strides = self.numbers(len(self.shape))
        if not in_memory:
            return KernelOperand(Pointer(self.builder, "null", I64), offset, strides, zero, zero)
        base = self.builder.next_pointer(memory_type(dtype), is_read and not self._may_overwrite)
        return KernelOperand(base + offset, zero, strides, lookup_stride, lookup_size)

    def operands(self, body: KernelBody) -> list[KernelOperand]:
        return [
            self.operand(dtype, op != "position", len(reads) > (op == "store"), op == "load")
            for op, dtype, reads, _, step in body
            if step
        ]

    def report(self, check: int, detail: Value) -> None:
        code = (self._first_code + check).convert(I32)
        pair = self.builder.named(
            f"cmpxchg {self._status.typed}, i32 0, {code.typed} monotonic monotonic"
        )
        with self.builder.when(self.builder.emit(f"extractvalue {{i32, i1}} {pair}, 1", BIT)):
            self._status.of(I64)[1] = detail

    def is_healthy(self) -> Value:
        return self._status.load().equals(0)

    @contextmanager
    def item(self, shape: Sequence[Value], flat: Value | None = None) -> Iterator[list[Value]]:
        """The indices of item `flat` of `shape`, by default this thread's, if there is one."""
        flat = self.block * self.builder.threads + self.index if flat is None else flat
        indices = unravel(flat, shape)
        with self.builder.when(indices[0] < shape[0]):
            yield indices

    @contextmanager
    def share(self, shape: Sequence[Value], count: Value) -> Iterator[list[Value]]:
        """Loop over this thread's items of `shape`, of which each block has `count` in a row."""
        first = self.block * count
        with (
            self.builder.loop(first + self.index, first + count, self.builder.threads) as flat,
            self.item(shape, flat) as indices,
        ):
            yield indices

    @contextmanager
    def rows(self, shape: Sequence[Value]) -> Iterator[tuple[list[Value], Value]]:
        with self.item(shape) as indices:
            yield indices, self.builder.constant(1)
