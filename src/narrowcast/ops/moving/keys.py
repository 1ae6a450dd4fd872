"""Reading an index key, such as `[1:, ..., rows]`, into its static part and its arrays."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from narrowcast.errors import ArgumentError, IndexRangeError, OperandTypeError
from narrowcast.formats import BOOL, kind
from narrowcast.ir import Shape
from narrowcast.ir.sizes import has_sizes, length_of, part_of, span
from narrowcast.ops.core import integer
from narrowcast.trace import Operand, Tracer


class IndexTypeError(OperandTypeError, IndexError):
    """A value of this type cannot be an index. NumPy calls that an `IndexError`."""


@dataclass(frozen=True)
class Selection:
    """What a key does: slice, drop and add axes, then index some of the rest by arrays."""

    ranges: tuple[range, ...]
    shape: Shape
    """The slice's shape without the axes that integers pick from, and with the new ones."""
    axes: tuple[int, ...]
    """The axes of `shape` that arrays index."""
    place: int
    """Where the shape of those arrays goes among the other axes."""


class Key(NamedTuple):
    selection: Selection
    arrays: list[Any]
    """An integer array for each of the selection's axes. A traced mask stands for all of its."""
    gives_view: bool
    """Whether NumPy's result shares memory. The arrays are then all traced scalars."""

    @property
    def has_traced_mask(self) -> bool:
        return any(array.dtype == BOOL for array in self.arrays)


KeyItem = int | slice | EllipsisType | None | np.ndarray[Any, Any] | Tracer


def read_key(key: Any, shape: Shape) -> Key:
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used, ellipses = sum(map(_axes_used, items)), sum(item is Ellipsis for item in items)
    if used > len(shape):
        raise IndexRangeError(f"expected at most {len(shape)} indices; got {used}")
    if ellipses > 1:
        raise IndexRangeError(f"expected at most one ellipsis; got {ellipses}")

    ranges: list[range] = []
    sizes: list[int] = []
    axes: list[int] = []
    arrays: list[Any] = []
    advanced: dict[int, int] = {}  # From a position in the key to the number of axes before it.
    for position, item in enumerate(items if ellipses else [*items, Ellipsis]):
        count = len(shape) - used if item is Ellipsis else _axes_used(item)
        covered = shape[len(ranges) : len(ranges) + count]
        if item is None:
            sizes.append(1)
        elif isinstance(item, slice):
            ranges.append(part_of(covered[0], item))
            sizes.append(length_of(ranges[-1]))
        elif isinstance(item, int):
            ranges.append(_one_of(covered[0], item))
            advanced[position] = len(sizes)
        else:
            if item is not Ellipsis:
                advanced[position] = len(sizes)
                arrays += _index_arrays(item, covered)
                axes += range(len(sizes), len(sizes) + max(count, 1))
                if not count:  # True and False index a new axis.
                    sizes.append(1)
            ranges += map(span, covered)
            sizes += covered

    # NumPy puts the indexed axes first if anything stands between two arrays or integers.
    together = bool(axes) and max(advanced) - min(advanced) < len(advanced)
    selection = Selection(tuple(ranges), tuple(sizes), tuple(axes), axes[0] if together else 0)
    is_basic = all(isinstance(x, Tracer) and x._scalar and x.dtype != BOOL for x in arrays)
    return Key(selection, arrays, is_basic and (bool(ellipses) or len(sizes) > len(axes)))


def _item(item: Any) -> KeyItem:
    if item is None or item is Ellipsis:
        return item
    if isinstance(item, slice):
        return _slice(item)
    if has_sizes(item) and isinstance(item, int):
        return item
    if isinstance(item, Operand) and kind(item.dtype) == "f":
        raise IndexTypeError(f"expected integers or bools as indices; got {item.dtype}")
    if isinstance(item, Tracer):
        return item
    is_array = isinstance(item, np.ndarray) or (isinstance(item, Operand) and not item._scalar)
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise IndexTypeError(f"expected an array of indices: {error}") from None
    if array.dtype != BOOL and not is_array and hasattr(item, "__index__"):
        return operator.index(item)
    if not array.size and not is_array:
        return array.astype(np.int64)
    if array.dtype.kind not in "iub":
        got = array.dtype if array.ndim else repr(item)
        raise IndexTypeError(f"expected integers, bools, slices, ... or None as indices; got {got}")
    return array


def _slice(item: slice) -> slice:
    bounds = (item.start, item.stop, item.step)
    if not all(bound is None or hasattr(bound, "__index__") for bound in bounds):
        raise IndexTypeError(f"expected integers or None in a slice; got {item}")
    item = slice(*(None if bound is None else integer(bound, "a bound") for bound in bounds))
    if item.step == 0:
        raise ArgumentError("expected a slice with a nonzero step; got 0")
    return item


def _axes_used(item: KeyItem) -> int:
    if isinstance(item, np.ndarray | Tracer) and item.dtype == BOOL:
        return item.ndim
    return item is not None and item is not Ellipsis


def _one_of(size: int, index: int) -> range:
    if not -size <= index < size:
        raise IndexRangeError(f"index {index} is out of range for an axis of size {size}")
    return span(1, index + size if index < 0 else index)


def _index_arrays(array: np.ndarray[Any, Any] | Tracer, covered: Shape) -> list[Any]:
    if array.dtype != BOOL:
        return [array]
    if array.shape != covered:
        raise IndexRangeError(f"expected a mask of shape {covered}; got {array.shape}")
    return [array] if isinstance(array, Tracer) else list(np.atleast_1d(array).nonzero())
