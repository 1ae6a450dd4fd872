"""Views share memory as NumPy's do, and writes round once."""

import copy
from fractions import Fraction

import numpy as np
import pytest
from api.compiling.ways import compiled
from bits import assert_same_bits
from numpy_programs import as_function, assert_like_numpy, random_key

import narrowcast as nc
from narrowcast.formats.rounding import round_numbers
from narrowcast.trace import Operand

ARGUMENTS = {"x": np.arange(12.0).reshape(3, 4), "n": 1}

VIEWS_AND_COPIES = [
    *("x[1]", "x[1:, ::-2]", "x[n]", "x[:, n]", "x[n, n, ...]", "x[1, 1, ...]", "x[..., None]"),
    *("x[[1]]", "x[np.array(1)]", "x[True]", "x[1, 1]", "x[n, n]"),
    *("x.T", "x.mT[1]", "x.swapaxes(0, 1)", "np.moveaxis(a=x, source=0, destination=1)"),
    *("x.reshape(2, 6)[:, 1:4]", "x.T.reshape(-1)", "x.T.reshape(2, 2, 3)", "x[:, ::2].reshape(6)"),
    *("x.ravel()[::5]", "x.T.ravel()", "x[:, ::2].ravel()", "x[:, n].ravel()", "x[n].ravel()"),
    *("x.reshape(12, copy=True)", "x.flatten()", "x.copy()", "+x", "copy.copy(x)", "x.real"),
    *("nc.asarray(x, 'f64') if isinstance(x, Operand) else x",),
    *("x.astype(np.float64)", "x.astype(np.float64, copy=False)", "x.astype(int, copy=False)"),
    *("np.flip(x)", "np.fliplr(x)", "np.rot90(x)", "np.split(x, [1], 1)[1]", "np.unstack(x)[2]"),
    *("np.unstack(x[0])[2]", "np.squeeze(x[:1])", "np.expand_dims(x, 1)", "np.atleast_3d(x)"),
    *("np.atleast_1d(x[0], x)[0]", "x[0, 0].reshape(1)", "x[0, 0][None]", "next(iter(x))"),
    *("np.einsum('ii->i', x[:, :3])", "np.einsum('ji', x)", "np.einsum('ij->i', x)"),
    *("np.einsum(x, [0, 1], [1, 0])", "np.einsum(x, [..., 1])", "np.einsum(x, [0, 1], [0])"),
    *("np.einsum('ji', x, dtype=float)", "x.conj()", "x.conjugate()", "np.conj(x)"),
    *("np.diff(x, 0)", "np.diff(a=x, n=0, prepend=1)", "np.diff(x)", "np.meshgrid(x[0])[0]"),
    *("np.meshgrid(x[0], copy=False)[0]", "np.meshgrid(x[0], x, copy=False, sparse=True)[1]"),
]


@pytest.mark.parametrize("view", VIEWS_AND_COPIES)
def test_writes_go_both_ways_if_and_only_if_they_do_in_numpy(view):
    statements = f"v = {view}; v += 100; before = x.copy(); x *= 2"
    assert_like_numpy(statements, ARGUMENTS, "reference", copy=copy, Operand=Operand)


LAID_OUT = [
    *("x.T + 1", "np.exp(x.T)", "x.T ** 3", "np.copy(x.T)", "x.T.copy()", "copy.copy(x.T)"),
    *("x.T.astype(int)", "np.zeros_like(x.T)", "np.where(x.T > 3, x.T, 0)", "x.T + x.T.copy()"),
    *("x[:, [0, 2]]", "x.T[[0, 2]]", "np.sort(x.T)", "x.T.cumsum(0)", "np.pad(x.T, 1)"),
    *("np.concatenate([x.T, x.T])", "x.reshape(2, 2, 3).T.sum(0)", "x.T @ x", "x.T.argsort()"),
    *("np.einsum('ij,kj->ki', x, x[:2])", "np.add.accumulate(x.T)", "np.clip(x.T, 1, 5)[1:]"),
]


@pytest.mark.parametrize("flatten", ["y.ravel()", "y.T.ravel()", "y.T.reshape(1, -1)[0, 1:]"])
@pytest.mark.parametrize("result", LAID_OUT)
def test_a_result_is_laid_out_as_in_numpy(result, flatten):
    statements = f"y = {result}; v = {flatten}; v[0] = 99; y *= 2"
    arguments = {"x": np.arange(12.0).reshape(3, 4) / 4}
    assert_like_numpy(statements, arguments, "reference", 1e-15, copy=copy)


@pytest.mark.parametrize("way", ["jit", "inner jit", "narrow", "cond", "grad"])
@pytest.mark.parametrize("given", ["x.T", "x[:, :2]", "x[::-1]", "x[:, ::2]", "x[1:]"])
def test_an_argument_is_laid_out_as_it_came(given, way):
    def written(y):
        for mark, view in enumerate([y.ravel(), y.T.ravel(), y.reshape(-1), y[::-1].ravel()]):
            view[mark] = -1 - mark
        return y

    def argument():
        return eval(given, {"x": ARGUMENTS["x"].copy()})

    assert compiled(way, written)(argument()).tolist() == written(argument()).tolist()


@pytest.mark.parametrize(
    "view",
    [
        "x.diagonal(1)",
        "np.diag(x)",
        "np.meshgrid(x[0], x[1], copy=False)[0]",
        "np.broadcast_to(x[1], (2, 4))[1:]",
        "np.lib.stride_tricks.sliding_window_view(x, 2, 1)",
    ],
)
def test_a_read_only_view_sees_writes_and_takes_none(view, device):
    assert_like_numpy(f"v = {view}; x += 1", ARGUMENTS, device)
    function = as_function(f"v = {view}; v[0] = 1")
    for run in (function, nc.jit(function)):
        with pytest.raises(ValueError, match="read-only"):
            run({"x": nc.asarray(ARGUMENTS["x"].copy())})


@pytest.mark.parametrize(
    "statements",
    [
        "x[1:] += 1; x[0][1] = 3; x[n][n] = 7; x[n] -= x[0]",
        "y = x; y += 1; y = y + 1; y *= 2",
        "x[:, 1:] += x[:, :-1]",
        "x[:, :3] += x[:, :3].T",
        "x[0], x[1] = x[1], x[0]",
        "x[0, 0], x[1, 1] = x[1, 1], x[0, 0]",
        "for row in x: row -= row.max()",
        "x @= np.eye(4)[::-1]; x **= 2; x //= 3; x %= 5; x /= 4",
        "k = x.astype(int); k <<= 3; k |= 5; k ^= 9; k &= 62; k >>= 1",
        "s = x.astype(int).sum(); t = s; s /= 4",
        "s = np.zeros_like(x[0, 0]); t = s; s += 1",
        "m = n; m += 1; m /= 4",
        "v = x[n]; n += 1; v[0] = -1",
        "k = x.astype(np.int8); k += np.full(4, 300)",
        "x.real = 2; x[0].real += 1",
        "k = (x > 3).conj(); m = x == None; m |= x > 5; s = x != 'auto'; t = None != x[0]",
        "m = [n == None, n != 'auto', n == [1], x.sum() == None, x[0, 0, ...] != None]",
    ],
)
def test_statements(statements, device):
    assert_like_numpy(statements, ARGUMENTS, device)


def random_statement(generator, variables, arguments):
    """A view, a copy or a write."""
    arrays = [name for name, value in variables.items() if name[0] in "xv" and value.ndim]
    name, other = generator.choice(arrays, 2)
    shape, new = variables[name].shape, f"v{len(variables)}"
    choices = [
        lambda: f"{new} = {name}[{random_key(generator, shape, arguments, basic=True)}]",
        lambda: f"{new} = {name}[{random_key(generator, shape, arguments)}] + 1",
        lambda: f"{new} = {name}.transpose({generator.permutation(len(shape)).tolist()})",
        lambda: f"{new} = {name}.reshape({generator.choice(['-1', '2, -1', '-1, 3', '2, -1, 2'])})",
        lambda: f"{new} = {name}.{generator.choice(['ravel', 'squeeze', 'copy'])}()",
        lambda: f"{name}[{random_key(generator, shape, arguments)}] = {other}.sum() % 97",
        lambda: f"{name}[{random_key(generator, shape, arguments)}] -= {len(variables)}",
        lambda: f"{name} += {generator.choice([other, f'np.flip({name})'])}",
        lambda: f"np.add.at({name}, np.s_[{random_key(generator, shape, arguments)}], 3)",
    ]
    return choices[generator.choice(9, p=np.array([4, 1, 2, 3, 1, 2, 2, 2, 1]) / 18)]()


@pytest.mark.parametrize(("device", "count"), [("reference", 150), ("cpu", 5)])
@pytest.mark.thorough
def test_random_sequences(device, count):
    generator = np.random.default_rng(count)
    for _ in range(count):
        arguments = {"x": np.arange(48).reshape(2, 4, 6)}
        variables, statements = {"x": arguments["x"].copy()}, []
        while len(statements) < 12:
            statement = random_statement(generator, variables, arguments)
            try:
                variables = as_function(statement)(arguments | variables)
            except ValueError:  # The shapes do not fit, and NumPy has changed nothing.
                continue
            statements.append(statement)
        assert_like_numpy("\n".join(statements), arguments, device)


def test_writes_reach_the_memory_that_an_array_shares():
    memory = np.zeros((2, 3), np.float32)
    x = nc.asarray(memory)
    x.T[1] += 2
    memory += x  # A NumPy array is an `out=` like any other.
    swapped = np.zeros(3, ">f4")
    np.add(x[0], 1, out=swapped)
    assert memory.tolist() == [[0, 4, 0]] * 2
    assert swapped.tolist() == [1, 5, 1]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("x[0] = 1 + 2**-8 + 2**-40", 1.0078125),
        ("x[:] = np.array([16842753])", 16908288),
        ("x[[0]] = [2**60 + 2**52 + 1]", 2**60 + 2**53),
        ("x += np.float32(2**-8 + 2**-31)", 1.0078125),
        ("x += 2**-8 + 2**-31", 1),  # A Python number is weak, and rounds to bfloat16 first.
        ("np.exp(np.float32([0.0038986406]), out=x)", 1.0078125),
        ("np.sum(nc.asarray([256, 1, 1], 'f16')[None], 1, out=x)", 258),
    ],
)
def test_a_write_rounds_once(statement, expected, device):
    function = as_function(statement)
    for run in (function, nc.jit(function)):
        x = run({"x": nc.asarray([1], "bf16", device=device)})["x"]
        assert (x.dtype, x.item()) == (nc.Format(8, 7), expected)


@pytest.mark.parametrize(("wide", "narrow"), [("f32", "bf16"), ("f64", "f16"), ("f64", "f32")])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "sqrt"])
def test_results_next_to_a_tie_of_a_narrower_output(name, wide, narrow, device):
    generator, ufunc = np.random.default_rng(0), getattr(np, name)
    below = nc.asarray(generator.uniform(1, 1.9, 200), narrow)
    ties = np.asarray(below, float) + float(nc.finfo(narrow).eps) / 2
    ties *= 1 if name == "sqrt" else generator.choice([-1, 1], 200)
    b = np.asarray(nc.asarray(generator.uniform(-0.1, 0.1, 200), wide))
    inverses = {"add": ties - b, "subtract": ties + b, "multiply": ties / b, "divide": ties * b}
    a = inverses.get(name, np.nextafter((ties**2).astype(b.dtype), b * 1000)).astype(b.dtype)
    operands, exactly = (a, b)[: ufunc.nin], np.vectorize(lambda x: Fraction(float(x)))
    if name == "sqrt":  # Only the side of the tie matters.
        exact = exactly(ties) + (exactly(a) - exactly(ties) ** 2) / 4
    else:
        exact = ufunc(*map(exactly, operands))
    expected = round_numbers(list(exact), below.dtype)
    assert (np.asarray(nc.asarray(ufunc(*operands), narrow), float) != expected).any()
    out = nc.asarray(np.zeros(200), narrow, device=device)
    assert_same_bits(ufunc(*(nc.asarray(x, device=device) for x in operands), out=out), expected)


def test_a_compiled_function_inside_another_leaves_its_arguments_alone():
    def outer(x):
        return nc.jit(as_function("x += 1"))({"x": x})["x"], x

    assert [y.tolist() for y in nc.jit(outer)(np.zeros(1))] == [[1], [0]]


def test_a_nested_trace_writes_to_its_own_arrays_only():
    def outer(x, write_outside):
        row = x[0]
        x += 1

        def inner(y):
            y[0] += row
            if write_outside:
                row[0] = 5
            return y

        return nc.narrow(inner, "bf16")(x), x, row

    run = nc.jit(outer, static_argnames="write_outside")
    results = [y.tolist() for y in run(np.zeros((2, 1)), False)]
    assert results == [[[2], [1]], [[1], [1]], [1]]
    with pytest.raises(nc.Error, match=r"test_mutation.py:\d+: .*outside the function"):
        run(np.zeros((2, 1)), True)


@pytest.mark.parametrize(
    "write",
    [
        "x[0] = 2.0",
        "x[0] = x[0] + 1",
        "x[:1] += 1",
        "x[np.arange(2, like=x) == 0] = 2",
        "x.put(0, x[0] + 1)",
    ],
)
def test_under_narrow_a_write_rounds_nothing_that_it_only_moves(write):
    x = np.array([1, 1.001], np.float32)
    result = nc.narrow(lambda x: as_function(write)({"x": x})["x"], "bf16")(x)
    assert result.tolist() == [2, x[1]]


def test_a_long_chain_of_views_of_a_huge_array():
    def function(x):
        whole = np.broadcast_to(x, (10**6, 10**6)) + 1
        for _ in range(1500):
            whole = whole[1:]
        return whole[0, :2]

    assert nc.jit(function).trace(np.ones(1))[0].graph.outputs[0].shape == (2,)
