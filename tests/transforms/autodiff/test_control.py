"""Compiled control flow against Python's own."""

import numpy as np
import pytest
from bits import assert_same_bits
from transforms.autodiff.checks import (
    check_derivatives,
    check_second_derivatives,
    check_vmap,
    leaves,
)

import narrowcast as nc
from narrowcast.trace.tree import flatten, unflatten

X, ROWS = np.random.default_rng(0).normal(size=(2, 5, 3))
X = X[0]


class python:
    """The same calls, as Python statements."""

    @staticmethod
    def cond(flag, if_true, if_false, *operands):
        return (if_true if flag else if_false)(*operands)

    @staticmethod
    def while_loop(test, body, value):
        while test(value):
            value = body(value)
        return value

    @staticmethod
    def fori_loop(lower, upper, body, value):
        for i in range(lower, upper):
            value = body(i, value)
        return value

    @staticmethod
    def scan(step, carry, xs=None, length=None, reverse=False):
        arrays, structure = flatten(xs)
        order = slice(None, None, -1 if reverse else 1)
        rows = []
        for i in range(len(arrays[0]) if arrays else length)[order]:
            carry, row = step(carry, unflatten((x[i] for x in arrays), structure))
            rows.append(flatten(row)[0])
        return carry, [np.stack(column) for column in zip(*rows[order], strict=True)]


def running(flow, x, rows):
    return flow.scan(lambda state, row: (state * row + x, state - row), x, rows)


def backward(flow, x, rows):
    return flow.scan(lambda state, row: (state / 2 + row, state * row), x, rows, reverse=True)


def scalars(flow, x, rows):
    return flow.scan(lambda state, row: (state * x[0] + row, state), x[1], rows.ravel())


def from_a_number(flow, x, rows):
    return flow.scan(lambda total, row: (total + row * x[0], None), 0, rows[:, 0])[0]


def nested_trees(flow, x, rows):
    def step(state, row):
        return {"b": state["a"] * row["u"], "a": state["b"] + row["v"][0]}, (None, [state["a"]])

    last, stacked = flow.scan(step, {"a": x, "b": -x}, {"u": rows, "v": (rows[::-1],)})
    return last["a"], last["b"], stacked


def swapping(flow, x, rows):
    return flow.fori_loop(0, 4, lambda _, state: (state[1], state[2], state[0]), (x, *rows[:2]))


def swapping_scalars(flow, x, rows):
    return flow.fori_loop(0, 7, lambda _, pair: (pair[1], pair[0] + pair[1]), (x[0], x[1]))


def aliasing(flow, x, rows):
    def step(state, _):
        new = state[0] * state[1]
        return (new, new, state[2], x), (new, new, state[2], x)

    return flow.scan(step, (x, x, x, rows[0]), length=3)


def reading_itself_reversed(flow, x, rows):
    return flow.fori_loop(0, 3, lambda _, square: square.T + square[::-1] / 2, rows[:3] * x)


def delayed(flow, x, rows):
    """`x` takes three trips to reach the first carried value, which starts as a constant."""
    zeros = np.zeros_like(x)
    return flow.fori_loop(0, 4, lambda _, s: (s[1], s[2] * s[2], x), (zeros, zeros, zeros))[0]


def indexing(flow, x, rows):
    return flow.fori_loop(-2, 5, lambda i, total: total + rows[i] * i * x[i % 3], x)


def writing(flow, x, rows):
    def step(i, table):
        table[i] = table[i - 1] * x + table[i]
        return table

    return flow.fori_loop(1, 5, step, rows.copy()), rows


def products(flow, x, rows):
    return flow.scan(lambda state, row: (np.tanh(rows[:3] @ state + row), state.sum()), x, rows)


def no_trips(flow, x, rows):
    return flow.fori_loop(3, 1, lambda _, value: value * rows[0], x)


def nested_loops(flow, x, rows):
    def outer(state, row):
        return flow.fori_loop(0, 3, lambda i, inner: inner * row[i] + state * x, state), state

    return flow.scan(outer, x, rows)


def branches(flow, x, rows):
    return [
        flow.cond(flag, lambda a, b: (a * b, rows), lambda a, b: (a, rows * b), x, rows[0])
        for flag in (x[0] > 0, x[0] < 0, True)
    ]


def branches_in_a_loop(flow, x, rows):
    def step(state, row):
        def otherwise():
            return flow.cond(row[1] > 0, lambda: state + x, lambda: row)

        return flow.cond(row[0] > 0, lambda: state * row, otherwise), state

    return flow.scan(step, x, rows)


def scalar_branches_in_a_loop(flow, x, rows):
    def step(state, value):
        return flow.cond(value > 0, lambda: state * value, lambda: state + x[0]), state

    return flow.scan(step, x[1], rows.ravel())


def a_loop_in_a_branch(flow, x, rows):
    return flow.cond(x[0] > 0, lambda: running(flow, x, rows)[0], lambda: indexing(flow, x, rows))


def until_large(flow, x, rows):
    return flow.while_loop(lambda value: abs(value).max() < 9, lambda value: value * 2 + x, rows)


def never(flow, x, rows):
    return flow.while_loop(lambda value: value[0] > 99, lambda value: value * rows[0], x)


def square_root(flow, x, rows):
    target = abs(x[0]) + 2

    def step(state):
        return state[0] + 1, (state[1] + target / state[1]) / 2

    return flow.while_loop(lambda state: abs(state[1] ** 2 - target) > 0.25, step, (0, target))


def triangle(flow, x, rows):
    def outer(i, total):
        return flow.fori_loop(0, i, lambda j, inner: inner + rows[i] * rows[j], total)

    return flow.fori_loop(0, 5, outer, x)


COUNTED = [
    *(running, backward, scalars, from_a_number, nested_trees, swapping, swapping_scalars),
    *(aliasing, reading_itself_reversed, delayed, indexing, writing, products, no_trips),
    *(nested_loops, branches, branches_in_a_loop, scalar_branches_in_a_loop, a_loop_in_a_branch),
]
PROGRAMS = [*COUNTED, until_large, never, square_root, triangle]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("fmt", ["bf16", pytest.param("f64", marks=pytest.mark.slow)])
def test_results_have_the_bits_of_python_statements(program, fmt, device):
    arguments = [nc.asarray(values, fmt, device="reference") for values in (X, ROWS)]
    with nc.math_mode("pedantic"):
        compiled = nc.jit(lambda *values: program(nc, *values), device=device)(*arguments)
        expected = program(python, *arguments)
    for got, wanted in zip(leaves(compiled), leaves(expected), strict=True):
        assert got.dtype == wanted.dtype
        assert_same_bits(got, wanted)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_derivatives(program, device):
    def function(x, rows):
        return program(nc, x, rows)

    check_derivatives(function, (X, ROWS), device, reverse=program in COUNTED)
    if program in COUNTED:
        check_second_derivatives(function, (X, ROWS), device)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_vmap(program, device):
    def function(x, rows):
        return program(nc, x, rows)

    batches = np.stack([X, -X * 9]), np.stack([ROWS, -ROWS / 9])
    for in_axes in [(0, 1), (None, 0), (1, None)]:
        check_vmap(function, batches, in_axes, device)
    check_derivatives(nc.vmap(function), batches, device, reverse=program in COUNTED)


@pytest.mark.parametrize("program", [scalars, products, writing, branches_in_a_loop, nested_loops])
def test_compiled_gradients(program):
    check_derivatives(lambda x, rows: program(nc, x, rows), (X, ROWS), "cpu", forward=False)


def test_a_scan_of_no_rows(device):
    x, rows = nc.asarray(X, device=device), nc.asarray(ROWS[:0], device=device)
    last, stacked = running(nc, x, rows)
    assert (last.tolist(), stacked.shape, last.device) == (X.tolist(), (0, 3), device)
    by_x, by_rows = nc.grad(lambda *values: running(nc, *values)[0].sum(), (0, 1))(x, rows)
    assert (by_x.tolist(), by_rows.shape) == ([1, 1, 1], (0, 3))


def test_traced_bounds_need_one_program(device):
    total = nc.jit(lambda a, b: nc.fori_loop(a, b, lambda i, total: total + i, 0), device=device)
    for bounds in [(0, 5), (-3, 2), (4, 4), (4, 1), (np.int8(120), np.int16(130))]:
        assert total(*bounds).item() == sum(range(*map(int, bounds)))


def test_numbers_take_the_type_that_they_meet(device):
    x = nc.asarray([1, 2], "bf16", device=device)
    assert nc.scan(lambda total, value: (total + value, None), 0, x)[0].dtype == x.dtype
    assert nc.cond(False, lambda value: value, lambda _: 0.1, x[0]).item() == 0.10009765625
    with pytest.raises(OverflowError, match=r"test_control.py:\d+.*300"):
        nc.scan(lambda _, value: (value, None), 300, x.astype(np.int8))


def test_the_branch_not_taken_does_not_run(device):
    def guarded(table, i):
        return nc.cond(i < len(table), lambda: table[i], lambda: -table[0])

    table = nc.asarray(X, device=device)
    assert nc.jit(guarded)(table, 9).item() == -X[0]
    assert nc.vmap(guarded, (None, 0))(table, np.array([1, 9])).tolist() == [X[1], -X[0]]
    assert nc.cond(False, lambda t: t[nc.asarray(9)], lambda t: t[0], table).item() == X[0]


def test_examples_that_have_stopped_do_not_run(device):
    def prefix_sum(table, start):
        return nc.fori_loop(start, len(table), lambda i, total: total + table[i], 0)

    def halvings(n):
        def count():  # From 0, this would never end.
            return nc.while_loop(lambda s: s[0] != 1, lambda s: (s[0] // 2, s[1] + 1), (n, 0))[1]

        return nc.cond(n > 0, count, lambda: -1)

    table = nc.asarray([1, 10, 100], device=device)
    assert nc.vmap(prefix_sum, (None, 0))(table, np.arange(5)).tolist() == [111, 110, 100, 0, 0]
    assert nc.vmap(halvings)(nc.asarray([8, 0, 1], device=device)).tolist() == [3, -1, 0]


def test_the_branch_not_taken_adds_no_nan_to_a_mapped_gradient(device):
    def root(w, x):
        return nc.cond(x > 0, lambda: w * np.sqrt(x), lambda: w * x)

    gradient = nc.grad(lambda w, x: nc.vmap(root, (None, 0))(w, x).sum(), (0, 1))
    by_w, by_x = gradient(nc.asarray(3.0, device=device), np.array([4.0, -1.0, 0.0]))
    assert (by_w.item(), by_x.tolist()) == (1, [0.75, 3, 3])


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
@pytest.mark.parametrize(
    "loop",
    [
        lambda t: nc.fori_loop(0, 9, lambda i, total: total + t[i], t[0]),
        lambda t: nc.while_loop(
            lambda s: s[1].max() < 99, lambda s: (s[0] + 1, t[s[0]]), (0, t[0])
        ),
        lambda t: nc.scan(
            lambda _, i: (None, nc.cond(i > 1, lambda: t[i], lambda: t[0])), None, np.arange(9)
        ),
        lambda t: nc.vmap(lambda n: nc.fori_loop(0, n, lambda i, _: t[i], t[0]))(np.array([2, 6])),
    ],
)
def test_a_bad_index_stops_a_loop(loop, shape, device):
    with pytest.raises(IndexError, match=r"index 5 is out of range.*test_control.py:\d+") as error:
        nc.jit(loop, device=device)(np.ones(shape))
    assert isinstance(error.value, nc.Error)


def compensated_sum(values):
    def step(state, value):
        total, lost = state
        corrected = value - lost
        new = total + corrected
        return (new, (new - total) - corrected), None

    return nc.scan(step, (0, 0), values)[0][0]


def test_a_million_steps_are_the_same_kernel_as_ten():
    values = np.random.default_rng(1).uniform(0, 0.01, 10**6).astype(np.float16)
    compiled = nc.jit(compensated_sum)
    few, many = (compiled.lower(values[:count]).llvm for count in (10, 10**6))
    assert few.split("@table.0 =")[0] == many.split("@table.0 =")[0]  # Sizes are in the tables.
    assert_same_bits(compiled(values), np.float16(values.sum(dtype=np.float64)))


def test_a_million_steps_have_a_gradient_program_as_small_as_ten():
    gradient = nc.jit(nc.grad(compensated_sum))
    few, many = (str(gradient.lower(np.ones(n, np.float32)).graph) for n in (10, 10**6))
    assert few.count("\n") == many.count("\n")
    assert np.all(np.asarray(gradient(np.ones(10**6, np.float32))) == 1)
