"""Calling a ufunc with `out=`, `where=`, `dtype=` and `casting=`, and its `outer` method.

Each option is a cast or a write around the plain operation. Where `out=` is narrower than the
operands, NumPy rounds twice, and this rounds once.
"""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from narrowcast.errors import OperandTypeError, UnsupportedError
from narrowcast.formats import FLOAT64, DType, Format, FormatLike, as_dtype, kind, promote
from narrowcast.ops.calls import as_type, leader_of, perform, type_of
from narrowcast.ops.casts import astype
from narrowcast.ops.elementwise.narrow_results import ROUNDED_ONCE
from narrowcast.ops.numpy.writes import (
    require_cast,
    require_stretches,
    require_target,
    store,
    store_result,
)
from narrowcast.trace import Operand, Operation
from narrowcast.trace.operand import dispatch, implementation, wraps_calls_of

READ_THE_FORMAT = (np.nextafter, np.spacing)
"""These have another meaning in a wider format, not just more precision."""


@wraps_calls_of(np.ufunc.__call__)
def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: tuple[Any, ...] = (),
    dtype: FormatLike | None = None,
    casting: str = "same_kind",
    **options: Any,
) -> Any:
    implementation(ufunc)  # Refuses a ufunc that the library lacks.
    targets = [target for target in out if target is not None]
    if ufunc.signature:
        return _product(ufunc, inputs, targets, dtype, casting, options)
    mask = options.pop("where", True)
    _refuse_others(options)
    for target in targets:
        require_target(target, *inputs, mask)
    leader = leader_of(*inputs, *targets, mask)
    operands = (
        list(inputs) if dtype is None else _in_loop_types(leader, ufunc, inputs, dtype, casting)
    )
    if not any(isinstance(operand, Operand) for operand in operands):
        # Only `out=` or `where=` is ours. Make an operand ours too, if possible not a weak one.
        at = min(range(len(operands)), key=lambda at: type_of(operands[at])[1])
        operands[at] = perform(leader, astype, operands[at], type_of(operands[at])[0])

    stored_as = type_of(targets[0])[0] if targets and dtype is None else None
    results = _evaluate(leader, ufunc, operands, stored_as)
    pairs = zip(results if ufunc.nout > 1 else [results], out or [None] * ufunc.nout, strict=True)
    delivered = tuple(_deliver(result, target, mask, casting) for result, target in pairs)
    return delivered if ufunc.nout > 1 else delivered[0]


@wraps_calls_of(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    # As in NumPy, a Python number becomes an array here, and is weak no longer.
    a, b = np.reshape(a, (*np.shape(a), *[1] * np.ndim(b))), np.reshape(b, np.shape(b))
    return ufunc(a, b, **options)


@wraps_calls_of(np.ufunc.reduceat)
def reduceat(ufunc: np.ufunc, *args: Any, **options: Any) -> Any:
    name = f"np.{ufunc.__name__}"
    raise UnsupportedError(f"not supported. Write {name}.reduce for each slice, or {name}.at")


def loop_types(
    ufunc: np.ufunc,
    inputs: tuple[Any, ...],
    result: DType | None = None,
    casting: str = "same_kind",
) -> list[DType]:
    """The types of the operands, then of the results, in the loop that NumPy would choose."""
    types = [type_of(value) for value in inputs]
    formats = [dtype for dtype, weak in types if isinstance(dtype, Format) and not weak]
    fmt = result if isinstance(result, Format) else promote(*formats) if formats else None

    def stand_in(dtype: DType, weak: bool = False) -> Any:
        if weak and kind(dtype) != "b":
            return float if kind(dtype) == "f" else int
        return np.dtype(np.float64) if isinstance(dtype, Format) else dtype

    given = (*(stand_in(*pair) for pair in types), *[None] * ufunc.nout)
    wanted = (*[None] * ufunc.nin, *[None if result is None else stand_in(result)] * ufunc.nout)
    try:
        found = ufunc.resolve_dtypes(given, signature=wanted, casting=casting)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        names = " and ".join(str(dtype) for dtype, _ in types)
        giving = "" if result is None else f" that gives {result} with casting={casting!r}"
        raise OperandTypeError(f"NumPy has no loop for {names}{giving}. Write astype") from None
    if ufunc is np.float_power and result is None:
        fmt = FLOAT64
    return [fmt if fmt and dtype.kind == "f" else as_dtype(dtype) for dtype in found]


def _in_loop_types(
    leader: Operand, ufunc: np.ufunc, inputs: tuple[Any, ...], dtype: FormatLike, casting: str
) -> list[Any]:
    result = as_dtype(dtype)
    require_cast(result, result, casting)  # Refuses an unknown `casting`.
    if ufunc is np.float_power and result != FLOAT64:
        raise OperandTypeError(f"expected dtype=float64; got {result}. Write np.power")
    types = loop_types(ufunc, inputs, result, casting)
    if kind(result) == "b" and types == loop_types(ufunc, inputs):
        return list(inputs)  # A comparison, which has its own rule for a Python number.
    return [as_type(leader, value, to) for value, to in zip(inputs, types, strict=False)]


def _evaluate(
    leader: Operand, ufunc: np.ufunc, operands: list[Any], stored_as: DType | None
) -> Any:
    """The result, in a form that can be cast to `stored_as` without rounding twice."""
    if not isinstance(stored_as, Format) or ufunc.nout > 1 or ufunc in READ_THE_FORMAT:
        return dispatch(ufunc, *operands)
    *types, common = loop_types(ufunc, tuple(operands))
    if not isinstance(common, Format) or stored_as.holds(common):
        return dispatch(ufunc, *operands)
    if ufunc in ROUNDED_ONCE:
        return perform(leader, ROUNDED_ONCE[ufunc], operands, ufunc, common, stored_as)

    def widened(value: Any, dtype: DType) -> Any:
        # An integer keeps its exact value, unless it is Python's and no exponent.
        own, weak = type_of(value)
        is_exponent = ufunc is np.power and value is operands[1] and kind(own) != "f"
        if dtype != common or is_exponent:
            return value
        return as_type(leader, as_type(leader, value, common) if weak else value, FLOAT64)

    return dispatch(ufunc, *map(widened, operands, types))


def _deliver(result: Any, target: Any, mask: Any, casting: str) -> Any:
    if target is None and mask is True:
        return result
    if target is None:  # Where NumPy leaves elements uninitialised, these are zero.
        zero = as_type(result, False, result.dtype)
        return np.where(mask, result, zero)
    require_cast(result.dtype, type_of(target)[0], casting)
    require_stretches(result.shape, target.shape)
    store(target, result, mask)
    return target


def _product(
    ufunc: np.ufunc,
    inputs: tuple[Any, ...],
    targets: list[Any],
    dtype: FormatLike | None,
    casting: str,
    options: dict[str, Any],
) -> Any:
    """`matmul` and its kin, which round their wide sums straight to the type that is asked for."""
    common = loop_types(ufunc, inputs)[-1]
    wanted = None if dtype is None else loop_types(ufunc, inputs, as_dtype(dtype), casting)[-1]
    if wanted is None and targets and kind(common) == kind(type_of(targets[0])[0]) == "f":
        wanted = type_of(targets[0])[0]
    leader, product = leader_of(*inputs, *targets), cast(Operation[Any], implementation(ufunc))
    if wanted is not None and wanted != common:
        options["dtype"] = wanted
    result = perform(leader, product, *inputs, **options)
    return store_result(targets[0], result, casting) if targets else result


def _refuse_others(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name != "subok" and (name != "order" or value not in ("K", "C")):
            raise UnsupportedError(f"the argument {name}={value!r} is not supported")
