"""Sizes against Python's own integers: wherever the guards hold, they give the same numbers."""

import math
import operator
import random

import pytest

from narrowcast.ir.sizes import Scope, common_divisor, largest, length_of, part_of, smallest
from narrowcast.ir.sizes.reading import reader
from narrowcast.ir.sizes.scope import Dimension

OPERATIONS = [
    *[operator.add, operator.sub, operator.mul] * 2,
    *[operator.floordiv, operator.mod, min, max, largest, smallest],
    lambda a, b: abs(a) if a != b else -a,
    lambda a, b: a * b // b + (a >= b),
]


def traced(function, example):
    with Scope().opened() as scope:
        sizes = [scope.dimension(Dimension(at, 2, 40), x, 40) for at, x in enumerate(example)]
        return reader(scope, sizes, function(*sizes))


def computed(seed, *values):
    draw, values = random.Random(seed), [*values, 1, 3, -4, 12]
    for _ in range(8):
        try:
            values.append(draw.choice(OPERATIONS)(draw.choice(values), draw.choice(values)))
        except ZeroDivisionError:
            values.append(7)
    return values


def test_random_arithmetic():
    draw, served = random.Random(0), 0
    for seed in range(300):
        first, *others = [(draw.randint(2, 40), draw.randint(2, 40)) for _ in range(12)]
        read = traced(lambda *sizes, seed=seed: computed(seed, *sizes), first)
        assert read(first) == computed(seed, *first)
        for sizes in others:
            assert read(sizes) in (None, computed(seed, *sizes))
            served += read(sizes) is not None
        assert read((41, 5)) is None
    assert served > 1500


@pytest.mark.parametrize("step", [None, 2, -1, -3])
def test_slices(step):
    def described(size, bound, key):
        picked = part_of(size, slice(*(bound if x == "bound" else x for x in key), step))
        return [length_of(picked), picked[0], picked[-1]] if picked else []

    ends = [None, 0, 3, -2, -9, 11, "bound"]
    for key in ((start, stop) for start in ends for stop in ends):
        for example in [(4, 2), (10, 7), (20, 30)]:
            read = traced(lambda *sizes, key=key: described(*sizes, key), example)
            for size, bound in [example, *((n, m) for n in range(2, 24, 3) for m in (2, 9, 25))]:
                picked = range(size)[slice(*(bound if x == "bound" else x for x in key), step)]
                expected = [len(picked), picked[0], picked[-1]] if picked else []
                found = read((size, bound))
                assert found == expected or (found is None and (size, bound) != example)


def test_the_divisor_of_products_is_the_greatest_that_always_divides():
    read = traced(lambda m, n: [common_divisor(12 * m * (n + 1), 8 * m * m * (n + 1))], (5, 6))
    assert read((7, 9)) == [math.gcd(12 * 7 * 10, 8 * 49 * 10)]
