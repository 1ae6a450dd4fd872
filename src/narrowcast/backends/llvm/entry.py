"""The start of every kernel: what the code that all devices share needs to know of its call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from narrowcast.backends.llvm.builder import Builder, Pointer
from narrowcast.backends.llvm.values import Value
from narrowcast.schedule.bodies import KernelBody


@dataclass(frozen=True)
class KernelOperand:
    """An access at run time. `offset` counts elements from `base`, or is the number itself."""

    base: Pointer
    offset: Value
    strides: list[Value]
    lookup_stride: Value
    lookup_size: Value

    def at(self, indices: Sequence[Value]) -> KernelOperand:
        """The operand moved to `indices` along its leading axes."""
        offset = self.offset
        for index, stride in zip(indices, self.strides, strict=False):
            offset += index * stride
        return replace(self, offset=offset)

    @property
    def pointer(self) -> Pointer:
        return self.base + self.offset


class Entry(ABC):
    """A kernel reads its arguments in order, each once, as its back end lays them out."""

    builder: Builder
    shape: list[Value]

    @abstractmethod
    def operands(self, body: KernelBody) -> list[KernelOperand]:
        """The next operands: one for each instruction of `body` that has one."""

    @abstractmethod
    def report(self, check: int, detail: Value) -> None:
        """Stop the run with an error from this call, unless another thread was first."""

    @abstractmethod
    def is_healthy(self) -> Value:
        """Whether nothing has stopped the run."""

    @abstractmethod
    def rows(self, shape: Sequence[Value]) -> AbstractContextManager[tuple[list[Value], Value]]:
        """Loop over this thread's items of `shape` in runs along its last axis.

        Gives the indices of the first item of each run, and the run's length.
        """


def unravel(flat: Value, shape: Sequence[Value]) -> list[Value]:
    indices = []
    for size in reversed(shape[1:]):
        indices.append(flat % size)
        flat //= size
    return [flat, *reversed(indices)]
