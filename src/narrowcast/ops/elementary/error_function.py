"""The error function, as one polynomial near zero and another for its complement further out."""

from __future__ import annotations

from functools import partial

from narrowcast.formats import Format
from narrowcast.ir import Trait
from narrowcast.ops.core import common_float, format_of
from narrowcast.ops.elementary.coefficients import ERF, ERF_RANGES, ERFC
from narrowcast.ops.elementary.evaluation import SINGLE, evaluate
from narrowcast.ops.elementary.floats import (
    at_most,
    below,
    choose,
    fma,
    like,
    polynomial,
    reaches_subnormals,
    scale_for,
    times_sign,
)
from narrowcast.trace import Tracer, operation


@operation(own_derivative=True, traits=Trait.CONTINUOUS)
def erf(x: Tracer) -> Tracer:
    """The error function."""
    return evaluate(partial(_erf, result=common_float(x)), x, SINGLE)


def _erf(x: Tracer, result: Format) -> Tracer:
    split, centre, limit = ERF_RANGES[format_of(x).precision]
    size = at_most(abs(x), limit)
    slope = polynomial(size * size, ERF)
    if reaches_subnormals(result):
        raised = size * 2.0**128
        small = scale_for(result, fma(raised, slope, raised), like(x, -128))
    else:
        small = fma(size, slope, size)
    return times_sign(choose(below(size, split), small, 1 - polynomial(size - centre, ERFC)), x)
