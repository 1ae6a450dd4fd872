"""`Scope`: the dimensions that one program is general in, and the guards found on the way.

A size is a polynomial in variables. A variable is a dimension, or a function of other sizes that no
polynomial expresses, such as a rounded quotient. Invariant: wherever every guard holds, the code
that ran in the scope would have taken the same path, and made the same sizes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from narrowcast.ir.sizes import polynomials
from narrowcast.ir.sizes.polynomials import Polynomial
from narrowcast.ir.sizes.size import Binary, Size

F = TypeVar("F", bound=Callable[..., Any])

_active: ContextVar[Scope | None] = ContextVar("sizes", default=None)
active_scope = _active.get

OPPOSITES: dict[Binary, Binary] = {
    operator.eq: operator.ne,
    operator.lt: operator.ge,
    operator.le: operator.gt,
}
OPPOSITES |= {second: first for first, second in OPPOSITES.items()}


class Dimension(NamedTuple):
    position: int
    """Where it is among the numbers that describe a call."""
    lowest: int
    highest: int


class Derived(NamedTuple):
    function: Callable[..., int]
    arguments: tuple[Any, ...]


class Scope:
    def __init__(self) -> None:
        self.is_open = False
        self.is_guarding = True
        self.variables: list[Dimension | Derived] = []
        self.guards: dict[tuple[Binary, int], Size] = {}
        """In the order found: how each of these sizes, known by its number, compares with zero."""
        self.caches: dict[object, dict[Hashable, Any]] = {}
        self._examples: list[int] = []
        self._tops: list[int] = []
        self._dimensions: list[Size] = []
        self._sizes: dict[Hashable, Size] = {}
        self._known: dict[Hashable, Any] = {}

    @contextmanager
    def opened(self) -> Iterator[Scope]:
        token, self.is_open = _active.set(self), True
        try:
            yield self
        finally:
            self.is_open = False
            _active.reset(token)
            for cache in (self.caches, self._sizes, self._known):
                cache.clear()

    def dimension(self, dimension: Dimension, example: int, top: int) -> int:
        """A new size. Tuning takes it to be `top`."""
        self._dimensions.append(size := self._variable(dimension, example, top))
        return cast("int", size)

    def fix_all(self) -> None:
        for size in self._dimensions:
            int(size)

    def own(self, value: Any) -> Any:
        """An operand for this scope's sizes. One from another scope is fixed there."""
        return value if type(value) is Size and value.scope is self else int(value)

    def combine(self, function: Binary, a: Any, b: Any) -> Any:
        key = (function, _name(a), _name(b))
        if key not in self._known:
            self._known[key] = self._combined(function, a, b)
        return self._known[key]

    def decide(self, relation: Binary, a: Size, b: Any) -> bool:
        """How two sizes compare in the example, which from now on is how they must."""
        answer: bool = relation(a.example, b.example if type(b) is Size else b)
        if self.is_open and self.is_guarding:
            holds = relation if answer else OPPOSITES[relation]
            key = (holds, _name(a), _name(b))
            if key not in self._known:
                self._known[key] = difference = self.combine(operator.sub, a, b)
                if type(difference) is Size and not self.always(holds, difference):
                    self.guards[holds, difference.number] = difference
        return answer

    def always(self, relation: Binary, size: Size) -> bool:
        """Whether the dimensions' ranges alone show that `size` compares so with zero."""
        low = high = 0
        for monomial, times in size.polynomial.items():
            ranges = [x for at in monomial if isinstance(x := self.variables[at], Dimension)]
            if len(ranges) < len(monomial) or any(x.lowest < 0 for x in ranges):
                return False
            least, most = math.prod(x.lowest for x in ranges), math.prod(x.highest for x in ranges)
            low += times * (least if times > 0 else most)
            high += times * (most if times > 0 else least)
        if relation is operator.ne:
            return low > 0 or high < 0
        return bool(relation(low, 0) and relation(high, 0))

    def derive(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> Size:
        """A pure function of sizes and of other hashable values, called anew for each shape."""
        key = (function, tuple(map(_name, arguments)))
        if key not in self._known:
            top = example = function(*(x.example if type(x) is Size else x for x in arguments))
            tops = [self.top(x) if type(x) is Size else x for x in arguments]
            if all(top for top, x in zip(tops, arguments, strict=True) if type(x) is Size):
                top = function(*tops)
            self._known[key] = self._variable(Derived(function, arguments), example, top)
        return cast("Size", self._known[key])

    def top(self, size: Size) -> int:
        """Its value when each dimension is at the top of its range, if that is no smaller."""
        top = polynomials.value_at(size.polynomial, self._tops)
        return top if top * size.example > 0 and abs(top) > abs(size.example) else size.example

    def size(self, polynomial: Polynomial) -> Any:
        """A plain integer, if it has no variable."""
        if not any(polynomial):
            return polynomial.get((), 0)
        key = frozenset(polynomial.items())
        if key not in self._sizes:
            example = polynomials.value_at(polynomial, self._examples)
            self._sizes[key] = Size(self, len(self._sizes), polynomial, example)
        return self._sizes[key]

    def _variable(self, variable: Dimension | Derived, example: int, top: int) -> Size:
        self.variables.append(variable)
        self._examples.append(example)
        self._tops.append(top)
        return cast("Size", self.size({(len(self.variables) - 1,): 1}))

    def _combined(self, function: Binary, a: Any, b: Any) -> Any:
        first, second = polynomial_of(a), polynomial_of(b)
        if function is operator.add or function is operator.sub:
            return self.size(polynomials.add(first, second, 1 if function is operator.add else -1))
        if function is operator.mul:
            return self.size(polynomials.multiply(first, second))
        quotient = self._quotient(a, b)
        if function is operator.floordiv:
            return quotient
        return a - quotient * b if function is operator.mod else (quotient, a - quotient * b)

    def _quotient(self, a: Any, b: Any) -> Any:
        with self.guarding(True):  # The quotient is remembered, so its guard must be too.
            if not b:
                raise ZeroDivisionError("integer division or modulo by zero")
        dividend = polynomial_of(a)
        if (exact := polynomials.divide_exactly(dividend, polynomial_of(b))) is not None:
            return self.size(exact)
        if type(b) is int and not any(times % b for x, times in dividend.items() if x):
            return self.size({x: times // b for x, times in dividend.items() if times // b})
        return self.derive(operator.floordiv, (a, b))

    @contextmanager
    def guarding(self, is_guarding: bool) -> Iterator[None]:
        before, self.is_guarding = self.is_guarding, is_guarding
        try:
            yield
        finally:
            self.is_guarding = before


def polynomial_of(value: Any) -> Polynomial:
    return value.polynomial if type(value) is Size else polynomials.number(value)


def _name(value: Any) -> Any:
    """A key for an operand, with which no comparison leaves a guard."""
    return (Size, value.number) if type(value) is Size else value


def fix_all() -> None:
    """Make the program that is being traced hold for the example's sizes alone."""
    if scope := _active.get():
        scope.fix_all()


@contextmanager
def unguarded() -> Iterator[None]:
    """Here sizes are their examples. What is learned may be used only after `fix_all`."""
    with (_active.get() or Scope()).guarding(False):
        yield


def scoped_cache(capacity: int) -> Callable[[F], F]:
    """`lru_cache`, for a function of sizes. Within a scope, it remembers only what it did there.

    A hit would not record the guards again, and a size must not outlive its scope.
    """

    def decorate(function: F) -> F:
        shared = functools.lru_cache(capacity)(function)

        @functools.wraps(function)
        def cached(*arguments: Any) -> Any:
            if (scope := _active.get()) is None:
                return shared(*arguments)
            known = scope.caches.setdefault(cached, {})
            if (result := known.get(arguments)) is None:
                result = known[arguments] = function(*arguments)
            return result

        return cast("F", cached)

    return decorate


def sizes_among(values: Sequence[Any]) -> list[Size]:
    return [x for x in values if type(x) is Size and x.scope.is_open]
