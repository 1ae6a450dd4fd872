"""Check a model's inputs against what it declares, and convert those that differ harmlessly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.api.arrays.creation import asarray
from narrowcast.errors import ArgumentError, Error, OperandTypeError, ShapeError
from narrowcast.formats import DType, Format, kind
from narrowcast.formats.rounding import decode
from narrowcast.trace import Tracer

if TYPE_CHECKING:
    from narrowcast.frontends.onnx.read.source_graph import SourceGraph


def conform_feeds(source: SourceGraph, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The model's inputs, in its order and its types. Keys that it does not have are ignored."""
    if not isinstance(feeds, Mapping):
        raise OperandTypeError(
            f"expected a dict with the inputs {list(source.inputs)}; got {type(feeds).__name__}"
        )
    if missing := [name for name in source.inputs if name not in feeds]:
        raise ArgumentError(
            f"missing input {', '.join(map(repr, missing))}: "
            f"expected {list(source.inputs)}; got {list(feeds)}"
        )
    conformed = {}
    dimensions: dict[str, tuple[int, str]] = {}
    for name, declared in (source.inputs | source.optional_inputs).items():
        if name not in feeds:
            continue
        try:
            conformed[name] = value = _in_type(asarray(feeds[name]), declared.dtype)
        except Error as error:
            raise type(error)(f"input {name!r}: {error}") from None
        if not declared.admits(value.shape):
            raise ShapeError(f"input {name!r}: expected {declared}; got shape {value.shape}")
        for dimension, size in zip(declared.shape or (), value.shape, strict=False):
            if isinstance(dimension, str):
                earlier, where = dimensions.setdefault(dimension, (size, name))
                if size != earlier:
                    raise ShapeError(
                        f"input {name!r}: expected {dimension} to be {earlier}, as in {where!r}; "
                        f"got shape {value.shape}"
                    )
    return conformed


def _in_type(value: Any, dtype: DType) -> Any:
    """Floats may be rounded, but not overflow. Integers and bools must keep their values."""
    if value.dtype == dtype:
        return value
    if isinstance(value, Tracer) or (
        kind(value.dtype) == "f" and kind(dtype) != "f" and value.size
    ):
        raise OperandTypeError(f"expected {dtype}; got {value.dtype}")
    converted = value.astype(dtype)
    before, after = decode(*value._stored()), decode(*converted._stored())
    if isinstance(value.dtype, Format):
        lost = np.isfinite(before) & ~np.isfinite(after)
    else:
        lost = before != after
    if lost.any():
        raise OperandTypeError(
            f"expected {dtype}; got {value.dtype} with the value {before[lost][0]}, "
            f"which {dtype} does not hold"
        )
    return converted
