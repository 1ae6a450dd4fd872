"""Programs that reach every native instruction for a format, with every code as an operand."""

import numpy as np
from bits import all_codes, assert_same_bits, values_of

import narrowcast as nc


@np.errstate(all="ignore")
def conversions(fmt, random_count):
    """Every code and every tie with its neighbours, then random bits, which hold many NaNs."""
    codes = all_codes(fmt)
    values = np.unique(values_of(codes))
    values = values[np.isfinite(values)]
    beyond = 2 * values[-1] - values[-2]
    values = np.concatenate([[-beyond], values, [beyond]])
    ties = values[:-1] / 2 + values[1:] / 2
    near = ties.astype("f4").view("u4")
    specials = np.array([0x7F800000, 0x7F800001, 0x7FFFFFFF, 0x7F7FFFFF, 0, 1], "u4")
    random = np.random.default_rng(0).integers(0, 2**32, random_count, "u4")
    singles = np.concatenate([near - 1, near, near + 1, specials, specials + 2**31, random])
    doubles = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, 2 * ties)])
    doubles = np.append(doubles, [np.nan, -np.inf, 1e300, -1e-300])

    def function(codes, singles, doubles, integers):
        rounded = singles.astype(fmt)
        return (
            *(codes.astype("f32"), codes.astype("f64"), -codes, rounded, rounded.astype("tf32")),
            *(nc.cast(singles, fmt, saturate=True), nc.cast(doubles, fmt, saturate=True)),
            *(
                doubles.astype(fmt),
                integers.astype(fmt),
                (integers.astype("int32") * 257).astype(fmt),
            ),
        )

    return function, codes, singles.view("f4"), doubles, np.arange(2**16).astype("i2")


def arithmetic(fmt):
    """Every pair of 8-bit codes. Of 16-bit codes, each with one of its own size and one of any."""
    bits, generator = nc.finfo(fmt).bits, np.random.default_rng(0)
    first = np.tile(np.arange(2**16), bits // 8)
    if bits == 8:
        second = first >> 8
    else:
        second = first ^ generator.integers(0, 2**16, first.size)
        second[: 2**16] = first[: 2**16] ^ (second[: 2**16] & 0x81FF)
    a, b, c = (
        nc.from_bits(x % 2**bits, fmt) for x in (first, second, generator.permutation(first))
    )

    def function(a, b, c):
        product = a * b
        return (
            *(a + b, a - b, product, a / b, np.sqrt(a), product + c, np.maximum(product, c) - a),
            *(nc.fma(a, b, c), nc.fma(a, b, -product), nc.fma(a, 1.5, b), product.astype("tf32")),
            nc.sum(c.reshape(-1, 4), 1, accumulate=fmt),
        )

    return function, a, b, c


def interpreted(function, *arguments):
    return nc.jit(function, device="reference")(*arguments)


def assert_all_same(results, expected):
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_same_bits(actual, wanted, f"in result {number}")
