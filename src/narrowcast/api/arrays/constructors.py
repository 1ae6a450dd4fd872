"""NumPy's constructors, which reach narrowcast when they are given one of its arrays as `like=`."""

from typing import Any

import numpy as np

from narrowcast.api.arrays.array import Array
from narrowcast.api.arrays.creation import asarray
from narrowcast.errors import UnsupportedError
from narrowcast.formats import FLOAT64, FormatLike
from narrowcast.ops.moving import constructors
from narrowcast.trace import Operation, Tracer, active_trace, implements


@implements(np.asarray, np.asanyarray)
def as_array(a: Any, dtype: FormatLike | None = None, *, device: str | None = None) -> Any:
    return asarray(a, dtype, device=device)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: FormatLike | None = None, **layout: Any) -> Any:
    return _run(constructors.full, shape, fill_value, dtype, **layout)


@implements(np.zeros, np.empty)
def zeros(shape: Any, dtype: FormatLike | None = None, **layout: Any) -> Any:
    return full(shape, 0, FLOAT64 if dtype is None else dtype, **layout)


@implements(np.ones)
def ones(shape: Any, dtype: FormatLike | None = None, **layout: Any) -> Any:
    return full(shape, 1, FLOAT64 if dtype is None else dtype, **layout)


@implements(np.eye)
def eye(
    N: int, M: int | None = None, k: int = 0, dtype: FormatLike | None = None, **layout: Any
) -> Any:
    return _run(constructors.eye, N, M, k, dtype, **layout)


@implements(np.identity)
def identity(n: int, dtype: FormatLike | None = None) -> Any:
    return eye(n, dtype=dtype)


def _run(operation: Operation[Any], *args: Any, order: str = "C", device: Any = None) -> Any:
    """Inside `jit` the values are computed where they are used, rather than kept as a constant."""
    if order != "C":
        raise UnsupportedError(f"{operation.name}: expected order='C'; got {order!r}")
    form, operands = operation.bind(args, {})
    if active_trace() or any(isinstance(operand, Tracer) for operand in operands):
        return form.apply(None, operands)
    result = Array._apply(form, operands)
    return result.to_device(device) if device else result
