"""Learning whether anything but the traced program looks at a writable array.

In `x @ w` the program can read `w` itself, at each call. In `x @ (2 * w)` NumPy has read it
already, and the program holds only for those values. NumPy does not say what it reads, so while a
function is traced a `Watched` takes the array's place, and passes everything on to it.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from narrowcast.api.arrays.array import Array, DeviceArray
from narrowcast.formats import Data, DType
from narrowcast.ir import Node
from narrowcast.trace import Tracer, active_trace, lift, stored
from narrowcast.trace.operand import dispatch
from narrowcast.trace.tracer import Trace
from narrowcast.trace.tree import flatten, unflatten

Viewing = tuple[Callable[[Any], Any], ...]
"""The functions that lead from an array to one of its views."""

_WITHOUT_VALUES = ("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "device", "_scalar")
_VIEWING_METHODS = ("reshape", "transpose", "swapaxes", "squeeze", "ravel")
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_COMPARISONS = "lt le gt ge eq ne"
_OTHER_METHODS = """
    neg pos abs invert bool int float complex index round str repr format contains setitem
    array copy deepcopy reduce_ex buffer
"""


class Snapshot:
    """The bytes of an array or a tensor, as they were."""

    def __init__(self, array: Any) -> None:
        self._bytes = memory_of(array).tobytes()

    def matches(self, array: Any) -> bool:
        data = memory_of(array)
        in_place = data.flags.c_contiguous and not data.dtype.hasobject
        now: Any = data.reshape(-1).view(np.uint8) if in_place else data.tobytes()
        return len(now) == len(self._bytes) and self._bytes.startswith(now)  # This copies nothing.


def memory_of(array: Any) -> Data:
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    return stored(array.detach() if hasattr(array, "detach") else array).data


@dataclass
class Watch:
    """What has become of one array."""

    array: Any
    trace: Trace | None = None
    """The trace that it is watched for, while that lasts."""
    seen: Snapshot | None = None
    """Its values when something first looked at them."""
    constants: dict[Node, Viewing] = field(default_factory=dict)
    """Those that the program has made of it and of its views."""

    _made: list[weakref.ref[Watched]] = field(default_factory=list)

    def look(self) -> None:
        if self.trace and not self.seen:
            self.seen = Snapshot(self.array)

    def stand_in(self, viewing: Viewing = (), view: Any = None) -> Watched:
        """For the array, or for its `view`."""
        watched = Watched(_State(self, view if viewing else self.array, viewing, {}))
        self._made.append(weakref.ref(watched))
        return watched

    def kept(self) -> list[Watched]:
        """The stand-ins that something still refers to."""
        return [watched for made in self._made if (watched := made()) is not None]


class _State(NamedTuple):
    watch: Watch
    value: Any
    viewing: Viewing
    copies: dict[int, Node]


class Watched:
    """An array or one of its views. To `isinstance` it is that array."""

    __slots__ = ("__weakref__", "_state")

    _state: _State

    def __init__(self, state: _State) -> None:
        object.__setattr__(self, "_state", state)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._state.value)

    def _lifted(self) -> Tracer:
        """`lift`. The constant is its own, so no other array with the same values shares it."""
        watch, value, viewing, copies = self._state
        if active_trace() is not watch.trace or not watch.trace:
            return lift(looked_at(self))
        tracer = lift(value, copies)
        watch.constants[tracer.node] = viewing
        return tracer

    def _stored(self) -> tuple[Data, DType]:
        return stored(looked_at(self))[:2]

    def _viewed(self, function: Callable[[Any], Any], *arguments: Any) -> Any:
        """`function` of the array, watched too if it is a view. It is called with `arguments`."""
        watch, value, viewing, _ = self._state
        result = function(value)
        if watch.trace and _is_plain(arguments) and _is_view(result, value):
            return watch.stand_in((*viewing, function), result)
        watch.look()
        return result

    def __getattr__(self, name: str) -> Any:
        value = self._state.value
        if name in _WITHOUT_VALUES or not hasattr(value, name):
            return getattr(value, name)
        if name in ("T", "mT"):
            return self._viewed(operator.attrgetter(name))
        if name in _VIEWING_METHODS:
            return lambda *args, **kwargs: self._viewed(
                operator.methodcaller(name, *args, **kwargs), *args, *kwargs.values()
            )
        return getattr(looked_at(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(looked_at(self), name, value)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self._state.value, Array) and _has_tracer(key):
            return dispatch(operator.getitem, self, key)
        return self._viewed(operator.itemgetter(key), key)

    def __len__(self) -> int:
        return len(self._state.value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if _has_tracer((args, kwargs)):
            return NotImplemented
        return _call_on_arrays(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if Tracer in types:
            return NotImplemented
        if function in (np.shape, np.ndim, np.size) and args:
            return function(self._state.value, *args[1:], **kwargs)
        return _call_on_arrays(function, args, kwargs)

    __hash__ = None  # type: ignore[assignment]


def view_of(array: Any, viewing: Viewing) -> Any:
    return reduce(lambda value, function: function(value), viewing, array)


def looked_at(value: Any) -> Any:
    """The array itself, for whoever wants its values. Anything else stays as it is."""
    if type(value) is not Watched:
        return value
    value._state.watch.look()
    return value._state.value


def unwatched(value: Any) -> Any:
    """The array itself, for a use that has no bearing on the program."""
    return value._state.value if type(value) is Watched else value


def _call_on_arrays(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves, structure = flatten((args, kwargs))
    if Watched not in map(type, leaves):  # NumPy found one in some other container.
        raise TypeError(f"expected the arrays for {function.__name__} in a list or a tuple")
    args, kwargs = unflatten(map(looked_at, leaves), structure)
    return function(*args, **kwargs)


def _has_tracer(tree: Any) -> bool:
    return Tracer in map(type, flatten(tree)[0])


def _is_plain(arguments: Any) -> bool:
    """Whether they would pick the same view of any array with this layout."""
    if isinstance(arguments, slice):
        return _is_plain((arguments.start, arguments.stop, arguments.step))
    if isinstance(arguments, tuple):
        return all(map(_is_plain, arguments))
    return arguments is None or arguments is Ellipsis or isinstance(arguments, int | np.integer)


def _is_view(result: Any, array: Any) -> bool:
    if isinstance(result, DeviceArray):
        return isinstance(array, DeviceArray) and result._data.memory is array._data.memory
    ours, theirs = (getattr(x, "_data", x) for x in (result, array))
    both = isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)
    return both and np.may_share_memory(ours, theirs)


def _passed_on(name: str, yields_to_tracers: bool) -> Callable[..., Any]:
    def method(self: Watched, *args: Any, **kwargs: Any) -> Any:
        if yields_to_tracers and type(args[0]) is Tracer:
            return NotImplemented  # Python turns to the tracer, which takes this as its operand.
        return getattr(looked_at(self), name)(*map(looked_at, args), **kwargs)

    return method


def _pass_on(names: str, *prefixes: str, yields_to_tracers: bool = False) -> None:
    for name in (f"__{prefix}{name}__" for name in names.split() for prefix in prefixes):
        setattr(Watched, name, _passed_on(name, yields_to_tracers))


_pass_on(f"{_ARITHMETIC} divmod {_COMPARISONS}", "", yields_to_tracers=True)
_pass_on(_ARITHMETIC, "r", "i")
_pass_on(f"{_OTHER_METHODS} rdivmod", "")
