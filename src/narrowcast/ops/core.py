"""What the library is written with: primitives on tracers, promotion, broadcasting and checks."""

from __future__ import annotations

import operator
from typing import Any, cast

import numpy as np

from narrowcast.errors import Error, IndexRangeError, OperandTypeError, ShapeError
from narrowcast.formats import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    Format,
    as_float,
    is_same_type,
    kind,
    promote,
    wide,
)
from narrowcast.formats.dtypes import holds_integers
from narrowcast.formats.rounding import decode, encode, round_to
from narrowcast.ir import Shape, constant, make
from narrowcast.ir.sizes import Size, has_sizes
from narrowcast.trace import Tracer, lift

Axes = int | tuple[int, ...] | None


def primitive(op: str, *operands: Tracer, **attributes: Any) -> Tracer:
    return Tracer(make(op, *(operand.node for operand in operands), **attributes))


def format_of(x: Tracer) -> Format:
    assert isinstance(x.dtype, Format)
    return x.dtype


def convert(x: Tracer, dtype: DType) -> Tracer:
    """`x` in `dtype`, rounded to nearest."""
    if is_same_type(x.dtype, dtype):
        return Tracer(x.node)
    if x.node.op == "const" and x.weak and isinstance(dtype, Format):
        # The library's own literals are many, so they skip the trip through constant folding.
        value = round_to(decode(x.node["value"].data, x.dtype), dtype)
        return Tracer(constant(encode(value, dtype), dtype))
    return primitive("cast", x, dtype=dtype)


def widen(x: Tracer) -> Tracer:
    """`x` in float32, or in float64 if float32 does not hold its format. No value changes."""
    return convert(x, wide(x.dtype))


def bitcast(x: Tracer, dtype: DType) -> Tracer:
    return primitive("bitcast", x, dtype=dtype)


def bits_of(x: Tracer) -> Tracer:
    """The bits of a float32 or float64, as a signed integer."""
    return bitcast(x, INT32 if x.dtype == FLOAT32 else INT64)


def stretch(x: Tracer, shape: Shape) -> Tracer:
    """`x` broadcast to `shape`. `shapes.broadcast_to` is the one that checks a user's shape."""
    return x if x.shape == shape else primitive("broadcast", x, shape=shape)


def reshaped(x: Tracer, shape: Shape) -> Tracer:
    return x if x.shape == shape else primitive("reshape", x, shape=shape)


def full(shape: Shape, value: float, dtype: DType) -> Tracer:
    return stretch(convert(lift(value), dtype), shape)


def positions(length: int, start: int = 0) -> Tracer:
    """The int64 vector `start`, `start + 1`, ..."""
    return primitive("iota", start=start, length=length)


def size_value(size: int) -> Tracer:
    """A size as an int64 scalar that is not compiled into kernels, so other sizes reuse them."""
    return reshaped(positions(1, start=size), ())


def common_type(*operands: Tracer) -> DType:
    """The type in which operands meet. A Python number counts only if it is of a higher kind."""
    strong = [x.dtype for x in operands if not x.weak]
    if not strong:
        return promote(*(x.dtype for x in operands))
    dtype = promote(*strong)
    rank = {"b": 0, "i": 1, "u": 1, "f": 2}
    return promote(dtype, *(x.dtype for x in operands if rank[kind(x.dtype)] > rank[kind(dtype)]))


def common_float(*operands: Tracer) -> Format:
    """The format of a function such as `sqrt` or `hypot` of these operands."""
    dtype = common_type(*operands)
    if isinstance(dtype, Format) and any(kind(x.dtype) == "f" for x in operands):
        return dtype
    strong = [x for x in operands if not x.weak]
    if all(kind(x.dtype) == "b" for x in strong):
        return as_float(dtype)
    return max((as_float(x.dtype) for x in strong), key=lambda fmt: fmt.bits)


def is_integer_array(x: Tracer) -> bool:
    """Bools count, and Python's numbers do not."""
    return not x.weak and kind(x.dtype) != "f"


def exact_format(fmt: Format, *operands: Tracer) -> Format:
    """The format in which integer arrays among `operands` meet floats of `fmt` without rounding."""
    dtypes: list[Any] = [x.dtype for x in operands if is_integer_array(x)]
    holding = (each for each in (fmt, fmt.wide) if all(holds_integers(each, t) for t in dtypes))
    return next(holding, FLOAT64)


def exactly(x: Tracer, work: Format) -> Tracer:
    """`x` in an `exact_format`. Past 2**53 an integer rounds to odd, which keeps it off any tie."""
    if isinstance(x.dtype, Format) or holds_integers(work, x.dtype):
        return convert(x, work)
    return primitive("cast", x, dtype=work, rounding="odd")


def common_shape(*shapes: Shape) -> Shape:
    distinct = set(shapes) - {()}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    rank = max(map(len, distinct))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in distinct), strict=True)
    sizes = [{size for size in column if size != 1} or {1} for column in columns]
    if any(len(choices) > 1 for choices in sizes):
        raise ShapeError(f"expected shapes that broadcast; got {', '.join(map(str, shapes))}")
    return tuple(choices.pop() for choices in sizes)


def broadcast(*operands: Tracer) -> list[Tracer]:
    shape = common_shape(*(x.shape for x in operands))
    return [stretch(x, shape) for x in operands]


def unify(*operands: Tracer, dtype: DType | None = None) -> list[Tracer]:
    """The operands in one shape and one type: `dtype`, or else their common type."""
    dtype = common_type(*operands) if dtype is None else dtype
    return broadcast(*(convert(x, dtype) for x in operands))


def require_kind(dtype: DType, kinds: str) -> None:
    """`kinds` has NumPy's letters: `f`, `i`, `u` and `b`."""
    if kind(dtype) not in kinds:
        words = {"f": "floats", "i": "integers", "b": "bools"}
        expected = " or ".join(word for letter, word in words.items() if letter in kinds)
        raise OperandTypeError(f"expected {expected}; got {dtype}")


def integer(value: Any, what: str) -> int:
    if type(value) is Size:
        return cast("int", value)
    if isinstance(value, Tracer) or hasattr(value, "__index__"):
        return operator.index(value)
    raise OperandTypeError(f"expected an integer as {what}; got {value!r}")


def integers(values: Any, what: str) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    is_sequence = isinstance(values, tuple | list | range)
    is_sequence = is_sequence or (not has_sizes(values) and np.ndim(values) > 0)
    return tuple(integer(value, what) for value in (values if is_sequence else [values]))


def normalize_axis(axis: Any, rank: int) -> int:
    axis = integer(axis, "an axis")
    if not -rank <= axis < rank:
        raise IndexRangeError(f"expected an axis of an array of rank {rank}; got axis {axis}")
    return int(axis % rank)


def normalize_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    normalized = tuple(normalize_axis(axis, rank) for axis in integers(axes, "an axis"))
    if len(set(normalized)) != len(normalized):
        raise ShapeError(f"expected each axis at most once; got {axes}")
    return normalized


def required(n: Tracer, holds: Tracer, error: type[Error], message: str) -> Tracer:
    """The integers `n`. A program that uses them stops with the error, unless `holds` is all true.

    The check is that of an index, which every device can report.
    """
    zero = primitive("check_index", convert(~holds, INT64), size=1, failure=(error, message))
    return Tracer((n + convert(zero, n.dtype)).node, n.weak)
