"""Checks on the static arguments of operators."""

from collections.abc import Collection
from typing import Any

import numpy as np

from narrowcast.errors import ShapeError, UnsupportedError
from narrowcast.ir.sizes import has_sizes
from narrowcast.trace.tree import flatten

Integers = tuple[int, ...]


def single(value: Any, what: str) -> Any:
    """One number. Exporters write it as a tensor of any rank, whatever the schema says."""
    if has_sizes(value) and len(sizes := flatten(value)[0]) == 1:
        return sizes[0]
    if np.size(value) != 1:
        raise ShapeError(f"expected one number as {what}; got shape {np.shape(value)}")
    number = np.asarray(value).item()
    return int(number) if isinstance(number, bool) else number  # NumPy takes no bool as a size.


def require_choice(attribute: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        expected = ", ".join(map(repr, choices))
        raise UnsupportedError(f"expected {attribute} to be one of {expected}; got {value!r}")
