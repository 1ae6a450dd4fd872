"""Caches of keys or values, of shape (batch, heads, positions, size). Nothing here rounds."""

from __future__ import annotations

from narrowcast.ops.core import primitive, reshaped, size_value
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import counting, row_major
from narrowcast.trace import Tracer


def written_at(past: Tracer, new: Tracer, starts: Tracer, length: int) -> Tracer:
    """A cache of `length` positions, with each sequence's `new` rows from its start on.

    Later rows are zeros, so that whatever a buffer held there, even NaN, reaches no result.
    """
    shape = (*new.shape[:2], length)
    sequences, rows = counting(shape, 0), counting(shape, 2)
    fresh = rows - reshaped(starts, (starts.size, 1, 1))
    old = past if past.shape[:3] == shape else rows_of(past, sequences, rows)
    is_new = fresh < size_value(new.shape[2])
    later = where(is_new[..., None], rows_of(new, sequences, fresh), 0)
    return where((fresh < 0)[..., None], old, later)


def rows_of(cache: Tracer, sequences: Tracer, rows: Tracer) -> Tracer:
    """For each head, the rows at int64 indices that broadcast to (batch, 1, positions).

    An index that is out of range gives some other row of the cache.
    """
    batch, heads, length, size = cache.shape
    flat = row_major([sequences, counting((batch, heads, length), 1), rows], (batch, heads, length))
    return primitive("take", reshaped(cache, (batch * heads * length, size)), flat, axis=0)
