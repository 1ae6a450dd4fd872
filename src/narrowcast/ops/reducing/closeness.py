"""Whether arrays are equal, or nearly. A verdict is an array of rank 0, so `jit` can return it."""

from __future__ import annotations

import numpy as np

from narrowcast.formats import BOOL
from narrowcast.ops.core import common_type, convert, full, unify, widen
from narrowcast.ops.elementwise.specials import isfinite, isnan
from narrowcast.ops.reducing.accumulation import mean_type
from narrowcast.ops.reducing.reductions import all_
from narrowcast.trace import Tracer, lift, operation


@operation(np.isclose)
def isclose(
    a: Tracer,
    b: Tracer,
    rtol: Tracer | float = 1e-5,
    atol: Tracer | float = 1e-8,
    equal_nan: bool = False,
) -> Tracer:
    """The test is made wide, where the tolerances do not round to zero."""
    a, b = map(widen, unify(a, b, dtype=mean_type(common_type(a, b))))
    relative, absolute = (convert(lift(tolerance), a.dtype) for tolerance in (rtol, atol))
    close: Tracer = ((abs(a - b) <= absolute + relative * abs(b)) & isfinite(b)) | (a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@operation(np.allclose)
def allclose(
    a: Tracer,
    b: Tracer,
    rtol: Tracer | float = 1e-5,
    atol: Tracer | float = 1e-8,
    equal_nan: bool = False,
) -> Tracer:
    return all_(isclose(a, b, rtol, atol, equal_nan))


@operation(np.array_equal)
def array_equal(a1: Tracer, a2: Tracer, equal_nan: bool = False) -> Tracer:
    if a1.shape != a2.shape:
        return full((), False, BOOL)
    return all_((a1 == a2) | (isnan(a1) & isnan(a2)) if equal_nan else a1 == a2)
