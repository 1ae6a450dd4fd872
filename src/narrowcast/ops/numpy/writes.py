"""Writing values to an array, and the checks that come first.

A write rounds its values once, to the array's type, and then only moves them. A concrete array's
codes are stored by NumPy. A tracer, or an array on a GPU, gets the result of a pure operation as
its new value.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from narrowcast.errors import (
    ArgumentError,
    OperandTypeError,
    ShapeError,
    TraceError,
    UnsupportedError,
)
from narrowcast.formats import Data, DType, kind
from narrowcast.ir import Shape
from narrowcast.ops.calls import as_type, leader_of, type_of
from narrowcast.ops.core import require_kind
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import fitted, fitting_shape
from narrowcast.trace import Indices, Operand, Tracer, lift, operation, stored
from narrowcast.trace.operand import Remote


def require_cast(source: DType, target: DType, casting: str) -> None:
    if casting not in ("same_kind", "unsafe"):
        raise UnsupportedError(f"expected casting='same_kind' or 'unsafe'; got {casting!r}")
    if casting == "same_kind" and "buif".index(kind(source)) > "buif".index(kind(target)):
        raise OperandTypeError(
            f"cannot cast {source} to {target} with casting='same_kind'. "
            "Write astype, or x = x + y for x += y"
        )


def require_target(target: Any, *sources: Any) -> None:
    """Refuse what cannot be written to, or cannot hold `sources` because they are traced."""
    if isinstance(target, Tracer) and not target.weak:
        return
    if isinstance(target, Tracer) or not isinstance(target, Operand | np.ndarray):
        raise OperandTypeError(f"expected an array to write to; got {target!r}")
    if any(isinstance(source, Tracer) for source in sources):
        raise TraceError(
            "cannot write traced values to a concrete array. Write a = a + x for a += x, or make "
            "the array with np.zeros_like(x) or np.zeros(shape, like=x)"
        )
    if not _is_writable(target):
        raise ArgumentError("expected an array to write to; got a read-only one. Copy it first")


def _is_writable(target: Operand | Data) -> bool:
    if isinstance(target, Remote):
        return target._region.writable
    return (target if isinstance(target, np.ndarray) else stored(target).data).flags.writeable


def require_stretches(given: Shape, shape: Shape) -> None:
    if fitting_shape(given, shape) != given:
        raise ShapeError(f"expected values that broadcast to {shape}; got shape {given}")


def store(target: Any, values: Any, mask: Any = True) -> None:
    """Replace the elements of `target`, or those where `mask` is true."""
    require_target(target, values, mask)
    leader, dtype = leader_of(target, values, mask), type_of(target)[0]
    values = as_type(leader, values, dtype)
    if mask is not True:
        require_kind(type_of(mask)[0], "b")
        require_stretches(np.shape(mask), target.shape)
    if isinstance(target, Remote):
        target._write(_copyto(target, values, None if mask is True else mask))
    elif not isinstance(target, Tracer):
        codes = stored(values).data
        codes = codes.reshape(fitting_shape(codes.shape, target.shape))
        if isinstance(target, np.ndarray):  # Its codes might be a copy, if it is byte-swapped.
            np.copyto(target, codes.view(target.dtype.newbyteorder("=")), where=np.asarray(mask))
        else:
            np.copyto(stored(target).data, codes, where=np.asarray(mask))
    elif mask is True and np.shape(values) == target.shape:
        target._write(lift(values))
    else:
        target._write(_copyto(target, values, None if mask is True else mask))


def store_result(out: Any, result: Any, casting: str) -> Any:
    """Fill `out=` with a result of its own shape, and return it."""
    require_target(out, result)
    require_cast(type_of(result)[0], type_of(out)[0], casting)
    if result.shape != out.shape:
        raise ShapeError(f"expected out= of shape {result.shape}; got {out.shape}")
    store(out, result)
    return out


@operation(role="move")
def _copyto(target: Tracer, values: Tracer, mask: Indices | None) -> Tracer:
    values = fitted(values, target.shape)
    return values if mask is None else where(mask, values, target)
