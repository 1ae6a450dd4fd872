"""What kind of object a walk has met, and whose code it is. Nothing here runs a user's code."""

import dataclasses
import gc
import inspect
import os
import site
import sys
import sysconfig
from collections import deque
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ref

import numpy as np

from narrowcast.api.arrays.array import Array
from narrowcast.api.surroundings.watched import memory_of
from narrowcast.errors import Error
from narrowcast.trace.dlpack import is_foreign

ATOMS = (int, float, complex, str, bytes, np.generic, Enum, type(None), type(...), range)
CONTAINERS = (list, dict, set, deque)

_NUMPYS_FUNCTIONS = (np.ufunc, type(np.sum))
_HASHED_BY_PARTS = (tuple, frozenset, MethodType, BuiltinFunctionType, ref, memoryview)
_HEAP_TYPE = 1 << 9


def is_value(value: Any) -> bool:
    """Whether it stands for what it equals, as a dtype or a path does, and so cannot change."""
    if isinstance(value, _NUMPYS_FUNCTIONS):
        return True
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ or isinstance(value, _HASHED_BY_PARTS):
        return False
    with suppress(TypeError):
        return isinstance(hash(value), int)
    return False


def is_frozen(value: Any) -> bool:
    """Whether a function can tell it from an equal one with the same `repr` only by `is`."""
    if isinstance(value, tuple):
        return all(map(is_frozen, value))
    if dataclasses.is_dataclass(value) and vars(type(value)).get("__dataclass_params__"):
        fields = dataclasses.fields(value)
        parts = (each.compare and is_frozen(getattr(value, each.name)) for each in fields)
        return vars(type(value))["__dataclass_params__"].frozen and all(parts)
    return isinstance(value, ATOMS) or (is_value(value) and not is_users(type(value)))


def is_tally(value: Any) -> bool:
    """Whether it is a number, or a container of numbers, in which code might count or log."""
    items = value.values() if isinstance(value, dict) else value
    return all(isinstance(x, ATOMS) for x in (items if isinstance(value, CONTAINERS) else [value]))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Array) or is_foreign(value)


def holds_array(value: Any) -> bool:
    return is_array(value) or (isinstance(value, tuple) and any(map(holds_array, value)))


def is_writable(array: Any) -> bool:
    """A read-only view still changes with its base, if anything else can reach that."""
    if isinstance(array, Array) and not isinstance(array._data, np.ndarray):
        return bool(array._data.region.writable)
    if isinstance(array, Array):
        return _is_writable(array._data)
    with suppress(Error):  # A tensor that we cannot read is no part of a program.
        return _is_writable(array if isinstance(array, np.ndarray) else memory_of(array))
    return False


def _is_writable(data: Any) -> bool:
    if data.flags.writeable or not isinstance(data.base, np.ndarray):
        return bool(data.flags.writeable)
    alone = np.empty(1)[:]  # How many references a base has depends on the version of Python.
    return data.base.flags.writeable and sys.getrefcount(data.base) > sys.getrefcount(alone.base)


def layout_of(array: Any) -> tuple[Any, ...]:
    """All that a program depends on in an array, beside its values."""
    if isinstance(array, Array):
        return array.shape, array._data.strides, array.dtype, array.device, array._scalar
    return array.shape, getattr(array, "strides", None), array.dtype


def is_built_in(kind: type) -> bool:
    return kind.__module__ == "builtins" and not is_users(kind)


def own_attributes(value: Any) -> dict[str, Any]:
    with suppress(TypeError):
        if isinstance(own := vars(value), dict):  # A proxy may answer with anything.
            return own
    return {}


def classes_of(value: Any) -> tuple[type, ...]:
    """Where Python looks for an attribute that `value` does not have itself."""
    return value.__mro__ if isinstance(value, type) else type(value).__mro__


class Parts:
    """What an object refers to beside its attributes, as the garbage collector knows it."""

    def __init__(self, value: Any) -> None:
        own = own_attributes(value)
        known = {id(own), id(type(value)), *map(id, own.values())}
        self.objects = [part for part in gc.get_referents(value) if id(part) not in known]

    def __eq__(self, other: Any) -> bool:
        return list(map(id, self.objects)) == list(map(id, other.objects))


def package_of(code: Any) -> str:
    """The top-level package of a function, a class or a module."""
    return str(_namespace(code).get("__name__") or getattr(code, "__module__", "")).split(".")[0]


def home_of(function: Any) -> str:
    """The package of the function that any wrappers are around."""
    while isinstance(function := inspect.unwrap(function), partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    return package_of(function if isinstance(function, FunctionType) else type(function))


def is_users(code: Any, home: str | None = None) -> bool:
    """Whether a function, a class or a module is no library's. The package `home` is not one."""
    package, path = package_of(code), _namespace(code).get("__file__") or ""
    if path.startswith(_installed()):
        return package == home and package not in ("numpy", "narrowcast")
    if package == "builtins" and isinstance(code, type):  # So are the classes that `exec` makes.
        has_attributes = code.__dictoffset__ or hasattr(code, "__slots__")
        return bool(code.__flags__ & _HEAP_TYPE and has_attributes)
    if package in sys.stdlib_module_names:
        return bool(path) and not path.startswith(sysconfig.get_path("stdlib"))
    return package not in ("numpy", "narrowcast") and not package.startswith("_cython")


def _namespace(code: Any) -> dict[str, Any]:
    if isinstance(code, FunctionType):
        return code.__globals__
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    return own_attributes(module)


@cache
def _installed() -> tuple[str, ...]:
    folders = (*site.getsitepackages(), site.getusersitepackages())
    return tuple(folder + os.sep for folder in folders)
