"""The elementwise primitives. Floats are float64 arrays; integers and bools are themselves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from narrowcast.formats import BOOL, Data, DType, Format, storage
from narrowcast.formats.dtypes import SUB_BYTE, integer_limits
from narrowcast.formats.rounding import decode, encode, round_to
from narrowcast.ir import ARITHMETIC, Node
from narrowcast.reference.arithmetic import rounded


def elementwise(node: Node, *operands: Data) -> Data:
    if node.op == "cast":
        return _cast(*operands, **node.attributes)
    if node.op == "bitcast":
        stored = encode(operands[0], node.inputs[0].dtype)
        return decode(stored.view(storage(node.dtype)), node.dtype)
    return operate(node.op, list(operands), node.dtype, **node.attributes)


def operate(op: str, operands: list[Data], dtype: DType, saturate: bool = False) -> Data:
    """An arithmetic, bitwise or comparing primitive whose result has type `dtype`."""
    if op in ARITHMETIC and isinstance(dtype, Format):
        return rounded(op, operands, dtype, saturate)
    return _wrapped(np.asarray(_WITHOUT_ROUNDING[op](*operands)), dtype)


def _cast(
    x: Data,
    noise: Data | None = None,
    *,
    dtype: DType,
    rounding: str = "nearest_even",
    saturate: bool = False,
) -> Data:
    if isinstance(dtype, Format):
        return round_to(x, dtype, rounding, saturate=saturate, noise=noise)
    if x.dtype.kind == "f" and dtype != BOOL:
        return _truncate(x, dtype)
    return _wrapped(x.astype(SUB_BYTE.get(dtype, dtype)), dtype)


def _wrapped(x: Data, dtype: DType) -> Data:
    """A sub-byte integer is held in a byte, where it must wrap as its own type would."""
    return decode(encode(x, dtype), dtype) if dtype in SUB_BYTE else x


def _truncate(x: Data, dtype: np.dtype[Any]) -> Data:
    (lowest, highest), held = integer_limits(dtype), SUB_BYTE.get(dtype, dtype)
    too_high = x >= float(highest + 1)
    inside = np.where(np.isnan(x) | too_high, 0.0, np.maximum(x, float(lowest)))
    return np.where(too_high, held.type(highest), np.trunc(inside).astype(held))


_WITHOUT_ROUNDING: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda a, b: (a - np.fmod(a, b)) // b,
    "remainder": np.fmod,
    "fma": lambda a, b, c: a * b + c,
    "negate": np.negative,
    "absolute": np.abs,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "select": np.where,
}
