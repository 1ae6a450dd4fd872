"""Caches of keys or values, of shape (batch, heads, positions, size). Nothing here rounds.

The callers check their indices. One that is out of range stands for some other row of the cache.
"""

from __future__ import annotations

import math

from narrowcast.ops.core import primitive, reshaped
from narrowcast.ops.moving.indexing import counting, row_major
from narrowcast.trace import Tracer


def written_at(buffer: Tracer, new: Tracer, starts: Tracer) -> Tracer:
    """`buffer` with each sequence's `new` rows from its start on."""
    shape = new.shape[:3]
    rows = reshaped(starts, (starts.size, 1, 1)) + counting(shape, 2)
    flat = reshaped(_flat_index(buffer, counting(shape, 0), rows), (math.prod(shape),))
    written = primitive("scatter", _as_rows(buffer), flat, _as_rows(new), combine="set")
    return reshaped(written, buffer.shape)


def rows_of(cache: Tracer, sequences: Tracer, rows: Tracer) -> Tracer:
    """For each head, the rows at int64 indices that broadcast to (batch, 1, positions)."""
    return primitive("take", _as_rows(cache), _flat_index(cache, sequences, rows), axis=0)


def _as_rows(cache: Tracer) -> Tracer:
    return reshaped(cache, (math.prod(cache.shape[:3]), cache.shape[3]))


def _flat_index(cache: Tracer, sequences: Tracer, rows: Tracer) -> Tracer:
    return row_major([sequences, counting(cache.shape[:3], 1), rows], cache.shape[:3])
