"""Sizes that vary: a program is traced and planned once, and holds wherever its guards do.

Wherever a shape, a stride or an offset is annotated as `int`, it may be a `Size`. Code that knows
nothing of this is still right, since whatever it learns about a size becomes a guard. Code that
uses the functions here learns less, so its program holds for more sizes.
"""

from narrowcast.ir.sizes.arithmetic import (
    common_divisor,
    derived,
    example,
    examples,
    has_sizes,
    largest,
    smallest,
    typical,
)
from narrowcast.ir.sizes.ranges import length_of, part_of, span
from narrowcast.ir.sizes.scope import Scope, active_scope, fix_all, scoped_cache, unguarded
from narrowcast.ir.sizes.size import Size

__all__ = [
    "Scope",
    "Size",
    "active_scope",
    "common_divisor",
    "derived",
    "example",
    "examples",
    "fix_all",
    "has_sizes",
    "largest",
    "length_of",
    "part_of",
    "scoped_cache",
    "smallest",
    "span",
    "typical",
    "unguarded",
]
