"""How a function of one argument is evaluated in each format. The choice never changes a bit.

A function is written once, for float64, and its result is rounded once. It may also admit float32
for some formats: for float32 itself if it stays within 2 ulp, and for a format of up to 16 bits
only if the tests find every result correctly rounded. Otherwise, an array with at least as many
elements as its format has codes looks its results up in a table, which the weight store fills once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from narrowcast.formats import BFLOAT16, FLOAT32, FLOAT64, INT64, Format
from narrowcast.ir.tables import TABLE_BITS, every_code
from narrowcast.ops.core import bitcast, common_float, convert, primitive
from narrowcast.trace import Tracer

SINGLE = (FLOAT32, BFLOAT16)
"""The formats for which most functions admit float32."""


def evaluate(
    function: Callable[[Tracer], Tracer], x: Tracer, in_float32: Collection[Format] = ()
) -> Tracer:
    """`function` of `x`, in the float format of `x`."""
    fmt = common_float(x)
    x = convert(x, fmt)

    def computed(values: Tracer, work: Format) -> Tracer:
        return convert(function(convert(values, work)), fmt)

    if fmt in in_float32:
        return computed(x, FLOAT32)
    if fmt.bits > TABLE_BITS or x.size < 2**fmt.bits:
        return computed(x, FLOAT64)
    table = computed(Tracer(every_code(fmt)), FLOAT64)
    return primitive("take", table, convert(bitcast(x, fmt.storage), INT64), axis=0)
