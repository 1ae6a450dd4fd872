"""Errors that depend on values, and so are raised while a program runs."""

from __future__ import annotations

from narrowcast.errors import Error
from narrowcast.formats import INT64
from narrowcast.ops.core import convert, primitive
from narrowcast.trace import Tracer


def required(n: Tracer, holds: Tracer, error: type[Error], message: str) -> Tracer:
    """The integers `n`. A program that uses them stops with the error, unless `holds` is all true.

    The check is that of an index, which every device can report.
    """
    zero = primitive("check_index", convert(~holds, INT64), size=1, failure=(error, message))
    return Tracer((n + convert(zero, n.dtype)).node, n.weak)
