"""Every input of every function of one argument, in formats of up to 16 bits, against MPFR."""

import contextlib
import random
from functools import cache

import numpy as np
import oracle
import pytest
from bits import all_codes, assert_same_bits, values_of
from elementary_oracle import UNARY, correctly_rounded, exact, subject

import narrowcast as nc
from narrowcast import Format
from narrowcast.formats.format import FORMAT_OF_DTYPE, SPECIALS
from narrowcast.formats.names import as_format
from narrowcast.trace import lift

BYTE_FORMATS = [fmt for fmt in FORMAT_OF_DTYPE.values() if fmt.bits <= 8]
BYTE_FORMATS += map(as_format, ["binary8p4se", "binary8p1sf", "binary8p3ue"])

every_value = cache(oracle.values)


def check_every_code(name, fmt):
    """Both ways to evaluate: a short array is computed, and a long one may use a table."""
    codes = all_codes(fmt)
    expected = correctly_rounded(name, fmt, every_value(fmt))
    short, long = nc.jit(lambda x: (subject(name)(x[1:]), subject(name)(x)))(codes)
    assert short.dtype == long.dtype == fmt
    assert_same_bits(long, expected, f"{name} in {fmt}")
    assert_same_bits(short, expected[1:], f"{name} in {fmt}, on a short array")


def random_format(seed, most_bits):
    """Any fields. Half the time, the bias is anything that keeps the values in float64."""
    draw = random.Random(seed)
    while True:
        signed, exponent_bits = draw.random() < 0.8, draw.randint(1, min(11, most_bits - 1))
        near = 2 ** (exponent_bits - 1) + draw.randint(-12, 12)
        with contextlib.suppress(nc.Error):
            return Format(
                exponent_bits,
                draw.randint(0, most_bits - exponent_bits - signed),
                bias=draw.choice([None, near, near, draw.randint(-1023, 1075)]),
                signed=signed,
                specials=draw.choice(SPECIALS),
                subnormals=draw.random() < 0.8,
            )


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("fmt", ["bf16", "f16"])
def test_all_65536_inputs(name, fmt):
    check_every_code(name, as_format(fmt))


@pytest.mark.parametrize("fmt", BYTE_FORMATS, ids=str)
def test_every_code_of_the_small_formats(fmt):
    results = nc.jit(lambda x: [subject(name)(x) for name in UNARY])(all_codes(fmt))
    for name, result in zip(UNARY, results, strict=True):
        assert_same_bits(result, correctly_rounded(name, fmt, every_value(fmt)), name)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.thorough
def test_random_formats(seed):
    for name in UNARY:
        check_every_code(name, random_format(seed, most_bits=11))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 160))
def test_many_random_formats(seed):
    for name in UNARY:
        check_every_code(name, random_format(seed, most_bits=16))


@pytest.mark.parametrize(
    ("fmt", "names"),
    [
        # A step of 2 or 4 makes ties of exp(0), log10(1000), log2(8) and cbrt(216).
        (Format(1, 10, bias=-10, specials="finite"), ["exp", "cosh", "log10", "log2", "tanh"]),
        (Format(1, 8, bias=-9, specials="finite"), ["log10", "log2", "cbrt"]),
        # 1/2 + x/4 is a tie, which only the cubic term of the sigmoid breaks, 2**-50 away.
        (Format(1, 15, bias=2, signed=False, specials="finite"), ["sigmoid"]),
        # The results are float64 subnormals, with one bit to spare.
        (Format(11, 4, bias=1070), ["erf", "exp2", "expm1", "arctanh"]),
        (Format(11, 0, bias=1074, specials="fn"), ["exp", "sigmoid", "sin", "tan", "log"]),
    ],
    ids=str,
)
def test_awkward_formats(fmt, names):
    for name in names:
        check_every_code(name, fmt)


@pytest.mark.parametrize("name", ["exp", "exp2", "sigmoid"])
def test_results_among_the_subnormals_of_float64_are_rounded_once(name):
    fmt = Format(11, 20, bias=1054)
    x = nc.asarray(np.linspace(-1076, -1066, 2000) * (1 if name == "exp2" else np.log(2)), fmt)
    assert_same_bits(subject(name)(x), correctly_rounded(name, fmt, values_of(x)))


def test_erf_of_a_tiny_value(device):
    x = nc.asarray(1e-7, "bf16")
    expected = correctly_rounded("erf", x.dtype, values_of(x).reshape(1))[0]
    assert expected == pytest.approx(1.13e-7, rel=0.005)
    assert_same_bits(nc.jit(lambda x: subject("erf")(x), device=device)(x), expected)
    folded = nc.jit(lambda: subject("erf")(lift(x)), device=device)
    assert_same_bits(folded(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY)
def test_float64_settles_every_tie_of_every_16_bit_format(name):
    """All inputs of up to 16 significant bits, at every exponent, so all such formats at once.

    A midpoint has at most 17 significant bits. Where the float64 result is within 8 ulp of such a
    number, it must be on the same side of it as the true result.
    """
    significands = np.arange(2.0**15, 2.0**16)
    significands = np.concatenate([significands, -significands])
    function = nc.jit(lambda x: subject(name)(x))
    for exponent in range(-1074, 1024):
        x = np.ldexp(significands, exponent - 15)
        y = np.asarray(function(x))
        nearest_bits = (y.view(np.int64) + 2**35) & -(2**36)
        midpoint = nearest_bits.view(np.float64)
        close = (np.abs(y.view(np.int64) - nearest_bits) <= 8) & np.isfinite(y)
        close &= (np.abs(y) >= 2.0**-1022) & (midpoint != x)  # An input is not a midpoint.
        x, y, midpoint = x[close], y[close], midpoint[close]
        # A power of two is a midpoint only if twice it is the format's step, and then goes to 0.
        is_power = np.abs(np.frexp(midpoint)[0]) == 0.5
        with np.errstate(over="ignore"):
            steps = x / midpoint / 2
        harmless = is_power & ((np.abs(steps) < 1) | (steps != np.floor(steps)))
        if name in ("tanh", "erf", "sigmoid", "expm1"):  # They approach 1 from inside.
            harmless |= (np.abs(midpoint) == 1) & (np.abs(y) <= 1)
        for argument, result, tie in np.transpose([x, y, midpoint])[~harmless].tolist():
            truth = exact(name, argument)
            assert (result < tie, result > tie) == (truth < tie, truth > tie), argument.hex()
