"""Polynomials with integer coefficients, in numbered variables.

No coefficient is zero and each monomial is sorted, so equal polynomials are equal dicts.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import and_

Monomial = tuple[int, ...]
"""Its variables in ascending order, each as often as its power."""

Polynomial = dict[Monomial, int]


def number(value: int) -> Polynomial:
    return {(): int(value)} if value else {}


def add(a: Polynomial, b: Polynomial, times: int = 1) -> Polynomial:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + times * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for left, times in a.items():
        product = add(product, {tuple(sorted(left + right)): x for right, x in b.items()}, times)
    return product


def divide_exactly(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """The quotient, if nothing remains. `b` is not zero."""
    quotient: Polynomial = {}
    divisor = _leading(b)
    while a:
        leading = _leading(a)
        times, rest = divmod(a[leading], b[divisor])
        monomial = tuple(sorted((Counter(leading) - Counter(divisor)).elements()))
        if rest or len(monomial) + len(divisor) != len(leading):
            return None
        quotient[monomial] = times
        a = add(a, multiply({monomial: times}, b), -1)
    return quotient


def common_factor(a: Polynomial, b: Polynomial) -> Polynomial:
    """A divisor of both, which is the greatest for the products that shapes are made of."""
    factor = _monomial_factor([*a.items(), *b.items()])
    first, second = (divide_exactly(x, _monomial_factor(list(x.items()))) or {} for x in (a, b))
    for candidate, other in ((first, second), (second, first)):
        if divide_exactly(other, candidate):
            return multiply(factor, candidate)
    return factor


def value_at(polynomial: Polynomial, point: Sequence[int]) -> int:
    terms = polynomial.items()
    return sum(times * math.prod(map(point.__getitem__, monomial)) for monomial, times in terms)


def _leading(polynomial: Polynomial) -> Monomial:
    return max(polynomial, key=lambda monomial: (len(monomial), monomial))


def _monomial_factor(terms: list[tuple[Monomial, int]]) -> Polynomial:
    shared = reduce(and_, (Counter(monomial) for monomial, _ in terms))
    return {tuple(sorted(shared.elements())): math.gcd(*(times for _, times in terms))}
