"""`Array`: concrete values in any format. Each operation on one is compiled and run at once."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from narrowcast.api.compiling.growing import Withheld
from narrowcast.api.compiling.programs import Programs, trace_function
from narrowcast.api.compiling.shortcuts import Shortcuts
from narrowcast.api.interop.dlpack import borrow, dlpack_device, foreign_device, lend
from narrowcast.backends.device import DeviceData
from narrowcast.backends.registry import HOST_DEVICES, check_device, open_device
from narrowcast.errors import ArgumentError, IntegerRangeError, OperandTypeError, ShapeError
from narrowcast.formats import Data, DType, Format, storage, wide
from narrowcast.formats.format import FORMAT_OF_DTYPE
from narrowcast.formats.layout import array_text, scalar_text
from narrowcast.formats.rounding import decode
from narrowcast.ir import Shape, Source
from narrowcast.ops.moving.view_access import write_view
from narrowcast.support.float_mode import default_mode, in_default_mode, is_default_mode
from narrowcast.trace import Form, Operand, Stored, stored
from narrowcast.trace.context import user_line
from narrowcast.trace.operand import Remote
from narrowcast.trace.regions import Region
from narrowcast.trace.tree import unflatten


class Array(Operand):
    """An array of floats in any format, or of integers or bools.

    It takes NumPy's operators, methods and functions. Make one with `asarray` or `from_bits`.
    """

    __slots__ = ("_data", "_device", "_dtype")

    def __init__(
        self, data: Data, dtype: DType | None = None, device: str = "cpu", scalar: bool = False
    ) -> None:
        """`data` is in stored form already."""
        if dtype is None or not _is_stored_form(data, dtype):
            raise OperandTypeError(
                f"{user_line()}: expected nc.asarray(values, dtype) or nc.from_bits(codes, fmt) to "
                f"make an array; got a call of the type nc.Array, on a {type(data).__name__}"
            )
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
        """The array on `device`. It is a copy, unless both devices use the same memory."""
        device = check_device(device)
        if device == self._device:
            return type(self)(self._data, self._dtype, device, self._scalar)
        data = self._stored()[0]
        if device in HOST_DEVICES:
            return Array(data, self._dtype, device, self._scalar)
        on_device: Any = DeviceData.upload(open_device(device), np.asarray(data, order="C"))
        return DeviceArray(on_device, self._dtype, device, self._scalar)

    def to_bits(self) -> Data:
        """The codes, as a view in the smallest NumPy unsigned type that holds them."""
        return self._data.view(f"uint{8 * self.itemsize}")

    def _stored(self) -> tuple[Data, DType]:
        return self._data, self._dtype

    def _holding(self, data: Data, dtype: DType) -> Array:
        return Array(data, dtype, self._device)

    @staticmethod
    def _apply(form: Form, operands: list[Any]) -> Any:
        if form.statics and not is_default_mode():  # A subnormal among them would equal 0.
            return Array._convert_and_apply(form, operands)
        results = _eager_shortcuts.take(form, operands)
        return Array._convert_and_apply(form, operands) if results is None else results

    @staticmethod
    @in_default_mode
    def _convert_and_apply(form: Form, operands: list[Any]) -> Any:
        device = device_of(operands)
        arguments = stored_on(device, operands)
        source = Source(0, form.operation.name, "", traits=form.operation.traits)

        def trace() -> Any:
            return trace_function(partial(form.record, source=source), arguments, as_numpy=True)

        compiled = _eager_programs.get(form, arguments, device, trace)
        if device == "cpu":
            _eager_shortcuts.add(form, operands, compiled, arguments)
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
        with default_mode():
            return np.array(decode(self._data, self._dtype), dtype)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule that shares this array's memory, unless it must be a copy."""
        return lend(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self._device)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (*self._stored(), self._device, self._scalar)

    @in_default_mode
    def tolist(self) -> Any:
        return decode(*self._stored()).tolist()

    @in_default_mode
    def item(self, *index: Any) -> Any:
        if index:
            key = index[0] if len(index) == 1 else index
            return (self if isinstance(key, tuple) else self.ravel())[key].item()
        if self.size != 1:
            raise ShapeError(f"expected an array of one element; got shape {self.shape}")
        return decode(*self._stored()).item()

    @in_default_mode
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

    @in_default_mode
    def __repr__(self) -> str:
        text = array_text(*self._stored(), separator=", ", prefix="Array(")
        hides_shape = self.size > np.get_printoptions()["threshold"] or not self.size
        shape = f", shape={self.shape}" if hides_shape and self.shape != (0,) else ""
        device = "" if self._device == "cpu" else f", device={self._device!r}"
        return f"Array({text}{shape}, dtype={self._dtype}{device})"

    @in_default_mode
    def __str__(self) -> str:
        """Each value as the shortest decimal that reads back to it, in NumPy's layout."""
        if not self.shape:
            return scalar_text(self.item(), self._dtype)
        return array_text(*self._stored())

    @in_default_mode
    def __format__(self, spec: str) -> str:
        """A spec such as `.3f` applies to the exact value of each element."""
        return array_text(*self._stored(), spec) if spec else str(self)


class WithheldArray(Array):
    """A result whose memory a later step may build on, until something reads `_data`."""

    __slots__ = ("_withheld",)

    def __init__(self, withheld: Withheld, dtype: DType) -> None:
        self._withheld, self._dtype, self._device, self._scalar = withheld, dtype, "cpu", False

    @property
    def _data(self) -> Data:  # type: ignore[override]
        return self._withheld.dense()

    @property
    def shape(self) -> Shape:
        return self._withheld.shape

    def to_device(self, device: str) -> Array:
        if check_device(device) == "cpu":
            return WithheldArray(self._withheld, self._dtype)
        return Array(self._data, self._dtype).to_device(device)


class DeviceArray(Array, Remote):
    """An `Array` in a GPU's memory. Whatever needs its values in Python copies them to the host."""

    __slots__ = ()

    _data: Any
    """A `DeviceData`."""

    def to_bits(self) -> Data:
        """A copy of the codes on the host. It is read-only, since a write would be lost."""
        codes = self.to_device("cpu").to_bits()
        codes.flags.writeable = False
        return codes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Data:
        if copy is False:
            raise ArgumentError(f"an array on {self._device} has no NumPy view; allow a copy")
        return self.to_device("cpu").__array__(dtype)

    def _stored(self) -> tuple[Data, DType]:
        return self._data.download(), self._dtype

    def _holding(self, data: Data, dtype: DType) -> Array:
        return Array(data, dtype).to_device(self._device)

    @property
    def _region(self) -> Region:
        region: Region = self._data.region
        return region

    def _at(self, region: Region) -> DeviceArray:
        return DeviceArray(replace(self._data, region=region), self._dtype, self._device)

    def _viewed_as(self, dtype: DType) -> DeviceArray:
        """The same bits, as another type of the same size."""
        return DeviceArray(replace(self._data, dtype=storage(dtype)), dtype, self._device)

    def _unsigned(self) -> DeviceArray:
        """Kernels move integers untouched, where they may not keep a NaN's payload."""
        return self._viewed_as(np.dtype(f"uint{8 * self.itemsize}"))

    def _bitwise_copy(self) -> DeviceArray:
        if not self._region.contiguous:
            gathered: DeviceArray = self._unsigned().copy()
            return gathered._viewed_as(self._dtype)
        data: Any = DeviceData.empty(self._data.memory.device, self.shape, self._data.dtype)
        data.overwrite(self._data)
        return DeviceArray(data, self._dtype, self._device)

    def _write(self, value: Any) -> None:
        region, span = self._region, self._region.span
        if region.contiguous:
            self._data.overwrite(value._data)
            return
        # A program writes only new memory, so it rewrites all that lies between the elements too.
        block = self._at(Region((len(span),), (1,), span.start))._unsigned()
        inside = replace(region, offset=region.offset - span.start)
        block._write(write_view(block, [], value._unsigned(), inside))


def _is_stored_form(data: object, dtype: object) -> bool:
    if not (isinstance(data, (np.ndarray, DeviceData)) and isinstance(dtype, (Format, np.dtype))):
        return False
    return data.dtype == storage(dtype) and data.dtype.kind in "iub"


def _unpickled(data: Data, dtype: DType, device: str, scalar: bool) -> Array:
    """A buffer that travelled beside the pickle may be out of line, or of another byte order."""
    native = np.require(data, storage(dtype), "A")
    return Array(native, dtype, "cpu", scalar).to_device(device)


_eager_programs = Programs(capacity=2048)
_eager_shortcuts = Shortcuts(_eager_programs, Array)


def as_arrays(values: Sequence[Stored], device: str) -> list[Array]:
    kind = Array if device in HOST_DEVICES else DeviceArray
    return [
        WithheldArray(data, dtype)
        if isinstance(data, Withheld)
        else kind(data, dtype, device, not data.shape)
        for data, dtype, _ in values
    ]


def device_of(values: Iterable[Any]) -> str:
    """Where an operation on these values runs: on the CPU unless one of them is elsewhere."""
    found = "cpu"
    for value in values:
        device = value._device if isinstance(value, Array) else foreign_device(value)
        if device != "cpu" and device != found:
            if found in HOST_DEVICES:
                found = device
            elif device not in HOST_DEVICES:
                raise ArgumentError(
                    f"expected arrays on one GPU; got some on {found} and some on {device}. "
                    "Move them with to_device"
                )
    return found


def held_on(device: str, values: Sequence[Any]) -> list[Stored]:
    """`stored_on`, for a program from `for_sizes`, which can take a result that is withheld."""
    if device != "cpu":
        return stored_on(device, values)
    return [
        Stored(cast("Data", x._withheld), x._dtype) if type(x) is WithheldArray else stored(x)
        for x in values
    ]


def stored_on(device: str, values: Iterable[Any]) -> list[Stored]:
    """The arguments of a program on `device`. Those that are not there already are on the host."""
    if device in HOST_DEVICES:
        return list(map(stored, values))

    def argument(value: Any) -> Stored:
        if device_of([value]) != device:
            return stored(value)
        resident: Any = (value._data, value._dtype) if isinstance(value, Array) else borrow(value)
        return Stored(*resident)

    return list(map(argument, values))
