"""Finding, replacing and skipping Inf and NaN."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import UnsupportedError
from narrowcast.formats import BOOL, Format
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, full, unify
from narrowcast.ops.elementwise.arithmetic import maximum, minimum
from narrowcast.ops.elementwise.logic import equal, where
from narrowcast.trace import Tracer, lift, operation


@operation(np.isnan, traits=Trait.COMPARISON)
def isnan(x: Tracer) -> Tracer:
    return ~equal(x, x)


@operation(np.isinf, traits=Trait.COMPARISON)
def isinf(x: Tracer) -> Tracer:
    return isposinf(abs(x))


@operation(np.isposinf)
def isposinf(x: Tracer) -> Tracer:
    return x > x.dtype.max if isinstance(x.dtype, Format) else full(x.shape, False, BOOL)


@operation(np.isneginf)
def isneginf(x: Tracer) -> Tracer:
    return isinf(x) & (x < 0)


@operation(np.isfinite)
def isfinite(x: Tracer) -> Tracer:
    return abs(x) < math.inf if isinstance(x.dtype, Format) else full(x.shape, True, BOOL)


@operation(np.nan_to_num)
def nan_to_num(
    x: Tracer,
    copy: bool = True,
    nan: Tracer | None = None,
    posinf: Tracer | None = None,
    neginf: Tracer | None = None,
) -> Tracer:
    """By default NaN becomes the value nearest to zero, and Inf the largest of its sign."""
    if not copy:
        raise UnsupportedError("an operation cannot write in place; write x = np.nan_to_num(x)")
    fmt = x.dtype
    if not isinstance(fmt, Format):
        return x
    replacements = [
        (isnan(x), nan, 0.0 if fmt.zero else fmt.smallest_normal),
        (isposinf(x), posinf, fmt.max),
        (isneginf(x), neginf, -fmt.max),
    ]
    for found, given, default in replacements:
        x = where(found, convert(lift(default) if given is None else given, fmt), x)
    return x


@operation(np.fmin)
def fmin(x: Tracer, y: Tracer) -> Tracer:
    """NaN only if both are NaN; -0 is below +0."""
    return minimum(*_without_lone_nans(x, y))


@operation(np.fmax)
def fmax(x: Tracer, y: Tracer) -> Tracer:
    """NaN only if both are NaN; -0 is below +0."""
    return maximum(*_without_lone_nans(x, y))


def _without_lone_nans(x: Tracer, y: Tracer) -> tuple[Tracer, Tracer]:
    x, y = unify(x, y)
    return where(isnan(x), y, x), where(isnan(y), x, y)
