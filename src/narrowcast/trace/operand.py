"""What `Array` and `Tracer` share: NumPy's operators, methods and dispatch protocols.

Each of them only looks up the library function that stands for a NumPy function, so a new
function in `ops/` works everywhere at once, eagerly and under `jit`. Those functions are pure.
What a call does to memory, such as making a view or filling `out=`, is wrapped around them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np

from narrowcast.errors import Error, OperandTypeError, UnsupportedError
from narrowcast.formats import Data, DType, storage
from narrowcast.ir import Shape
from narrowcast.trace.context import in_body, locate, user_line
from narrowcast.trace.regions import Region

IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}
"""The library's function for each NumPy function."""

WRAPPERS: dict[object, Callable[..., Any]] = {}
"""What a user's call goes through first, as `wrapper(function, *args, **kwargs)`."""

T = TypeVar("T", bound="Operand")
F = TypeVar("F", bound=Callable[..., Any])


class _OperandHooks:
    """What dispatch needs from the library, which lies above it and sets this as it is imported."""

    into: Callable[..., Any]
    """The wrapper of every call that has `out=`. In `ops.numpy.assignment`."""


operand_hooks = _OperandHooks()


def registrar(
    table: dict[object, Callable[..., Any]], keys: tuple[object, ...]
) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


def implements(*numpy_functions: object) -> Callable[[F], F]:
    return registrar(IMPLEMENTATIONS, numpy_functions)


def wraps_calls_of(*numpy_functions: object) -> Callable[[F], F]:
    return registrar(WRAPPERS, numpy_functions)


def implementation(function: Any) -> Callable[..., Any]:
    if function not in IMPLEMENTATIONS:
        module = getattr(function, "__module__", "numpy").replace("numpy", "np", 1)
        raise UnsupportedError(
            f"{user_line()}: {module}.{function.__name__} is not supported on narrowcast arrays. "
            "Outside jit, call it on np.asarray(x) to compute in NumPy's own arithmetic"
        )
    return IMPLEMENTATIONS[function]


def dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        if kwargs.get("out") is not None:
            return operand_hooks.into(function, *args, **kwargs)
        if function in WRAPPERS and not in_body.get():
            return WRAPPERS[function](function, *args, **kwargs)
        return implementation(function)(*args, **kwargs)
    except Error as error:
        locate(error, function.__name__)
        raise


def _unary(function: object) -> Callable[[T], T]:
    return lambda self: self._operate(function, self)


def _binary(function: object) -> Callable[[T, Any], T]:
    return lambda self, other: self._operate(function, self, other)


def _operators(ufunc: np.ufunc) -> tuple[Callable[[T, Any], T], ...]:
    """An operator, its reflection, and its in-place form."""

    def in_place(self: T, other: Any) -> Any:
        if self._scalar or in_body.get():
            return self._operate(ufunc, self, other)
        return ufunc(self, other, out=self)

    return _binary(ufunc), lambda self, other: self._operate(ufunc, other, self), in_place


def _method(function: object) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch(function, self, *args, **kwargs)


class MissingAttributeError(UnsupportedError, AttributeError):
    """An attribute of NumPy's arrays that narrowcast's arrays lack."""


def _missing(name: str, remedy: str) -> Any:
    def refuse(self: Operand) -> NoReturn:
        raise MissingAttributeError(f"{user_line()}: .{name} is not supported. {remedy}")

    return property(refuse, lambda self, value: refuse(self))


def _of_memory(names: str) -> list[Any]:
    return [_missing(name, f"Outside jit, write np.asarray(x).{name}") for name in names.split()]


def _refuse_assignment(remedy: str, self: Operand, value: Any) -> NoReturn:
    raise MissingAttributeError(
        f"{user_line()}: an array cannot change its shape or type in place. Write x = {remedy}"
    )


def _is_unlike_numbers(value: object) -> bool:
    """Whether it is no number and holds none, so that no element equals it."""
    return value is None or type(value) is object or isinstance(value, str | bytes | dict | type)


class Operand:
    __slots__ = ("_scalar",)

    _scalar: bool
    """Whether NumPy would have a scalar here. A scalar has no views, and `+=` rebinds it."""

    def __init_subclass__(cls) -> None:
        for name, remedy in {"shape": "x.reshape(...)", "dtype": "x.astype(...)"}.items():
            setattr(cls, name, getattr(cls, name).setter(partial(_refuse_assignment, remedy)))

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        """A `Format` for floats, else a NumPy dtype."""
        raise NotImplementedError

    _operate: Callable[..., Any] = staticmethod(dispatch)
    """What an operator calls. Only for a traced Python number is that not NumPy's function."""

    def _holding(self, data: Data, dtype: DType) -> Operand:
        """A concrete array of other data, on the same device."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return storage(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise OperandTypeError("expected an array with an axis; one of rank 0 has no length")
        return self.shape[0]

    def __iter__(self: T) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs:
            return dispatch(ufunc, *args)
        try:
            return WRAPPERS[getattr(np.ufunc, method)](ufunc, *args, **kwargs)
        except Error as error:
            locate(error, f"{ufunc.__name__}.{method}".removesuffix(".__call__"))
            raise

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(function, *args, **kwargs)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __rpow__, __ipow__ = _operators(np.power)[1:]
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __lt__, __gt__ = _binary(np.less), _binary(np.greater)
    __le__, __ge__ = _binary(np.less_equal), _binary(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __setitem__ = _method(operator.setitem)

    def __getitem__(self: T, key: Any) -> T:
        part: T = dispatch(operator.getitem, self, key)
        return part

    def __pow__(self: T, other: Any, modulus: Any = None) -> T:
        if modulus is not None:
            raise UnsupportedError(
                f"pow at {user_line()}: a modulus is not supported. Write a**b % m, or for a large "
                "power name the argument in static_argnames"
            )
        power: T = self._operate(np.power, self, other)
        return power

    def __eq__(self, other: object) -> Any:
        if not _is_unlike_numbers(other):
            return self._operate(np.equal, self, other)
        return dispatch(np.zeros_like, self, bool) if self.shape else NotImplemented

    def __ne__(self, other: object) -> Any:
        if not _is_unlike_numbers(other):
            return self._operate(np.not_equal, self, other)
        return dispatch(np.ones_like, self, bool) if self.shape else NotImplemented

    astype = _method(np.astype)
    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    var, std, trace = _method(np.var), _method(np.std), _method(np.trace)
    max, min, all, any = _method(np.max), _method(np.min), _method(np.all), _method(np.any)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    cumsum, cumprod, nonzero = _method(np.cumsum), _method(np.cumprod), _method(np.nonzero)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    take, put, repeat = _method(np.take), _method(np.put), _method(np.repeat)
    choose, diagonal, clip = _method(np.choose), _method(np.diagonal), _method(np.clip)
    searchsorted, argpartition = _method(np.searchsorted), _method(np.argpartition)
    dot, round = _method(np.dot), _method(np.round)
    real = property(_unary(np.real), lambda self, values: self.__setitem__(..., values))
    imag = property(_unary(np.imag))

    flat = _missing("flat", "Write x.ravel()")
    view = _missing("view", "Write x[...], or x.to_bits() and nc.from_bits")
    resize = _missing("resize", "Write x = x.reshape(...), or np.concatenate")
    base, flags, strides, data, ctypes = _of_memory("base flags strides data ctypes")
    tobytes, tofile, dump, dumps, byteswap = _of_memory("tobytes tofile dump dumps byteswap")
    getfield, setfield, setflags = _of_memory("getfield setfield setflags")

    def __round__(self, ndigits: int = 0) -> Any:
        return dispatch(np.round, self, ndigits)

    def conjugate(self: T) -> T:
        """A real array itself, where `np.conjugate` makes a copy."""
        return self

    conj = conjugate

    def copy(self, order: str = "C") -> Any:
        copied = dispatch(np.copy, self, order)
        copied._scalar = self._scalar
        return copied

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return self.ravel(*args, **kwargs).copy()

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return dispatch(np.compress, condition, self, *args, **kwargs)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise OperandTypeError(f"fill at {user_line()}: expected a scalar. Write x[...] = y")
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = dispatch(np.sort, self, operator.index(axis), *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = dispatch(np.partition, self, *args, **kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return dispatch(np.reshape, self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return dispatch(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)


class Remote(Operand):
    """What the library needs of a concrete array that NumPy cannot reach, since it is on a GPU.

    Like a tracer, it takes views as regions and is written by pure operations.
    """

    __slots__ = ()

    @property
    def _region(self) -> Region:
        """Where its elements lie in its block of memory."""
        raise NotImplementedError

    def _at(self, region: Region) -> Remote:
        """The view of other elements of that block."""
        raise NotImplementedError

    def _bitwise_copy(self) -> Remote:
        raise NotImplementedError

    def _write(self, value: Operand) -> None:
        """Replace every element, by a new array of the same type and shape on the same device."""
        raise NotImplementedError
