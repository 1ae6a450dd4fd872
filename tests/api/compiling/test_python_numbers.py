"""Python's operators on traced Python numbers give Python's value, or an error."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from api.compiling.ways import WAYS, compiled, counted

import narrowcast as nc

INTEGERS = [False, True, 0, 1, -1, 2, -7, 63, 64, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
SEEDS = [2**63, 2**64 - 1]
BINARY = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt eq"


def in_python(function, *numbers):
    """Python's value, or None where an integer of 64 bits cannot stand for it."""
    if function in (operator.pow, operator.lshift) and numbers[1] > 64 and abs(numbers[0]) > 0:
        is_unit = function is operator.pow and abs(numbers[0]) == 1
        return function(*numbers) if is_unit else None
    if function is operator.pow and numbers[1] < 0:
        return None
    try:
        value = function(*numbers)
    except (ZeroDivisionError, ValueError, OverflowError):
        return None
    return value if isinstance(value, float) or -(2**63) <= value < 2**64 else None


def traced_bools(function, device="cpu"):
    """`jit(function)`, where a bool is the result of a comparison, and so is traced too."""

    def compared(pairs):
        return function(*(n != 0 if is_bool else n for n, is_bool in pairs))

    run = nc.jit(compared, device=device)
    return lambda *numbers: run([(n + 0, isinstance(n, bool)) for n in numbers])


def check(function, numbers, run):
    expected = in_python(function, *numbers)
    try:
        actual = run(*numbers).item()
    except nc.Error:
        assert expected is None or max(expected, *numbers) >= 2**63, numbers
        return
    assert type(actual) is type(expected), numbers
    assert abs(actual - expected) <= (type(actual) is float) * abs(expected) * 1e-15, numbers


@pytest.mark.parametrize("name", BINARY.split())
def test_every_binary_operator_at_the_edges(name):
    function = getattr(operator, name)
    run = traced_bools(function)
    for numbers in itertools.product(INTEGERS + SEEDS, repeat=2):
        check(function, numbers, run)


@pytest.mark.parametrize("function", [operator.neg, operator.pos, abs, round, operator.invert])
def test_every_unary_operator_at_the_edges(function, device):
    run = traced_bools(function, device)
    for number in INTEGERS[2 * (function is operator.invert) :] + SEEDS:
        check(function, [number], run)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("expression", "n"),
    [
        ("10**-n", 3),
        ("n**-2", 3),
        ("2**n", 62),
        ("(n > 0) + (n > 1)", 3),
        ("(n > 0) - (n < 0)", -3),
        ("sum(divmod(n, -4))", 7),
        ("round(n / 2) << 1", 5),
        ("(n + 1) % 1000 - 999", 2**63 + 5),
        ("round(n, 1)", 0.35),
        ("np.round(n, 1)", 0.35),
        ("round(n, 2)", 2.675),
        ("round(n, -1) + (round(n, 1) > 0) + (n > 0)", 25),
        ("np.add(n > 0, n > 1) * 1", 3),
        ("~np.less(n, 2) * 1", 3),
        ("(np.abs(n) * np.int8([100]))[0]", 3),
    ],
)
def test_pythons_value(expression, n, way):
    function = eval(f"lambda n: {expression}")
    assert compiled(way, function, "reference")(n).item() == function(n)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("expression", "n", "error", "remedy"),
    [
        ("2**n", 64, OverflowError, r"2\.0 \*\* n"),
        ("n * n * 1.0", 2**32, OverflowError, "static_argnames"),
        ("n % 2**64", 3, OverflowError, "np.uint64"),
        ("round(n, -1)", 2**63 - 1, OverflowError, "static_argnames"),
        ("round(n, -19)", 2**64 - 1, OverflowError, "static_argnames"),
        ("10**n", -3, ValueError, r"10\.0 \*\* n"),
        ("10**-n", -3, ValueError, r"10\.0 \*\* -n"),
        ("1.0 / n", 0, ZeroDivisionError, "other than 0"),
        ("~(n > 0)", 1, TypeError, "np.logical_not"),
        ("np.int8([1]) + (n + 1)", 127, OverflowError, "int8 holds"),
        ("np.uint8([1]) + n", -1, OverflowError, "uint8 holds"),
    ],
)
def test_an_error_that_says_what_to_write(expression, n, error, remedy, way):
    with pytest.raises(error, match=f"<string>:1: .*{remedy}") as caught:
        compiled(way, eval(f"lambda n: {expression}"), "reference")(n)
    assert isinstance(caught.value, nc.Error)


@pytest.mark.parametrize("places", [-22, -3, -1, 0, 1, 2, 7, 15, 22])
def test_rounding_to_places(places, device):
    generator, run = random.Random(places), nc.jit(lambda x: round(x, places), device=device)
    counts = [generator.getrandbits(bits) for bits in range(1, 58) for _ in range(2)]
    ties = [float(f"{sign}{count}.5e{-places}") for count in [0, *counts] for sign in "+-"]
    beside = [math.nextafter(x, toward) for x in ties[::3] for toward in (-math.inf, math.inf)]
    for x in [*ties, *beside, -0.0, 5e-324, 1e308, math.inf, math.nan]:
        assert repr(run(x).item()) == repr(round(x, places)), x
    for n in [0, 15, -25, 1500, 2500, 2**62 + 1, -(2**62), 10**19 + 5]:
        assert repr(run(n).item()) == repr(round(n, places)), n


def test_rounding_to_places_has_no_slope():
    assert nc.grad(lambda x: x * round(x, 1))(0.35).item() == 0.3


@pytest.mark.parametrize("way", ["inner jit", "narrow", "cond", "grad"])
def test_a_python_number_comes_out_as_one(way):
    is_positive = WAYS[way](lambda n: n > 0)
    assert nc.jit(lambda n: is_positive(n) + is_positive(n))(3).item() == 2


@pytest.mark.parametrize("lower", [0, np.int8(0)])
def test_the_index_of_a_loop_is_a_python_integer(lower, device):
    def series(lower, upper):
        return nc.fori_loop(lower, upper, lambda i, s: s + 2**-i + i * 100, 0)

    expected = sum(2**-i + i * 100 for i in range(5))
    assert series(lower, 5).item() == nc.jit(series, device=device)(lower, 5).item() == expected
    with pytest.raises(OverflowError):
        nc.fori_loop(1, 30, lambda i, product: product * i, 1)


def test_an_argument_of_over_64_bits_is_not_traced():
    run = nc.jit(lambda n: (n + 1) % 7)
    assert [run(2**k).item() for k in (70, 71, 70)] == [(2**k + 1) % 7 for k in (70, 71, 70)]


def test_code_that_does_not_run_raises_nothing():
    def inverse(n):
        return nc.cond(n != 0, lambda: 12 // n, lambda: 0)

    def of_row(flag):
        return nc.cond(flag, lambda n: 12 // n, lambda n: n, 0)

    assert [nc.jit(inverse)(n).item() for n in (0, 4)] == [0, 3]
    assert nc.vmap(of_row)(np.array([False, False])).tolist() == [0, 0]


def test_a_step_counter_and_a_seed_compile_nothing_new():
    def step(w, i, seed):
        rate = 0.1 * np.minimum(i + 1, 4) / (1 + i // 2) * 2**-i
        return nc.cast(w.astype("f32") * rate, "bf16", rounding="stochastic", seed=seed * 31 + i)

    run, traces = counted(step)
    w = nc.asarray([1, 2], "bf16")
    for i in range(6):
        assert run(w, i, 1000 * i).tolist() == step(w, i, 1000 * i).tolist()
    assert len(traces) == 1


def test_a_float_that_numpy_makes_of_numbers_widens_nothing():
    scaled = nc.jit(lambda x, n: x * (0.5 * np.minimum(n, 4)))(nc.asarray([1], "bf16"), 9)
    assert (scaled.dtype, scaled.item()) == ("bf16", 2)
