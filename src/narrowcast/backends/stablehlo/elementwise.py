"""The elementwise primitives, on tensors of the graph's own element types.

StableHLO's operation is used where it means what ours does. Anything else is widened, legalized as
for a processor, and converted back, which is then exact.
"""

from collections.abc import Sequence
from typing import Any, cast

from narrowcast.backends.llvm.legalize import (
    Element,
    from_memory,
    legalize,
    register_type,
    to_memory,
)
from narrowcast.backends.llvm.rounding import RoundingRule, round_float
from narrowcast.backends.llvm.values import Value
from narrowcast.backends.stablehlo.syntax import element_type, is_widened
from narrowcast.backends.stablehlo.tensors import HloTensor
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, DType, Format, storage, widens
from narrowcast.ir import ARITHMETIC

_HALVES = (FLOAT16, BFLOAT16)
_SAME_IN_HALVES = ARITHMETIC.keys() - {"fma", "remainder"}


def compute(
    op: str,
    operands: Sequence[HloTensor],
    dtypes: Sequence[DType],
    result: DType,
    **attributes: Any,
) -> HloTensor:
    """A primitive on operands that hold values of `dtypes`."""
    first, *others = operands
    if op == "select":
        return first.select(*others)
    plain = attributes.get("rounding", "nearest_even") == "nearest_even"
    if plain and result in _HALVES and not attributes.get("saturate"):
        if op in _SAME_IN_HALVES and all(dtype == result for dtype in dtypes):
            return first.elementwise("abs" if op == "absolute" else op, *others)
        if op == "cast" and widens(dtypes[0], FLOAT32):  # XLA rounds a wider source twice.
            return widened(first, dtypes[0]).convert(element_type(result))

    def body(*tensors: HloTensor) -> HloTensor:
        pairs = zip(tensors, dtypes, strict=True)
        elements = [Element(widened(x, dtype), dtype) for x, dtype in pairs]
        if op == "remainder" and isinstance(result, Format):  # StableHLO's is C's exact `fmod`.
            exact = elements[0].value % elements[1].value
            return _held(round_float(exact, RoundingRule(result, **attributes)), result)
        return _held(legalize(op, elements, result, **attributes), result)

    key = (tuple(dtypes), result, tuple(attributes.items()))
    return first.function.outlined(op, key, body, *operands)


def from_codes(codes: HloTensor, dtype: DType) -> HloTensor:
    """The values that these stored elements stand for."""
    return codes.function.outlined(
        "decode", dtype, lambda stored: _held(from_memory(stored, dtype), dtype), codes
    )


def widened(x: HloTensor, dtype: DType) -> HloTensor:
    """The values of `dtype` in `x`, in the type that the legalizer works on."""
    if converts_badly(dtype):
        return cast(HloTensor, from_memory(x.bitcast(storage(dtype)), dtype))
    return x.convert(register_type(dtype))


def converts_badly(dtype: DType) -> bool:
    """MLIR's own evaluation turns the NaN of e8m0, which has no mantissa to mark it, into Inf."""
    return isinstance(dtype, Format) and not dtype.mantissa_bits and not is_widened(dtype)


def _held(value: Value, dtype: DType) -> HloTensor:
    if converts_badly(dtype):
        return cast(HloTensor, to_memory(value, dtype)).bitcast(element_type(dtype))
    return cast(HloTensor, value).convert(element_type(dtype))
