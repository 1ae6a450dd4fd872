"""`Array`: concrete values in any format. Each operation on one is compiled and run at once."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from narrowcast.api.programs import Programs, trace_function
from narrowcast.driver.pipeline import check_device
from narrowcast.errors import ArgumentError, IntegerRangeError, OperandTypeError, ShapeError
from narrowcast.formats import Data, DType, Format, wide
from narrowcast.formats.format import FORMAT_OF_DTYPE
from narrowcast.formats.layout import array_text, scalar_text
from narrowcast.formats.rounding import decode
from narrowcast.ir import Shape, Source
from narrowcast.trace import Form, Operand, Stored, stored
from narrowcast.trace.tree import unflatten

_eager_programs = Programs(capacity=2048)


class Array(Operand):
    """An array of floats in any format, or of integers or bools.

    It takes NumPy's operators, methods and functions. Make one with `asarray` or `from_bits`.
    """

    __slots__ = ("_data", "_device", "_dtype")

    def __init__(self, data: Data, dtype: DType, device: str = "cpu", scalar: bool = False) -> None:
        self._data, self._dtype, self._device, self._scalar = data, dtype, device, scalar

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def device(self) -> str:
        return self._device

    def to_device(self, device: str) -> Array:
        return Array(self._data, self._dtype, check_device(device), self._scalar)

    def to_bits(self) -> Data:
        """The codes, as a view in the smallest NumPy unsigned type that holds them."""
        return self._data.view(f"uint{8 * self.itemsize}")

    def _stored(self) -> tuple[Data, DType]:
        return self._data, self._dtype

    def _holding(self, data: Data, dtype: DType) -> Array:
        return Array(data, dtype, self._device)

    @staticmethod
    def _apply(form: Form, operands: list[Any]) -> Any:
        arguments, device = [stored(operand) for operand in operands], device_of(operands)
        source = Source(0, form.operation.name, "")

        def trace() -> Any:
            return trace_function(lambda tracers: form.record(tracers, source), arguments)

        compiled = _eager_programs.get(form, arguments, device, trace)
        return unflatten(as_arrays(compiled(arguments), device), compiled.structure)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Data:
        """A view with the matching dtype. A format without one gives exact float32 or float64."""
        own = self._dtype.dtype if isinstance(self._dtype, Format) else self._dtype
        if own is not None and (dtype is None or dtype == own):
            return np.array(self._data.view(own), copy=copy)
        if copy is False:
            wanted = "NumPy array" if dtype is None else np.dtype(dtype)
            raise ArgumentError(f"{self._dtype} cannot be viewed as {wanted}; allow a copy")
        if dtype is None:
            return np.asarray(self.astype(wide(self._dtype)))
        if np.dtype(dtype) in FORMAT_OF_DTYPE or np.dtype(dtype).kind in "iub":
            return np.asarray(self.astype(dtype), dtype)  # NumPy's conversion may round twice.
        return np.array(decode(self._data, self._dtype), dtype)

    def tolist(self) -> Any:
        return decode(self._data, self._dtype).tolist()

    def item(self, *index: Any) -> Any:
        if index:
            key = index[0] if len(index) == 1 else index
            return (self if isinstance(key, tuple) else self.ravel())[key].item()
        if self.size != 1:
            raise ShapeError(f"expected an array of one element; got shape {self.shape}")
        return decode(self._data, self._dtype).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        value = self.item()
        if not math.isfinite(value):
            error = ArgumentError if math.isnan(value) else IntegerRangeError
            raise error(f"expected a finite value to make an integer of; got {value}")
        return int(value)

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if isinstance(self._dtype, Format) or self.shape:
            raise OperandTypeError(f"expected one integer; got {self._dtype} of shape {self.shape}")
        return operator.index(self.item())

    def __repr__(self) -> str:
        text = array_text(self._data, self._dtype, separator=", ", prefix="Array(")
        hides_shape = self.size > np.get_printoptions()["threshold"] or not self.size
        shape = f", shape={self.shape}" if hides_shape and self.shape != (0,) else ""
        device = "" if self._device == "cpu" else f", device={self._device!r}"
        return f"Array({text}{shape}, dtype={self._dtype}{device})"

    def __str__(self) -> str:
        """Each value as the shortest decimal that reads back to it, in NumPy's layout."""
        if not self.shape:
            return scalar_text(self.item(), self._dtype)
        return array_text(self._data, self._dtype)

    def __format__(self, spec: str) -> str:
        """A spec such as `.3f` applies to the exact value of each element."""
        return array_text(self._data, self._dtype, spec) if spec else str(self)


def as_arrays(values: Sequence[Stored], device: str) -> list[Array]:
    return [Array(value.data, value.dtype, device, not value.data.ndim) for value in values]


def device_of(values: Iterable[Any]) -> str:
    """Where an operation on these values runs: on the CPU unless one of them is elsewhere."""
    return next((x._device for x in values if isinstance(x, Array) and x._device != "cpu"), "cpu")
