"""Functions of sizes that leave no guard, where Python's own would. Each takes plain ones too."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from narrowcast.ir.sizes import polynomials
from narrowcast.ir.sizes.ranges import SizedRange
from narrowcast.ir.sizes.scope import polynomial_of, sizes_among
from narrowcast.ir.sizes.size import Size


def example(size: Any) -> int:
    """For a choice that is right at any size, and only best at this one."""
    return size.example if type(size) is Size else size


def examples(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(example, sizes))


def typical(size: Any) -> int:
    """The size to tune for: the top of its range. No bit may depend on it."""
    return size.scope.top(size) if type(size) is Size else size


def has_sizes(value: object) -> bool:
    """Whether a number or a range varies, or any among nested tuples of them."""
    if isinstance(value, tuple):
        return any(map(has_sizes, value))
    return type(value) is Size or type(value) is SizedRange


def derived(function: Callable[..., int], *arguments: Any) -> Any:
    """`function(*arguments)`, which is pure. It gets plain numbers, and so may branch freely."""
    if sizes := sizes_among(arguments):
        scope = sizes[0].scope
        own = tuple(scope.own(x) if type(x) is Size else x for x in arguments)
        return scope.derive(function, own)
    return function(*arguments)


def largest(*sizes: int) -> int:
    return _extreme(max, sizes)


def smallest(*sizes: int) -> int:
    return _extreme(min, sizes)


def _extreme(choose: Callable[..., int], sizes: tuple[Any, ...]) -> int:
    distinct: list[Any] = list({id(x): x for x in sizes if type(x) is Size}.values())
    if plain := [x for x in sizes if type(x) is not Size]:
        distinct.append(choose(plain))
    return reduce(partial(_either, choose), distinct)  # type: ignore[no-any-return]


def _either(choose: Callable[..., int], a: Any, b: Any) -> Any:
    excess = a - b if choose is max else b - a
    if type(excess) is not Size:
        return a if excess >= 0 else b
    if excess.scope.always(operator.ge, excess):
        return a
    return b if excess.scope.always(operator.le, excess) else derived(choose, a, b)


def common_divisor(first: int, *others: int) -> int:
    """Of positive numbers. For plain ones it is the greatest."""
    return reduce(_common_divisor, others, first)


def _common_divisor(a: Any, b: Any) -> Any:
    if not (sizes := sizes_among((a, b))):
        return math.gcd(a, b)
    scope = sizes[0].scope
    factor = polynomials.common_factor(polynomial_of(scope.own(a)), polynomial_of(scope.own(b)))
    return abs(scope.size(factor))
