"""The argument of every table of a function: each code of a narrow format, in order."""

from functools import cache

import numpy as np

from narrowcast.formats import Format
from narrowcast.ir.graph import Node
from narrowcast.ir.primitives import constant

TABLE_BITS = 16


@cache
def every_code(fmt: Format) -> Node:
    """One node for each format, so that the uses of a function share one table."""
    return constant(np.arange(2**fmt.bits, dtype=fmt.storage), fmt)
