"""NumPy's functions, and those that it lacks, written over the primitives.

Importing a module registers its functions with NumPy's dispatch.
"""

from narrowcast.library import arithmetic, casts, indexing, logic, products, reductions, shapes

__all__ = ["arithmetic", "casts", "indexing", "logic", "products", "reductions", "shapes"]
