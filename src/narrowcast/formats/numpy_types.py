"""The types of NumPy and ml_dtypes, known by their names.

Importing ml_dtypes takes several times as long as all of narrowcast: it registers thousands of
promoters, and NumPy compares each with all those before it. So it waits until one of its dtypes
has to be made. To recognise a dtype that already exists, the name is enough.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from narrowcast.support import forking

V = TypeVar("V")

_BYTE_ORDER = "<" if sys.byteorder == "little" else ">"
_ML_DTYPES_FLAGS = 64


def dtype_named(name: str) -> np.dtype[Any]:
    if not hasattr(np, name):
        with forking.native:
            import ml_dtypes  # noqa: F401  (teaches NumPy its names)
    return np.dtype(name)


def hash_of_dtype(name: str, itemsize: int) -> int:
    """`hash(dtype_named(name))`. NumPy hashes a kind, byte order, flags, size and alignment."""
    if hasattr(np, name):
        return hash(np.dtype(name))
    kind = "f" if name == "float8_e5m2" else "V"
    return hash((kind, _BYTE_ORDER, _ML_DTYPES_FLAGS, itemsize, itemsize))


class ByDType(Mapping[Any, V]):
    """A table whose keys are dtypes, written with their names. Only iterating makes the dtypes."""

    def __init__(self, by_name: Mapping[str, V]) -> None:
        self._by_name = by_name

    def __contains__(self, dtype: object) -> bool:
        return isinstance(dtype, np.dtype) and dtype.type.__name__ in self._by_name

    def __getitem__(self, dtype: Any) -> V:
        if dtype not in self:
            raise KeyError(dtype)
        return self._by_name[dtype.type.__name__]

    def get(self, dtype: Any, default: Any = None) -> Any:
        return self._by_name.get(dtype.type.__name__, default) if dtype in self else default

    def __iter__(self) -> Iterator[np.dtype[Any]]:
        return map(dtype_named, self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)
