"""How a function of one argument is evaluated in each format.

A function is written once, for float64, and its result is rounded once. It may also admit float32
for some formats: for float32 itself if it stays within 2 ulp, and for a format of up to 16 bits
only if the tests find every result correctly rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from narrowcast.formats import BFLOAT16, FLOAT32, FLOAT64, Format
from narrowcast.library.core import common_float, convert
from narrowcast.trace import Tracer

SINGLE = (FLOAT32, BFLOAT16)


def evaluate(
    function: Callable[[Tracer], Tracer], x: Tracer, in_float32: Collection[Format] = ()
) -> Tracer:
    """`function` of `x`, in the float format of `x`."""
    fmt = common_float(x)
    work = FLOAT32 if fmt in in_float32 else FLOAT64
    return convert(function(convert(convert(x, fmt), work)), fmt)
