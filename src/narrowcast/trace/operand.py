"""What `Array` and `Tracer` share: NumPy's operators, methods and dispatch protocols.

Each of them only looks up the library function that stands for a NumPy function, so a new
function in `library/` works everywhere at once, eagerly and under `jit`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from narrowcast.errors import OperandTypeError, UnsupportedError
from narrowcast.formats import DType
from narrowcast.ir import Shape

if TYPE_CHECKING:
    from narrowcast.trace.operation import Form

IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}
"""The library's function for each NumPy function, and for each method that has none."""

T = TypeVar("T", bound="Operand")
F = TypeVar("F", bound=Callable[..., Any])


def implements(*numpy_functions: object) -> Callable[[F], F]:
    def register(function: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def dispatch(function: Any, *args: Any, **kwargs: Any) -> Any:
    if function not in IMPLEMENTATIONS:
        raise UnsupportedError(f"np.{function.__name__} is not supported on narrowcast arrays")
    return IMPLEMENTATIONS[function](*args, **kwargs)


def _unary(function: object) -> Callable[[T], T]:
    return lambda self: dispatch(function, self)


def _binary(function: object) -> Callable[[T, Any], T]:
    return lambda self, other: dispatch(function, self, other)


def _reflected(function: object) -> Callable[[T, Any], T]:
    return lambda self, other: dispatch(function, other, self)


def _method(function: object) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch(function, self, *args, **kwargs)


class Operand:
    __slots__ = ()

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        """A `Format` for floats, else a NumPy dtype."""
        raise NotImplementedError

    @staticmethod
    def _apply(form: Form, operands: list[Any]) -> Any:
        """Perform a library operation: an `Array` runs it, and a `Tracer` records it."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise OperandTypeError("expected an array with an axis; one of rank 0 has no length")
        return self.shape[0]

    def __iter__(self: T) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            raise UnsupportedError(f"np.{ufunc.__name__}.{method} is not supported")
        return dispatch(ufunc, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(function, *args, **kwargs)

    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder), _reflected(np.remainder)
    __divmod__, __rdivmod__ = _binary(np.divmod), _reflected(np.divmod)
    __pow__, __rpow__ = _binary(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _binary(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift), _reflected(np.right_shift)
    __lt__, __gt__ = _binary(np.less), _binary(np.greater)
    __le__, __ge__ = _binary(np.less_equal), _binary(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __getitem__ = _binary(operator.getitem)

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else dispatch(np.equal, self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else dispatch(np.not_equal, self, other)

    astype, to_bits = _method(np.astype), _method("to_bits")
    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    max, min, all, any = _method(np.max), _method(np.min), _method(np.all), _method(np.any)
    ravel, flatten, squeeze = _method(np.ravel), _method(np.ravel), _method(np.squeeze)
    swapaxes, take, clip = _method(np.swapaxes), _method(np.take), _method(np.clip)
    dot, copy, round = _method(np.dot), _method(np.copy), _method(np.round)

    def __round__(self, ndigits: int = 0) -> Any:
        return dispatch(np.round, self, ndigits)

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
