"""The short way from a call's arguments to a program that has already run on the CPU.

For a small array, converting the arguments takes far longer than the kernel. A shortcut is keyed
by all that the conversion would look at, so it hands the arguments' memory straight to the
program. It knows only the usual kinds of argument, and any other call goes the long way.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from narrowcast.api.compiling.programs import Compiled, Programs
from narrowcast.formats import Data, DType
from narrowcast.ir.mode import mode_variable
from narrowcast.trace.tree import unflatten
from narrowcast.trace.values import Stored


class Shortcuts:
    """Leads to the programs of `programs`. `static` is all that they depend on, beside `values`."""

    def __init__(self, programs: Programs, array_type: type[Any]) -> None:
        self._programs, self._array_type = programs, array_type

    def take(self, static: tuple[Any, ...], values: Iterable[Any]) -> Any:
        """The results of the call, or None if there is no shortcut."""
        key: list[Any] = [static, mode_variable.get()]
        arrays: list[Data] = []
        if not self._describe(values, key, arrays):
            return None
        compiled = self._programs.shortcuts.get(tuple(key))
        if compiled is None:
            return None
        runnable, dtypes, structure, checks, reads, _, _ = compiled
        if reads:
            found = reads.found
            if not found.stands(static):
                return None
            arrays += found.data
        for check in checks:
            check(arrays)
        outputs = runnable(arrays)
        if structure is None:
            return self._result(outputs[0], dtypes[0])
        return unflatten(map(self._result, outputs, dtypes), structure)

    def _result(self, data: Data, dtype: DType) -> Any:
        """The constructor's checks are for users, and would show in the time of a call."""
        array = object.__new__(self._array_type)
        array._data, array._dtype, array._device, array._scalar = data, dtype, "cpu", not data.ndim
        return array

    def add(
        self, static: Hashable, values: Iterable[Any], compiled: Compiled, arguments: list[Stored]
    ) -> None:
        """Note the CPU program that the long way led to, if it took the values as they were."""
        key: list[Any] = [static, mode_variable.get()]
        arrays: list[Data] = []
        if compiled.withholds or not self._describe(values, key, arrays):
            return
        is_raw = all(x.dtype.isnative and not x.dtype.hasobject for x in arrays)
        if is_raw and [x.shape for x in arrays] == [x.data.shape for x in arguments]:
            self._programs.add_shortcut(tuple(key), compiled)

    def _describe(self, values: Iterable[Any], key: list[Any], arrays: list[Data]) -> bool:
        """Add the values' types and layouts to `key`, and their memory to `arrays`, if it can."""
        for value in values:
            kind = type(value)
            if kind is self._array_type:
                data = value._data
                key += (value._device, value._dtype, data.shape, data.strides or value._scalar)
                arrays.append(data)
            elif kind is ndarray and value.flags.aligned:
                key += (kind, value.dtype, value.shape, value.strides)
                arrays.append(value)
            elif kind in _NUMBERS:
                arrays.append(data := np.array(value))
                key += (kind, value if kind is bool else data.dtype)
            elif kind is tuple or kind is list or kind is dict:
                key += (kind, tuple(value) if kind is dict else len(value))
                if not self._describe(value.values() if kind is dict else value, key, arrays):
                    return False
            elif value is None:
                key.append(None)
            else:
                return False
        return True


_NUMBERS = {bool, int, float, np.bool_, np.int32, np.int64, np.float16, np.float32, np.float64}
