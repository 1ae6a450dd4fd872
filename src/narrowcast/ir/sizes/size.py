"""`Size`: an integer that a program is general in.

It answers every question as its example does. An answer that another value might not give is
recorded in its scope as a guard, and whatever needs the number itself fixes it at the example.
It is no subclass of `int`, since code in C would then read the example and leave no guard.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.ir.sizes.polynomials import Polynomial
from narrowcast.support import package

if TYPE_CHECKING:
    from narrowcast.ir.sizes.scope import Scope

Binary = Callable[[Any, Any], Any]


def _arithmetic(function: Binary, *, reflected: bool = False) -> Binary:
    def method(self: Size, other: Any) -> Any:
        scope = self.scope
        if scope.is_open and issubclass(type(other), _WHOLE):
            a, b = (scope.own(other), self) if reflected else (self, scope.own(other))
            return scope.combine(function, a, b)
        return function(other, int(self)) if reflected else function(int(self), other)

    return method


def _comparison(function: Binary) -> Binary:
    def method(self: Size, other: Any) -> Any:
        if issubclass(type(other), _WHOLE):
            return self.scope.decide(function, self, self.scope.own(other))
        if other is None or type(other) in (str, tuple, list):  # No value would equal these.
            return NotImplemented
        return function(int(self), other)

    return method


def _on_the_number(function: Callable[..., Any], *, reflected: bool = False) -> Any:
    def method(self: Size, *others: Any) -> Any:
        return function(*others, int(self)) if reflected else function(int(self), *others)

    return method


def _both_ways(define: Callable[..., Any], function: Binary) -> tuple[Any, Any]:
    return define(function), define(function, reflected=True)


class Size:
    """Only a `Scope` makes one, and one for each polynomial. After the scope, it is its example."""

    __slots__ = ("example", "number", "polynomial", "scope")

    def __init__(self, scope: Scope, number: int, polynomial: Polynomial, example: int) -> None:
        self.scope, self.number, self.polynomial, self.example = scope, number, polynomial, example

    __add__, __radd__ = _both_ways(_arithmetic, operator.add)
    __sub__, __rsub__ = _both_ways(_arithmetic, operator.sub)
    __mul__, __rmul__ = _both_ways(_arithmetic, operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(_arithmetic, operator.floordiv)
    __mod__, __rmod__ = _both_ways(_arithmetic, operator.mod)
    __divmod__, __rdivmod__ = _both_ways(_arithmetic, divmod)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    __truediv__, __rtruediv__ = _both_ways(_on_the_number, operator.truediv)
    __pow__, __rpow__ = _both_ways(_on_the_number, pow)
    __lshift__, __rlshift__ = _both_ways(_on_the_number, operator.lshift)
    __rshift__, __rrshift__ = _both_ways(_on_the_number, operator.rshift)
    __and__, __rand__ = _both_ways(_on_the_number, operator.and_)
    __or__, __ror__ = _both_ways(_on_the_number, operator.or_)
    __xor__, __rxor__ = _both_ways(_on_the_number, operator.xor)
    __float__, __complex__ = _on_the_number(float), _on_the_number(complex)
    __invert__, __round__ = _on_the_number(operator.invert), _on_the_number(round)

    def __index__(self) -> int:
        self.scope.decide(operator.eq, self, self.example)
        return self.example

    __int__ = __trunc__ = __floor__ = __ceil__ = __index__

    def __bool__(self) -> bool:
        return self.scope.decide(operator.ne, self, 0)

    def __pos__(self) -> Size:
        return self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return int

    def __getattr__(self, name: str) -> Any:
        return getattr(int(self) if hasattr(int, name) else 0, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    # The library only prints a size in a message, and only hashes one to find what equals it,
    # which `__eq__` then guards. Other code may do anything with the text, or with a miss.

    def __hash__(self) -> int:
        return hash(self._seen_from(sys._getframe(1)))

    def __repr__(self) -> str:
        return repr(self._seen_from(sys._getframe(1)))

    def __format__(self, spec: str) -> str:
        return format(self._seen_from(sys._getframe(1)), spec)

    def _seen_from(self, frame: FrameType) -> int:
        while frame.f_code.co_name in ("__hash__", "__repr__", "__str__") and frame.f_back:
            frame = frame.f_back  # A container's method, which acts for its caller.
        return self.example if frame.f_code.co_filename.startswith(package.PREFIX) else int(self)

    # NumPy gives a Python integer its partner's type, so it must be handed a real one.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_fixed(args), **_fixed(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_fixed(args), **_fixed(kwargs))


_WHOLE = (int, Size)


def _fixed(value: Any) -> Any:
    if type(value) is dict:
        return {name: _fixed(item) for name, item in value.items()}
    if issubclass(type(value), tuple | list):
        return (list if type(value) is list else tuple)(map(_fixed, value))
    return int(value) if type(value) is Size else value
