"""The size against which each value of an output is judged.

That is its own magnitude, unless it is near zero, where rounding noise is as large as it is in the
values around it. It then borrows the size of its *peers*. Invariant: values that are there to be
told apart from it, by their origin, their row, their column or their size, are not among those.
"""

import numpy as np

from narrowcast.formats import Data

_NOISE = 2.0**-18
"""Below this share of its peers' size, a value is zero but for float32's own rounding."""
_GAP, _CHANCE_BITS = 8, 20
"""Values are a kind of their own if the next is `_GAP` times larger, and if that would happen by
chance less than once in 2**_CHANCE_BITS."""


def kinds(wide: Data, parts: Data | None) -> list[Data]:
    """Masks that divide the finite values of a matrix by their origin, and by gaps in size."""
    finite, magnitudes = np.isfinite(wide), np.abs(wide)
    origins = [finite] if parts is None else [finite & (parts == x) for x in np.unique(parts)]
    found = []
    for origin in origins:
        limits = _gaps(np.unique(magnitudes[origin & (magnitudes > 0)]))
        if not limits.size:
            found.append(origin)
            continue
        level = np.searchsorted(limits, magnitudes)
        found += [origin & (level == x) for x in range(limits.size + 1)]
    return [mask for mask in found if mask.any()]


def _gaps(ordered: Data) -> Data:
    """The largest magnitude of each kind but the last. `ordered` is distinct and ascending."""
    if ordered.size:
        ordered = ordered[ordered >= _NOISE * ordered[(len(ordered) - 1) // 2]]
    steps, limits, start = np.diff(np.log2(ordered)), list[float](), 0
    for at in np.flatnonzero(steps >= np.log2(_GAP)).tolist():
        if (at + 1 - start) * steps[at] >= _CHANCE_BITS:
            limits.append(ordered[at])
            start = at + 1
    return np.array(limits, ordered.dtype)


def scales(wide: Data, members: Data) -> Data:
    """For each of `members`, which are of one kind, the size that its error is a share of."""
    magnitudes = np.where(members, np.abs(wide), 0)
    row, doubt = _typical(magnitudes)
    columns = _column_factors(magnitudes / np.where(row > 0, row, 1))
    levelled = magnitudes / columns
    if (columns != 1).any():
        row, doubt = _typical(levelled)
    whole = row if len(row) == 1 else _typical(levelled.reshape(1, -1))[0]
    row = np.where(row > 0, np.minimum(row * doubt, np.maximum(row, whole)), whole)
    scale: Data = np.maximum(magnitudes, row * columns)
    return scale


def _column_factors(shares: Data) -> Data:
    """How much smaller or larger than their rows the columns are. 1 unless that is beyond doubt."""
    size, doubt = _typical(shares.T)
    is_small = (size > _NOISE) & (size * doubt * _GAP < 1)
    return np.select([is_small, size > _GAP * doubt], [size * doubt, size], 1).T.astype(
        shares.dtype
    )


def _typical(magnitudes: Data) -> tuple[Data, Data]:
    """The size of each row's values, and how many times too small it may be by chance.

    The size is their root mean square, unless a few large ones have made that. Zeros say nothing
    of it, nor do repeats.
    """
    ordered = np.sort(magnitudes, axis=1)
    ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]] = 0
    ordered.sort(axis=1)
    count = np.count_nonzero(ordered, axis=1, keepdims=True).clip(1)
    median = np.take_along_axis(ordered, ordered.shape[1] - 1 - count // 2, axis=1)
    ratios = np.minimum(ordered / np.where(median > 0, median, 1), 1e6)
    size = median * np.sqrt(np.square(ratios).sum(axis=1, keepdims=True) / count).clip(max=4)
    # By chance, n values are all x times smaller than their kind once in x**n.
    return size, (2.0 ** (_CHANCE_BITS / count) / 4).clip(1)
