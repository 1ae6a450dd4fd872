"""What cannot give NumPy's result is an error that has the user's line, and says what to write."""

import math

import numpy as np
import pytest
from numpy_programs import as_function

import narrowcast as nc

ANYWHERE = [
    ("x + x.T", ValueError, "add at .*broadcast"),
    ("x[3]", IndexError, "getitem at .*index 3 is out of range"),
    ("x[1.5]", IndexError, "expected integers"),
    ("x[:1.5]", TypeError, "in a slice"),
    ("x[..., ...]", IndexError, "one ellipsis"),
    ("x[::0]", ValueError, "nonzero step"),
    ("x[[0, 1], [0, 1, 2]]", IndexError, "indices that broadcast"),
    ("x[[True, False, True]]", IndexError, r"mask of shape \(2,\)"),
    ("x.reshape(4)", ValueError, "reshape at .*6 elements"),
    ("x.T.reshape(6, copy=False)", ValueError, "without a copy"),
    ("x[0] = x", ValueError, r"setitem at .*broadcast to \(3,\)"),
    ("x[0] += x", ValueError, r"add at .*broadcast to \(3,\)"),
    ("x[0] += x[:1]", ValueError, r"broadcast to \(3,\)"),
    ("k += 0.5", TypeError, "cannot cast float64 to int8"),
    ("k /= 2", TypeError, "cannot cast float64 to int8"),
    ("k[0] = 300", OverflowError, "int8 holds; got 300"),
    ("k[:] = [1, 2, 300]", OverflowError, "int8 holds; got 300"),
    ("k += 300", OverflowError, "int8 holds; got 300"),
    ("x[0] = 1j", TypeError, "complex128"),
    ("x.fill(k)", TypeError, "expected a scalar"),
    ("x.imag[0] = 1", ValueError, "read-only"),
    ("np.copyto(k, x[0])", TypeError, "cannot cast"),
    ("np.add(x, 1, dtype=int)", TypeError, "no loop"),
    ("np.add(x, 1, out=x, where=k)", TypeError, "expected bools"),
    ("np.add(x, 1, out=x, casting='safe')", TypeError, "casting="),
    ("np.add(x, 1, signature='dd->d')", TypeError, "signature"),
    ("np.matmul(x, x.T, axes=[0, 1])", TypeError, "axes"),
    ("np.sum(x, 0, out=x)", ValueError, r"out= of shape \(3,\)"),
    ("np.add.reduceat(x, [0])", TypeError, "add.reduceat at .*not supported"),
    ("np.subtract.reduce(x, None)", ValueError, "subtract.reduce at .*order matters"),
    ("np.maximum.reduce(x, where=x > 0)", ValueError, "initial="),
    ("np.linalg.svd(x)", TypeError, "np.linalg.svd is not supported"),
    ("x.flat", AttributeError, r"x.ravel\(\)"),
    ("x.view(np.int64)", AttributeError, "to_bits"),
    ("x.shape = (3, 2)", AttributeError, r"x = x.reshape"),
    ("x.dtype = np.int64", AttributeError, r"x = x.astype"),
    ("x.flat = 1", AttributeError, r"x.ravel\(\)"),
    ("x.setflags(write=False)", AttributeError, "np.asarray"),
    ("pow(k, 5, 7)", TypeError, r"a\*\*b % m"),
]

TRACED = [
    ("if x.sum() > 0: pass", "a branch .*np.where"),
    ("max(x[0])", "a branch"),
    ("1 in x", "a branch"),
    ("while n > 0: pass", "static_argnames"),
    ("range(k[0])", "fori_loop"),
    ("x[n : n + 1]", r"np.arange\(n\)"),
    ("np.array([x, x])", "np.stack"),
    ("np.array([x[0, 0], x[0, 1]])", "np.stack"),
    ("np.sum([x, x])", "np.stack"),
    ("np.asarray(x)", "nc.asarray"),
    ("table[k]", r"nc.asarray\(table\)\[i\]"),
    ("table[k[0]]", r"nc.asarray\(table\)\[i\]"),
    ("np.take(table, k)", r"nc.asarray\(table\)\[i\]"),
    ("math.exp(x[0, 0])", "math module"),
    ("math.floor(x[0, 0])", "math module"),
    ("int(x[0, 0])", "astype"),
    ("x[0, 0].item()", r"item\(\)"),
    ("x.tolist()", r"tolist\(\)"),
    ("f'{x[0, 0]:.3f}'", "formatting"),
    ("{0: 1}[f'k{n}']", "text of a number"),
    ("str(k[0])", r"repr\(x\)"),
    ("{0: 5}[n]", r"a key of a dict .*nc.asarray\(values\)\[i\]"),
    ("n in {0, 1}", "static_argnames"),
    ("{x: 1}", "hashable"),
    ("[0] * n", "a size"),
    ("n.bit_length()", "bit_length .*static_argnames"),
    ("pow(n, 5, 7)", "static_argnames"),
    ("pow(2, n, 7)", "static_argnames"),
    ("'%d' % n", "static_argnames"),
    ("round(n / 3, 23)", "np.round"),
    ("round(x[0, 0], n)", "static_argnames"),
    ("type(n) == int", r"isinstance\(x, int\)"),
    ("type(n) in (list, float)", r"isinstance\(x, float\)"),
    ("type(x) != np.ndarray", r"isinstance\(x, ndarray\)"),
    ("x[x > 0]", "np.where"),
    ("x[x > 0] += 1", "np.where"),
    ("x[x > 0] = k", "np.where"),
    ("x[x[:, 0] > 0, k[:1]] = 1", "np.where"),
    ("np.nonzero(x)", "np.where"),
    ("np.where(x)", "np.where"),
    ("np.compress(k, x, 1)", "np.where"),
    ("table += x[0]", "np.zeros_like"),
    ("table[:] = x[0]", "np.zeros_like"),
    ("np.add.at(table, k, 1)", "np.zeros_like"),
    ("nc.asarray(table)[0] = x[0, 0]", "np.zeros_like"),
    ("nc.asarray(table)[k] = 0", "np.zeros_like"),
    ("nc.asarray(table[None])[n][0] = 0", "read-only"),
]


def arguments():
    return {"x": nc.asarray(np.ones((2, 3))), "k": nc.asarray([0, 1, 2], np.int8), "n": 0}


def assert_refused(function, builtin, message):
    with pytest.raises(builtin, match=message) as caught:
        function(arguments())
    assert isinstance(caught.value, nc.Error)
    assert "<string>:1" in str(caught.value)


@pytest.mark.parametrize(("statement", "builtin", "message"), ANYWHERE)
@pytest.mark.parametrize("wrap", [lambda f: f, nc.jit], ids=["eager", "jit"])
def test_errors(wrap, statement, builtin, message):
    assert_refused(wrap(as_function(statement)), builtin, message)


@pytest.mark.parametrize(("statement", "message"), TRACED)
def test_errors_with_traced_values(statement, message):
    function = as_function(statement, math=math, table=np.zeros(3))
    assert_refused(nc.jit(function), Exception, message)


@pytest.mark.parametrize("use", ["v + 1", "v[0]", "v[0] = 1", "v += 1", "bool(v)", "np.array(v)"])
def test_an_escaped_view(use):
    kept = []
    nc.jit(lambda x: kept.append(x[0]))(np.ones((2, 3)))
    with pytest.raises(nc.Error, match=r"<string>:1.* returned"):
        as_function(use)({"v": kept[0]})


def test_storing_a_traced_element_in_a_numpy_array():
    """NumPy replaces the error with one of its own, and keeps ours as the cause."""
    with pytest.raises(ValueError, match="array element") as caught:
        nc.jit(as_function("np.zeros(3)[0] = x[0, 0]"))(arguments())
    assert "np.zeros_like" in str(caught.value.__cause__)


def test_a_number_that_overflows_in_a_write_warns():
    function = as_function("x[0] = 1e6")
    for run in (function, nc.jit(function)):
        with pytest.warns(RuntimeWarning, match="overflows float16"):
            assert run({"x": nc.asarray([1], "f16")})["x"].item() == math.inf
