"""Every primitive has a forward, a reverse and a batching rule, and they are right."""

import itertools

import numpy as np
import pytest
from transforms.autodiff.checks import (
    check_derivatives,
    check_second_derivatives,
    check_vmap,
    floats,
)

import narrowcast as nc
from narrowcast.formats import FLOAT64, INT64
from narrowcast.ir.primitives import ARITHMETIC, BITWISE, COMPARISONS, RULES
from narrowcast.ops.core import positions, primitive

COMBINES = ("add", "multiply", "minimum", "maximum")
generator = np.random.default_rng(0)


def reals(*shape):
    """Three examples of an operand."""
    return generator.uniform(0.25, 3, (3, *shape))


def signed(*shape):
    return reals(*shape) * generator.choice([-1, 1], (3, *shape))


def whole(*shape, low=-2, high=6):
    return generator.integers(low, high, (3, *shape))


def case(op, *operands, **attributes):
    return op, lambda *values: primitive(op, *values, **attributes), operands


def branching(flag, x, y):
    return nc.cond(flag, lambda: x * y, lambda: x / y + x)


def looping(start, rows, scale):
    return nc.scan(lambda carry, row: (carry * row + scale, carry * scale), start, rows)


CASES = [
    ("input", lambda x: x, (signed(2),)),
    ("const", lambda x: x * np.array([2.0, 3.0]), (signed(2),)),
    ("iota", lambda x: x * positions(2, start=3), (signed(2),)),
    ("call", np.tanh, (signed(2),)),
    ("result", np.modf, (signed(2),)),
    ("cond", branching, (np.array([True, False, True]), signed(2), signed(2))),
    ("loop", looping, (signed(2), signed(4, 2), signed())),
    *(
        case(op, *((reals if op == "sqrt" else signed)(2, 4) for _ in range(arity)))
        for op, (arity, _) in ARITHMETIC.items()
    ),
    *(case(op, *(whole(2, 4) for _ in range(arity))) for op, (arity, _) in BITWISE.items()),
    *(case(op, signed(4), signed(4)) for op in COMPARISONS),
    case("select", whole(2, 4) > 1, signed(2, 4), signed(2, 4)),
    case("cast", signed(4), dtype=FLOAT64, saturate=True),
    case("cast", signed(4), dtype=INT64),
    case("bitcast", signed(4), dtype=INT64),
    case("reshape", signed(2, 6), shape=(4, 3)),
    case("transpose", signed(2, 4, 5), axes=(1, 2, 0)),
    case("broadcast", signed(2, 1), shape=(5, 2, 4)),
    case("broadcast", signed(2, 1), shape=(2, 0)),
    case("slice", signed(4, 7, 5), ranges=(range(1, 3), range(6, 0, -2), range(3, 2, -1))),
    case("slice", signed(4), ranges=(range(2, 2),)),
    case("window", signed(2, 9, 2), axis=1, size=3, step=2, dilation=2),
    case("concat", signed(2, 1), signed(2, 0), signed(2, 4), axis=1),
    case("check_index", whole(4), size=6),
    *(case("take", signed(2, 4, 5), whole(2, 4), axis=axis) for axis in range(3)),
    case("take", signed(2, 4), whole(), axis=1),
    case("take", signed(2, 0), whole(4), axis=1),
    *(
        case("scatter", signed(4, 2), whole(9), signed(9, 2), combine=combine)
        for combine in ("set", *COMBINES)
    ),
    *(
        case("scatter", signed(4), whole(0), signed(0), combine=combine)
        for combine in ("set", *COMBINES)
    ),
    case("sort", whole(2, 5)),
    *(
        case(op, signed(2, 7), combine=combine, accumulator=FLOAT64)
        for op in ("reduce", "cumulative")
        for combine in COMBINES
    ),
    case("dot", signed(2, 4), signed(4, 5), accumulator=FLOAT64),
    case("dot", signed(2, 1, 4), signed(2, 4, 5), accumulator=FLOAT64),
]
each_case = pytest.mark.parametrize(
    ("op", "function", "operands"), CASES, ids=[op for op, *_ in CASES]
)


def test_every_primitive_has_a_case():
    assert {op for op, *_ in CASES} == set(RULES)


@each_case
def test_forward_and_reverse_rules(op, function, operands):
    """An integer operand comes from a float, so that each rule is reached by one that is active."""

    def of_floats(*values):
        typed = [
            x if operand.dtype == np.float64 else np.floor(x).astype(operand.dtype)
            for x, operand in zip(values, operands, strict=True)
        ]
        return floats(function(*typed))

    point = tuple(np.asarray(x[0] + 0.5 * (x.dtype != np.float64)) for x in operands)
    check_derivatives(of_floats, point)
    check_second_derivatives(of_floats, point)
    assert op == "input" or op in {
        node.op
        for node in nc.jit(function).trace(*(np.asarray(x[0]) for x in operands))[0].graph.nodes
    }


@each_case
def test_batching_rule(op, function, operands):
    def strong(*values):  # An example of rank 0 arrives as a NumPy scalar, which is weak.
        return function(*(x.astype(x.dtype) for x in values))

    for in_axes in itertools.product((0, None), repeat=len(operands)):
        if 0 in in_axes:
            check_vmap(strong, operands, in_axes)


@pytest.mark.parametrize("combine", ["minimum", "maximum"])
def test_ties_share_a_derivative(combine):
    ufunc, ones = getattr(np, combine), nc.asarray(np.ones(4), device="reference")

    def scattered(x):
        target = x[:1].copy()
        ufunc.at(target, np.zeros(3, int), x[1:])
        return target[0]

    def paired(x):
        return ufunc(ufunc(x[0], x[1]), ufunc(x[2], x[3]))

    for function in (ufunc.reduce, scattered, paired):
        assert nc.grad(function)(ones).tolist() == [0.25] * 4
