"""Seeded random functions of arrays, Python numbers, literals and closures, against plain NumPy.

They use only operations that NumPy rounds correctly, so the bits must be the same.
"""

import random
import types

import numpy as np
import pytest
from api.compiling.ways import WAYS, compiled
from bits import assert_same_bits

GRAMMAR = {
    "whole": [
        *("({whole} + {whole})", "({whole} - {truth})", "({whole} * {whole})", "abs({whole})"),
        *("({whole} // {whole})", "({whole} % {whole})", "({whole} ** ({whole} % 40))"),
        *("({whole} << ({whole} & 31))", "({truth} + {truth})", "(-{truth})", "(~{whole})"),
    ],
    "real": ["({real} * {whole})", "({whole} / {whole})", "({real} - {real})", "(2**-abs(n) / 1)"],
    "truth": ["({whole} < {whole})", "({real} >= {whole})", "({truth} ^ {truth})"],
    "array": [
        *("({array} + {array})", "({array} * {real})", "({real} - {array})", "({array} * {truth})"),
        *("({array} + {whole} % 100)", "np.maximum({array}, {real})", "{array}.T", "{array}[::-1]"),
        *("np.where({mask}, {array}, {real})", "({array} / {array}[0])", "({array} * {mask})"),
    ],
    "mask": ["({array} == {real})", "({array} >= {real})", "({real} > {array})", "(~{mask})"],
}
LEAVES = {
    "whole": ["n", "m", "step", "state.count", "3", "-7"],
    "real": ["rate", "state.scales['a']", "helper()", "0.1", "0.7"],
    "truth": ["flag", "(n > 0)", "True"],
    "array": ["x", "x", "w", "state.layers[0]", "frozen"],
    "mask": ["(x == 0.1)", "(w >= 0.7)", "(x > rate)"],
}
VALUES = [0.1, 0.7, -0.7, 1.5, 3.0, 0.0]


def expression(generator, kind, depth):
    """Each integer is marked `whole`, which lets the plain run see one that is too large."""
    if not depth or generator.random() < 0.15:
        return generator.choice(LEAVES[kind])

    class Parts(dict):
        def __missing__(self, kind):
            return expression(generator, kind, depth - 1)

    text = generator.choice(GRAMMAR[kind]).format_map(Parts())
    return f"whole{text}" if kind == "whole" and text.startswith("(") else text


def world(generator, dtype):
    """The globals of a function, and the changes that may be made to them."""

    def array():
        return np.array(generator.choices(VALUES, k=9), dtype).reshape(3, 3)

    frozen = array().copy()
    frozen.flags.writeable = False
    state = types.SimpleNamespace(count=2, scales={"a": 0.7}, layers=[array()])
    names = {"np": np, "w": array(), "frozen": frozen, "state": state, "step": 1, "hidden": 0.1}
    names["helper"] = eval("lambda: hidden", names)
    changes = [
        lambda: names.update(step=generator.randint(-9, 9), hidden=generator.choice(VALUES)),
        lambda: names.update(w=array()),
        lambda: np.copyto(names["w"], array()),
        lambda: np.copyto(state.layers[0], array()),
        lambda: vars(state).update(count=state.count + 1, layers=[array()]),
        lambda: state.scales.update(a=generator.choice(VALUES)),
    ]
    return names, changes, array


def compare(seed, device):
    """Returns how many calls gave a result."""
    generator = random.Random(seed)
    dtype = generator.choice([np.float16, np.float32, np.float64])
    way = generator.choice([way for way in WAYS if way != "narrow" or dtype == np.float64])
    names, changes, array = world(generator, dtype)
    kind = generator.choice(["array", "array", "mask", "whole"])
    source = f"lambda x, n, m, rate, flag: {expression(generator, kind, 4)}"
    integers = []
    plain = eval(source.replace("whole(", "noted("), names)
    names["noted"] = lambda n: integers.append(n) or n
    run, results = compiled(way, eval(source.replace("whole(", "("), names), device), 0
    for _ in range(4):
        numbers = generator.randint(-4, 9), generator.randint(1, 70), generator.choice(VALUES)
        arguments = array(), *numbers, generator.random() < 0.5
        context = f"seed {seed}, under {way}: {source} of {arguments}"
        integers.clear()
        expected, actual = outcome(plain, arguments), outcome(run, arguments)
        is_too_large = any(not -(2**63) <= n < 2**63 for n in integers)
        if isinstance(actual, Exception):
            assert isinstance(expected, Exception) or is_too_large, f"{actual}: {context}"
        elif getattr(expected, "dtype", None) != np.dtype(object):
            assert not isinstance(expected, Exception), context
            assert actual.dtype == expected.dtype or (is_too_large and kind == "whole"), context
            assert_same_bits(actual + 0, expected + 0, context)  # NumPy's maximum may give -0.
            results += 1
        generator.choice(changes)()
    return results


def outcome(function, arguments):
    try:
        with np.errstate(all="ignore"):
            return np.asarray(function(*arguments))
    except (ZeroDivisionError, OverflowError) as error:
        return error


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("device", "seeds"),
    [
        ("reference", range(250)),
        ("cpu", range(250, 280)),
        pytest.param("reference", range(1000, 5000), marks=pytest.mark.slow),
    ],
)
@pytest.mark.thorough
def test_random_functions(device, seeds):
    assert sum(compare(seed, device) for seed in seeds) > 3 * len(seeds)
