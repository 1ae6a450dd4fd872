"""Where a user's operation meets a float with an integer or with a Python number.

An integer array enters exactly, and only the result is rounded, to the float's format. A Python
number is rounded to that format first, as in NumPy 2. If it would overflow, it keeps its value in
a comparison, and an integer does in arithmetic too, so that `x.sum() / x.size` is not 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.formats import FLOAT16, FLOAT32, FLOAT64, Format, kind
from narrowcast.ops import elementary
from narrowcast.ops.core import (
    common_type,
    convert,
    exact_format,
    exactly,
    is_integer_array,
    primitive,
)
from narrowcast.ops.elementary import powers
from narrowcast.ops.elementwise import arithmetic, division, logic, signs, specials
from narrowcast.ops.elementwise.narrow_results import rounded_once
from narrowcast.ops.nn import convolution, layers
from narrowcast.ops.reducing import closeness, cumulative, einsum, products, sorting, statistics
from narrowcast.trace import Form, Tracer
from narrowcast.trace.operation import entrance_of


@entrance_of(arithmetic.fma, arithmetic.minimum, arithmetic.maximum, arithmetic.clip)
@entrance_of(specials.fmin, specials.fmax, signs.heaviside)
@entrance_of(division.fmod, division.remainder, division.floor_divide, division.divmod_)
@entrance_of(elementary.hypot, elementary.arctan2, elementary.logaddexp, elementary.logaddexp2)
@entrance_of(products.matmul, products.dot, products.inner, products.vdot, products.tensordot)
@entrance_of(products.vecdot, products.matvec, products.vecmat, einsum.contraction)
@entrance_of(products.outer, products.kron, products.cross)
@entrance_of(convolution.conv, convolution.correlate, convolution.convolve)
@entrance_of(closeness.isclose, closeness.allclose, closeness.array_equal, sorting.searchsorted)
@entrance_of(statistics.average, cumulative.diff, layers.layer_norm, layers.rms_norm)
def _widened(form: Form, operands: Sequence[Tracer]) -> Any:
    """The operation in a format that holds its integers, and then rounded."""
    indices = form.indices
    data = [x for at, x in enumerate(operands) if at not in indices]
    fmt = _too_narrow(data)
    if fmt is None:
        return form.evaluate(operands)
    work = exact_format(fmt, *data)
    result = form.evaluate(
        [x if x.weak or at in indices else exactly(x, work) for at, x in enumerate(operands)]
    )
    if dict(form.statics).get("dtype") is not None:
        return result

    def rounded(x: Tracer) -> Tracer:
        return convert(x, fmt) if kind(x.dtype) == "f" else x

    return tuple(map(rounded, result)) if isinstance(result, tuple) else rounded(result)


@entrance_of(arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.divide)
def _arithmetic(form: Form, operands: Sequence[Tracer]) -> Any:
    ufunc, fmt = getattr(np, form.operation.name), common_type(*operands)
    if narrow := _too_narrow(operands):
        return rounded_once(operands, ufunc, narrow, narrow)
    has_integer = any(x.weak and kind(x.dtype) in "iu" for x in operands)
    if not (has_integer and isinstance(fmt, Format) and fmt.max < 2**64):
        return form.evaluate(operands)
    # Only as a divisor is a large integer unlikely to make the result overflow.
    values = [
        _rounded_if_it_fits(x, fmt, warns=(ufunc, at) != (np.divide, 1)) if x.weak else x
        for at, x in enumerate(operands)
    ]
    if FLOAT16.holds(fmt):  # These formats work in float32 anyway.
        return convert(form.evaluate([convert(x, FLOAT32) for x in values]), fmt)
    return rounded_once(values, ufunc, FLOAT64, fmt)


@entrance_of(logic.less, logic.less_equal, logic.greater, logic.greater_equal)
@entrance_of(logic.equal, logic.not_equal)
def _comparison(form: Form, operands: Sequence[Tracer]) -> Any:
    """The library's comparisons take a Python number's exact value."""
    arrays = [x for x in operands if not x.weak]
    if len(arrays) == 1 and isinstance(fmt := arrays[0].dtype, Format):
        return form.evaluate([_rounded_if_it_fits(x, fmt) if x.weak else x for x in operands])
    return _widened(form, operands)


@entrance_of(powers.traced_power)
def _power(form: Form, operands: Sequence[Tracer]) -> Any:
    """An exponent is exact as it is. As in NumPy, that of an integer must not be negative."""
    base, exponent = operands
    if kind(common_type(base, exponent)) != "f":
        return form.evaluate([base, powers.not_negative(exponent)])
    return _widened(form, operands) if is_integer_array(base) else form.evaluate(operands)


def _too_narrow(operands: Sequence[Tracer]) -> Format | None:
    """The format in which the operands meet, if it would round an integer array among them."""
    fmt = common_type(*operands)
    return fmt if isinstance(fmt, Format) and exact_format(fmt, *operands) != fmt else None


def _rounded_if_it_fits(number: Tracer, fmt: Format, warns: bool = False) -> Tracer:
    """A Python float again: `number` rounded to `fmt`, unless it lies outside that format."""

    def rounded(x: Tracer) -> Tracer:  # A cast that names its rounding draws no overflow warning.
        return convert(primitive("cast", x, dtype=fmt, rounding="nearest_even"), FLOAT64)

    # Where overflow clamps, rounding hides it. Half the number, against half the limit, shows it.
    value = convert(number, FLOAT64)
    fits = abs(rounded(value * 0.5)) <= fmt.max / 2
    nearest = convert(number, fmt) if warns else rounded(number)
    return Tracer(logic.where(fits, convert(nearest, FLOAT64), value).node, weak=True)
