"""The primitives, each defined by the rule that gives its result's type.

Primitives are strict: nothing broadcasts or promotes. `make` applies the rule, so a node that
exists is well typed. A rule that fails is a bug in its caller, which checks the user's input.
The product, `dot`, is in `contraction.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from narrowcast.errors import AllocationError, CompilerError, Error, IndexRangeError, ShapeError
from narrowcast.formats import BOOL, INT64, UINT32, Data, DType, Format, kind, storage, widens
from narrowcast.ir.graph import Composite, Constant, Graph, Node, Shape, Source, TensorType
from narrowcast.ir.mode import current_mode
from narrowcast.ir.sizes import length_of

TypeRule = Callable[..., TensorType]
RULES: dict[str, TypeRule] = {}

ARITHMETIC = {
    # Each float result is exact and then rounded once; `saturate=True` clamps an overflow.
    # Integers wrap, divide toward zero, and give 0 when divided by zero.
    "add": (2, "fiu"),
    "subtract": (2, "fiu"),
    "multiply": (2, "fiu"),
    "divide": (2, "fiu"),
    "remainder": (2, "fiu"),  # Has the sign of the dividend, as C's fmod.
    "fma": (3, "f"),
    "sqrt": (1, "f"),
    "negate": (1, "fiu"),
    "absolute": (1, "fiu"),
    "minimum": (2, "fiub"),
    "maximum": (2, "fiub"),
}
BITWISE = {
    "and": (2, "iub"),
    "or": (2, "iub"),
    "xor": (2, "iub"),
    "not": (1, "iub"),
    "shift_left": (2, "iu"),  # A count outside the type's width shifts every bit out.
    "shift_right": (2, "iu"),
}
COMPARISONS = ("equal", "less", "less_equal")
ELEMENTWISE = frozenset([*ARITHMETIC, *BITWISE, *COMPARISONS, "select", "cast", "bitcast"])
VIEWS = frozenset(["reshape", "transpose", "broadcast", "slice", "window"])
BUNDLES = frozenset(["call", "cond", "loop"])
"""Primitives with several results, which `result` nodes pick out."""

MOST_AXES, MOST_ELEMENTS = 64, 2**48

_NO_VALUE = TensorType(BOOL, ())


def make(op: str, *inputs: Node, source: Source | None = None, **attributes: Any) -> Node:
    dtype, shape = RULES[op](*inputs, **attributes)
    if op not in ELEMENTWISE:
        check_shape(shape)
    return Node(op, inputs, attributes, dtype, shape, current_mode(), source)


def check_shape(shape: Shape) -> None:
    """A view needs no memory, so nothing else would stop one whose offsets overflow 64 bits."""
    if len(shape) > MOST_AXES:
        raise ShapeError(f"expected at most {MOST_AXES} axes; got {len(shape)}")
    elements = math.prod(size or 1 for size in shape)
    if isinstance(elements, float) or any(size < 0 for size in shape):
        raise ShapeError(f"expected sizes that are whole numbers from 0 up; got {shape}")
    if elements > MOST_ELEMENTS:
        raise AllocationError(
            f"cannot allocate an array of shape {shape}; the limit is 2**48 elements"
        )


def constant(data: Data, dtype: DType) -> Node:
    return make("const", value=Constant(data), dtype=dtype)


def placeholder(dtype: DType, shape: Shape) -> Node:
    return make("input", dtype=dtype, shape=shape)


def result_types(bundle: Node) -> list[TensorType]:
    count = len(subgraphs(bundle)[0].outputs) - (bundle.op == "loop")
    return [_result(bundle, index=index) for index in range(count)]


def results(bundle: Node) -> tuple[Node, ...]:
    return tuple(make("result", bundle, index=index) for index in range(len(result_types(bundle))))


def subgraphs(node: Node) -> list[Graph]:
    if node.op == "call":
        return [node["composite"].body]
    return [value for value in node.attributes.values() if isinstance(value, Graph)]


def is_widening(
    source: DType, *, dtype: DType, rounding: str = "nearest_even", saturate: bool = False
) -> bool:
    """Whether a `cast` with these attributes has one operand, and changes no value of it."""
    return widens(source, dtype) and not saturate and rounding != "stochastic"


def is_in_place(node: Node) -> bool:
    return "in_place" in node.attributes


def index_error(check: Node, index: int, size: int | None = None) -> Error:
    """What a `check_index` node raises on any device. `size` is its own, where that varies."""
    if "failure" in check.attributes:
        failure: tuple[type[Error], str] = check["failure"]
        error_type, message = failure
        return error_type(f"{check.source}: {message}" if check.source else message)
    where = f" in {check.source}" if check.source else ""
    size = check["size"] if size is None else size
    expected = f"an index from {-size} to {size - 1}" if size else "no index into an empty axis"
    error = IndexRangeError(f"index {index} is out of range{where}: expected {expected}")
    error.source = check.source
    return error


def require(condition: bool, expectation: str, *nodes: Node) -> None:
    if not condition:
        raise CompilerError(f"a primitive expected {expectation}; got {list(nodes)}")


def type_rule(rule: TypeRule) -> TypeRule:
    RULES[rule.__name__.lstrip("_")] = rule
    return rule


def _elementwise(arity: int, kinds: str, result: DType | None = None) -> TypeRule:
    expectation = f"{arity} operands of one type, of kind {kinds}"

    def rule(first: Node, *others: Node, saturate: bool = False) -> TensorType:
        alike = all(other.type == first.type for other in others)
        fits = alike and len(others) + 1 == arity and kind(first.dtype) in kinds
        require(fits, expectation, first, *others)
        return TensorType(first.dtype if result is None else result, first.shape)

    return rule


RULES |= {op: _elementwise(*signature) for op, signature in (ARITHMETIC | BITWISE).items()}
RULES |= {op: _elementwise(2, "fiub", BOOL) for op in COMPARISONS}


@type_rule
def _input(*, dtype: DType, shape: Shape) -> TensorType:
    return TensorType(dtype, shape)


@type_rule
def _const(*, value: Constant, dtype: DType) -> TensorType:
    require(value.data.dtype == storage(dtype), "a constant in its stored form")
    return TensorType(dtype, value.data.shape)


@type_rule
def _iota(*, start: int, length: int) -> TensorType:
    """Consecutive integers. Kernels receive `start` at run time, so it can also carry a size."""
    return TensorType(INT64, (length,))


@type_rule
def _select(condition: Node, if_true: Node, if_false: Node) -> TensorType:
    fits = condition.type == (BOOL, if_true.shape) and if_true.type == if_false.type
    require(fits, "a condition and two choices of one type", condition, if_true, if_false)
    return if_true.type


@type_rule
def _cast(
    x: Node, *noise: Node, dtype: DType, rounding: str = "nearest_even", saturate: bool = False
) -> TensorType:
    """One rounding. Stochastic rounding goes away from zero if noise < fraction * 2**32."""
    expected = [(UINT32, x.shape)] * (rounding == "stochastic")
    require([draw.type for draw in noise] == expected, "noise if stochastic", x, *noise)
    return TensorType(dtype, x.shape)


@type_rule
def _bitcast(x: Node, *, dtype: DType) -> TensorType:
    """The same stored bits under another type. Which NaN code a float NaN has is unspecified."""
    fits = storage(x.dtype).itemsize == storage(dtype).itemsize and BOOL not in (x.dtype, dtype)
    require(fits, f"a number stored in the width of {dtype}", x)
    return TensorType(dtype, x.shape)


@type_rule
def _reshape(x: Node, *, shape: Shape) -> TensorType:
    require(math.prod(shape) == x.size, f"as many elements as {shape}", x)
    return TensorType(x.dtype, shape)


@type_rule
def _transpose(x: Node, *, axes: tuple[int, ...]) -> TensorType:
    require(sorted(axes) == list(range(len(x.shape))), f"the axes {axes}", x)
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes))


@type_rule
def _broadcast(x: Node, *, shape: Shape) -> TensorType:
    """Repeats axes of size 1, and adds leading axes."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = len(x.shape) <= len(shape) and all(old in (1, new) for old, new in pairs)
    require(fits, f"an array that stretches to {shape}", x)
    return TensorType(x.dtype, shape)


@type_rule
def _slice(x: Node, *, ranges: tuple[range, ...]) -> TensorType:
    fits = len(ranges) == len(x.shape) and all(
        not picked or (0 <= picked[0] < size and 0 <= picked[-1] < size)
        for picked, size in zip(ranges, x.shape, strict=True)
    )
    require(fits, f"an array that contains {ranges}", x)
    return TensorType(x.dtype, tuple(map(length_of, ranges)))


@type_rule
def _window(x: Node, *, axis: int, size: int, step: int, dilation: int) -> TensorType:
    """`axis` comes to count windows, `step` apart, and a new last axis runs within each."""
    spare = x.shape[axis] - ((size - 1) * dilation + 1)
    require(axis >= 0 and min(size, step, dilation) >= 1 and spare >= 0, "room for a window", x)
    return TensorType(x.dtype, (*x.shape[:axis], spare // step + 1, *x.shape[axis + 1 :], size))


@type_rule
def _concat(*parts: Node, axis: int, in_place: bool = False) -> TensorType:
    """If `in_place`, the first part is an input, and the others go into its memory after it."""
    rest = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(rest) == 1, f"parts that differ only along axis {axis}", *parts)
    dtype, before, after = rest.pop()
    return TensorType(dtype, (*before, sum(part.shape[axis] for part in parts), *after))


@type_rule
def _check_index(
    indices: Node, *, size: int, failure: tuple[type[Error], str] | None = None
) -> TensorType:
    """Indices in [-size, size), made non-negative. Any other stops the program with an error.

    That is an `IndexError`, unless `failure` gives another type and message.
    """
    require(indices.dtype == INT64, "int64 indices", indices)
    return indices.type


@type_rule
def _take(x: Node, indices: Node, *, axis: int) -> TensorType:
    """NumPy's `take`, with indices clamped to the axis. An empty axis gives zero bits."""
    require(indices.dtype == INT64 and 0 <= axis < len(x.shape), "int64 indices", x, indices)
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@type_rule
def _scatter(
    x: Node, indices: Node, updates: Node, *, combine: str, in_place: bool = False
) -> TensorType:
    """`x`, with each row of `updates` in turn combined into the row that its index names.

    Indices are clamped. `combine` is `set`, or an arithmetic primitive, which rounds each time.
    If `in_place`, `x` is a view of an input, whose memory is written to.
    """
    fits = indices.type == (INT64, updates.shape[:1]) and len(indices.shape) == 1 <= len(x.shape)
    fits = fits and (updates.dtype, updates.shape[1:]) == (x.dtype, x.shape[1:])
    fits = fits and (combine == "set" or kind(x.dtype) in ARITHMETIC[combine][1])
    require(fits, f"an index for each row to {combine}", x, indices, updates)
    return x.type


@type_rule
def _sort(keys: Node) -> TensorType:
    """The positions that put the last axis in ascending order. Equal keys keep their order."""
    require(keys.dtype == INT64 and len(keys.shape) > 0, "rows of int64 keys", keys)
    return keys.type


@type_rule
def _cumulative(x: Node, *, combine: str, accumulator: DType) -> TensorType:
    """The running totals of the last axis, from left to right."""
    require(len(x.shape) > 0 and accumulates(accumulator, x), f"rows for {accumulator}", x)
    return TensorType(accumulator, x.shape)


@type_rule
def _reduce(x: Node, *, combine: str, accumulator: DType) -> TensorType:
    """Combines the last axis in the written order, by `add`, `multiply`, `minimum` or `maximum`."""
    fits = combine in ("add", "multiply") or (combine in ("minimum", "maximum") and x.shape[-1] > 0)
    require(fits and accumulates(accumulator, x), f"elements to {combine} in {accumulator}", x)
    return TensorType(accumulator, x.shape[:-1])


def accumulates(accumulator: DType, x: Node) -> bool:
    """Floats of any format enter a float accumulator exactly; integers must fit theirs."""
    if isinstance(accumulator, Format) or isinstance(x.dtype, Format):
        return kind(accumulator) == kind(x.dtype)
    return accumulator != BOOL and np.can_cast(x.dtype, accumulator)


@type_rule
def _call(*operands: Node, composite: Composite) -> TensorType:
    require(_types(*operands) == _types(*composite.body.inputs), composite.name, *operands)
    return _NO_VALUE


@type_rule
def _cond(condition: Node, *operands: Node, if_true: Graph, if_false: Graph) -> TensorType:
    fits = _types(*operands) == _types(*if_true.inputs) == _types(*if_false.inputs)
    fits = fits and _types(*if_true.outputs) == _types(*if_false.outputs)
    require(fits and condition.type == (BOOL, ()), "two branches alike", condition, *operands)
    return _NO_VALUE


@type_rule
def _loop(
    go: Node, *operands: Node, body: Graph, carries: int, scanned: int, trips: int | None
) -> TensorType:
    """Runs `body(trip, *operands) -> (go, *carried, *rows)` while `go`, at most `trips` times.

    The first `carries` operands are replaced on each trip. Of the next `scanned`, the body gets
    one row a trip. The results are the carried values, then each kind of row stacked `trips` high,
    with zero bits for the trips that did not run.
    """
    types = _types(*operands)
    for position in range(carries, carries + scanned):
        require(operands[position].shape[:1] == (trips,), f"{trips} rows", operands[position])
        types[position] = TensorType(operands[position].dtype, operands[position].shape[1:])
    fits = _types(*body.inputs) == [(INT64, ()), *types] and go.type == (BOOL, ())
    fits = fits and _types(*body.outputs[: carries + 1]) == _types(go, *operands[:carries])
    fits = fits and (trips is not None or len(body.outputs) == carries + 1)
    require(fits, "a body that keeps the carried types", go, *operands)
    return _NO_VALUE


@type_rule
def _result(bundle: Node, *, index: int) -> TensorType:
    require(bundle.op in BUNDLES, "a call, cond or loop", bundle)
    if bundle.op != "loop":
        return subgraphs(bundle)[0].outputs[index].type
    dtype, shape = bundle["body"].outputs[1 + index].type
    return TensorType(dtype, shape if index < bundle["carries"] else (bundle["trips"], *shape))


def _types(*nodes: Node) -> list[TensorType]:
    return [node.type for node in nodes]
