"""NumPy's functions, and those that it lacks, written over the primitives.

Importing a module registers its functions with NumPy's dispatch.
"""

from narrowcast.library import (
    arithmetic,
    blocks,
    casts,
    division,
    elementary,
    exponents,
    indexing,
    layers,
    logic,
    neighbours,
    products,
    ranges,
    reductions,
    shapes,
    signs,
    specials,
    whole_numbers,
)

__all__ = [
    "arithmetic",
    "blocks",
    "casts",
    "division",
    "elementary",
    "exponents",
    "indexing",
    "layers",
    "logic",
    "neighbours",
    "products",
    "ranges",
    "reductions",
    "shapes",
    "signs",
    "specials",
    "whole_numbers",
]
