"""Where a view's elements lie in the array that owns them.

NumPy itself works that out, on a phantom: an array with strides, whose elements have no bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from narrowcast.formats import Data
from narrowcast.ir import Shape

_NOTHING = np.empty(1, np.dtype([]))


@dataclass(frozen=True)
class Region:
    """Row-major positions in the owner: `offset`, plus each index times its stride."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    writable: bool = True
    traced_axes: tuple[tuple[int, int], ...] = ()
    """The size and stride of each axis that a traced index has picked from."""

    @classmethod
    def whole(cls, shape: Shape) -> Region:
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def contiguous(self) -> bool:
        triples = zip(self.shape, self.strides, Region.whole(self.shape).strides, strict=True)
        return 0 in self.shape or all(size == 1 or own == dense for size, own, dense in triples)

    @property
    def span(self) -> range:
        """From its lowest position to its highest."""
        if 0 in self.shape:
            return range(self.offset, self.offset)
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
        return range(self.offset + below, self.offset + above + 1)

    def moved(self, distance: int) -> Region:
        return replace(self, offset=self.offset + distance)

    def overlaps(self, other: Region) -> bool:
        """Whether some position is in both. A traced index may pick any."""
        return np.shares_memory(self._as_bytes(), other._as_bytes())

    def _as_bytes(self) -> Data:
        """An array with an address for each position. It has no memory, and must not be read."""
        interface = {
            "version": 3,
            "typestr": "|u1",
            "data": (2**62 + self.offset, True),
            "shape": (*self.shape, *(size for size, _ in self.traced_axes)),
            "strides": (*self.strides, *(stride for _, stride in self.traced_axes)),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def views_by(self, view: Callable[[Data], Any]) -> Any:
        """Like `seen_by`, but nested as the result is. It is a `ValueError` if NumPy would copy."""
        seen = view(as_strided(_NOTHING, self.shape, self.strides))
        is_many = isinstance(seen, list | tuple)
        for part in seen if is_many else [seen]:
            is_array = isinstance(part, np.ndarray)
            while is_array and getattr(part, "base", None) is not None:
                part = part.base
            if part is not _NOTHING:
                raise ValueError("not a view")
        return type(seen)(self.seen_by(view)) if is_many else self.seen_by(view)[0]

    def seen_by(self, view: Callable[[Data], Any]) -> list[Region]:
        """The region of the view that a NumPy function takes, or of each one if it takes many."""
        phantom = as_strided(_NOTHING, self.shape, self.strides, writeable=self.writable)
        seen = view(phantom)
        return [
            replace(
                self,
                shape=part.shape,
                strides=part.strides,
                offset=self.offset + _address(part) - _address(phantom),
                writable=part.flags.writeable,
            )
            for part in (seen if isinstance(seen, list | tuple) else [seen])
        ]

    def as_slice(self, owner: Shape) -> tuple[tuple[range, ...], list[int]] | None:
        """The region as a slice of its owner, with the owner's axis for each axis longer than 1."""
        dense = Region.whole(owner).strides
        starts = [int(start) for start in np.unravel_index(self.offset, owner)]
        ranges, axes = [range(start, start + 1) for start in starts], []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            for axis, start in enumerate(starts):
                step, rest = divmod(stride, dense[axis])
                fits = 0 <= start + (size - 1) * step < owner[axis]
                if step and not rest and fits and axis not in axes:
                    break
            else:
                return None
            ranges[axis] = range(start, start + size * step, step)
            axes.append(axis)
        return tuple(ranges), axes


def _address(array: Data) -> int:
    return int(array.__array_interface__["data"][0])


def unless_row_major(shape: Shape, strides: tuple[int, ...]) -> tuple[int, ...] | None:
    return None if Region(shape, strides).contiguous else strides
