"""Products on a matrix unit: its operands in the formats that it reads, and the primitive."""

from __future__ import annotations

from typing import Any

from narrowcast.formats import FLOAT32
from narrowcast.formats.units import MatrixUnit
from narrowcast.ops.core import common_type, convert, primitive
from narrowcast.trace import Tracer


def on_unit(
    unit: MatrixUnit, a: Tracer, b: Tracer, /, *initial: Tracer, **attributes: Any
) -> Tracer:
    """`dot`. The operands meet in their common type, unless the unit takes them as they are."""
    a, b = read_by(unit, a, b)
    start = [convert(x, unit.accumulator) for x in initial]
    if start and not a.shape[-1]:
        return start[0]
    attributes |= {"accumulator": unit.accumulator, "unit": unit}
    return primitive("dot", a, b, *start, **attributes)


def read_by(unit: MatrixUnit, a: Tracer, b: Tracer) -> tuple[Tracer, Tracer]:
    if unit.takes(a.dtype, b.dtype):
        return a, b
    common = common_type(a, b)
    fmt = unit.operand_format(common)

    def read(x: Tracer) -> Tracer:
        x = convert(x, common)
        return (
            primitive("cast", x, dtype=fmt, rounding=unit.card.to_tf32) if common == FLOAT32 else x
        )

    return read(a), read(b)
