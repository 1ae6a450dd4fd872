"""Every ufunc, with NumPy's result types, options and methods."""

import itertools
import warnings

import numpy as np
import pytest
from numpy_programs import as_function, assert_like_numpy

import narrowcast as nc
from narrowcast.trace.operand import IMPLEMENTATIONS

REFUSED = {np.isnat}
"""For dates, which narrowcast does not have."""

UFUNCS = sorted({x for x in vars(np).values() if isinstance(x, np.ufunc)} - REFUSED, key=repr)
BINARY = [ufunc for ufunc in UFUNCS if (ufunc.nin, ufunc.nout, ufunc.signature) == (2, 1, None)]
BINARY.remove(np.ldexp)  # Its operands have different types, so it cannot combine its results.
WHOLE = [np.dtype(code) for code in "?bBhHiIlL"]

GENERATOR = np.random.default_rng(0)
ARGUMENTS = {
    "x": GENERATOR.uniform(0.5, 2, (3, 4)),
    "y": GENERATOR.uniform(-2, 2, 4),
    "k": GENERATOR.integers(1, 100, (3, 4)).astype(np.int8),
    "m": GENERATOR.random((3, 4)) < 0.5,
    "i": np.array([2, 0, 2, -1]),
}


def name_of(ufunc):
    return ufunc.__name__


def test_every_ufunc_is_supported_or_refused():
    assert len(UFUNCS) > 80
    assert [ufunc for ufunc in UFUNCS if ufunc not in IMPLEMENTATIONS] == []
    for ufunc in REFUSED:
        with pytest.raises(nc.Error, match=f"{ufunc.__name__} is not supported"):
            ufunc(nc.asarray([1]))


def result_types(function, *arguments):
    try:
        with np.errstate(all="ignore"):
            result = function(*arguments)
    except TypeError:
        return None
    return [x.dtype for x in (result if isinstance(result, tuple) else [result])]


def traced_types(function, *arguments):
    try:
        return [x.dtype for x in nc.jit(function).trace(*arguments)[0].graph.outputs]
    except nc.Error:
        return None


def differs_on_purpose(ufunc, x, y=None):
    """NumPy's `ldexp` refuses uint64 exponents, and makes a float16 of a Python integer."""
    return ufunc is np.ldexp and (type(x) is int or np.asarray(y).dtype == np.uint64)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=name_of)
def test_result_types_of_integers_and_bools(ufunc):
    operands = [np.ones((1, 1), dtype) for dtype in WHOLE] + [True, 1, 1.0] * (not ufunc.signature)
    wrong = []
    for arguments in itertools.product(operands, repeat=ufunc.nin):
        if any(isinstance(x, np.ndarray) for x in arguments):
            expected, actual = result_types(ufunc, *arguments), traced_types(ufunc, *arguments)
            if actual != expected and not differs_on_purpose(ufunc, *arguments):
                wrong.append(([getattr(x, "dtype", x) for x in arguments], actual, expected))
    assert not wrong


@pytest.mark.parametrize("name", ["gcd", "lcm", "bitwise_count", "conjugate"])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integer_functions(name, dtype, device):
    limits, generator = np.iinfo(dtype), np.random.default_rng(0)
    edges = np.array([0, 1, 12, 18, limits.min, limits.max], dtype)
    a = np.append(edges, generator.integers(limits.min, limits.max, 20, dtype))
    operands = "a[:, None], a" if getattr(np, name).nin == 2 else "a"
    assert_like_numpy(f"r = np.{name}({operands})", {"a": a}, device)


@pytest.mark.parametrize(
    "statements",
    [
        "r = np.add(x, y, where=True), x.sum(out=None), np.add.reduce(x, 0, None, None, True)",
        "r = np.deg2rad(x), np.degrees(x), np.radians(k.astype(int)), x.conj(), x.imag",
        "r = np.vecdot(x, y), np.vecdot(x, x, axis=0), np.matvec(x, y), np.vecmat(y, x.T)",
        "r = np.matvec(x[:, None] * x, x), np.vecdot(k, k), np.linalg.vecdot(x, y)",
        "r = np.vecdot(k, k, dtype=np.int32); np.matvec(x[:, :3], y[:3], out=x[:, 0])",
        "np.sum(np.ones((2, 4)), 0, out=y); np.add.reduce(np.ones((2, 4)), out=x[0])",
        "h = x.astype(np.float32); h **= x; np.ldexp(x[1], i, out=h[1]); np.power(2, y, h[0])",
        "r = np.add(x, y, out=x); r += 1",
        "np.multiply(y, 2, x)",
        "np.add(np.ones(4), 2, out=x[1]); np.add(1, 2, out=k)",
        "np.sqrt(x, out=x, where=m); np.negative(k, out=k, where=[True, False, True, True])",
        "np.divide(1, y, out=y, where=y > 0); np.add(x, 1, out=x, where=False)",
        "np.less(x, 1, out=k); np.add(k, k * 100, out=x); np.divide(k, 3, out=x[::-1])",
        "np.multiply(x, 50, out=k, casting='unsafe')",
        "r = np.divmod(k, 7, out=(None, x)); np.modf(x / 3, x, x.copy()); np.frexp(x, out=(x, k))",
        "r = np.add(k, k, dtype=np.int64), np.add(x, y, dtype=np.float32), np.sqrt(k, dtype=float)",
        "r = np.less(k, 1000, dtype=bool), np.add(m, m, dtype='int8')",
        "r = np.add(x, 1.5, dtype=int, casting='unsafe'), np.divide(k, 3, dtype=np.float32)",
        "np.matmul(x, x.T, out=x[:, :3]); r = np.matmul(k, k.T, dtype=np.int32)",
        "np.sum(x, 0, out=y); np.clip(k, 9, 50, out=k); x.cumsum(1, out=x); np.max(k, 0, out=i)",
        "np.take(x, i, 1, out=x); np.concatenate([y[2:], y[:2]], out=x[0]); x.round(1, out=x)",
        "r = np.subtract.outer(x, y), np.multiply.outer(k, 2), np.less.outer([1.0], y)",
        "r = np.add.reduce(x), np.add.reduce(k, None), np.multiply.reduce(x, None, keepdims=True)",
        "r = np.add.reduce(x, 1, initial=5, where=m), np.add.reduce(k, 1, np.int8)",
        "r = np.maximum.reduce(x, 1, where=m, initial=1), np.minimum.reduce(x[:0], initial=y[0])",
        "r = np.subtract.reduce(x, 1, initial=9, where=m), np.bitwise_and.reduce(k, where=m)",
        "r = np.add.reduce(x[:0]), np.gcd.reduce(k[:0]), np.add.reduce(x, ()), np.add.reduce(y[0])",
        "r = np.logical_and.reduce(m, 1, where=m), np.fmax.reduce(x, None)",
        "r = np.add.reduce(x, initial=None), np.logaddexp.reduce(x[:0])",
        "np.add.reduce(k, out=y); np.add.reduce(k, out=i); np.maximum.accumulate(x, 1, out=x)",
        "r = np.add.accumulate(k, 1, np.int8), np.add.accumulate(m, dtype=bool)",
        "r = np.subtract.accumulate(x[:1]), np.divide.accumulate(x[:0]), np.add.accumulate(x[:0])",
        "np.add.at(x, i, 1); np.add.at(x, (i, i), y); np.subtract.at(x[1], i, y)",
        "np.multiply.at(x, (slice(None), i), y); np.maximum.at(x.T, i, 1.5)",
        "np.negative.at(x, i); np.add.at(y, 1, 2); np.add.at(k, np.eye(3, 4) > 0, 100)",
        "np.add.at(k, i, y); np.minimum.at(k, i, i * 100); np.logical_or.at(m, i, m[1])",
        "r = x.var(1), x.std(ddof=1), x.argmax(), k.argmin(0), x.cumprod(0), y.argsort()",
        "r = x.repeat(2, 1), x.trace(), x.itemsize, k.nbytes",
    ],
)
def test_options_and_methods(statements, device):
    assert_like_numpy(statements, ARGUMENTS, device, rtol=1e-14)


@pytest.mark.parametrize("ufunc", BINARY, ids=name_of)
@pytest.mark.parametrize(
    "statement", ["r = f.reduce(a)", "r = f.accumulate(a)", "f.at(a, [0, 2, 0], a[1].copy())"]
)
def test_the_methods_of_every_ufunc(ufunc, statement):
    for a in (ARGUMENTS["x"], ARGUMENTS["k"].astype(np.int64) % 3 + 1, ARGUMENTS["m"]):
        function = as_function(statement, f=ufunc)
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                result = function({"a": a.copy()}).get("r", a)
        except TypeError:
            with pytest.raises(nc.Error):
                function({"a": nc.asarray(a.copy(), device="reference")})
        else:
            rtol = 2e-3 if result.dtype == np.float16 else 1e-13  # NumPy rounds every step.
            assert_like_numpy(statement, {"a": a}, "reference", rtol, f=ufunc)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("r = np.add.reduce(ones)", 1000),
        ("r = np.add.reduce(ones[:257], initial=1)", 258),
        ("r = np.add.accumulate(ones)[-1]", 1000),
        ("r = np.subtract.reduce(np.append(ones[:1] * 1024, ones))", 24),
        ("np.add.at(ones, np.zeros(999, int), ones[1:]); r = ones[0]", 1000),
        ("np.hypot.at(ones, np.zeros(1023, int), 1); r = ones[0]", 32),
    ],
)
def test_the_methods_work_wide_and_round_once(statement, expected, device):
    function = as_function(statement)
    for run in (function, nc.jit(function)):
        result = run({"ones": nc.asarray(np.ones(1000), "bf16", device=device)})["r"]
        assert (result.dtype, result.item()) == (nc.Format(8, 7), expected)
