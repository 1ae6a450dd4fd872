"""The written order of products and reductions.

Users depend on these numbers for their bits, so they never change. `docs/numerics.md` gives the
order in full, and the timings that chose them.
"""

from narrowcast.formats import DType, Format

PRODUCT_BLOCK = 256
"""A product adds this many terms by fused multiply-add, then adds the block to its total."""

REDUCTION_BLOCK = 4096
"""A reduction reduces blocks of this many elements, then reduces their results the same way."""

PARTIALS = 32
"""Within a block, element i goes to partial sum i % PARTIALS. They are joined pairwise."""


def is_sequential(accumulator: DType) -> bool:
    """Whether `accumulator` is narrow, so that it adds left to right, with no blocks."""
    return isinstance(accumulator, Format) and accumulator != accumulator.wide
