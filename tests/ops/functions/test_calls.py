"""Every call gives NumPy's result: in float64, in integers, and rounded once in narrow formats."""

import warnings

import numpy as np
import pytest
from bits import assert_same_bits, values_of
from ops.functions import formulas
from ops.functions.calls import (
    CALLS,
    INTERPOLATIONS,
    MOVES,
    NUMPY_CALLS,
    ORDER,
    PRODUCTS,
    REDUCTIONS,
    X,
    Y,
    function_of,
    parts_of,
)

import narrowcast as nc


def numpy_result(call, x, y):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        return function_of(call, formulas)(x, y)


def compiled(call, x, y, device="reference"):
    return nc.jit(function_of(call), device=device)(x, y)


def assert_like(actual, expected):
    if isinstance(expected, tuple | list):
        assert type(actual) is type(expected)
    for ours, theirs in zip(parts_of(actual), map(np.asarray, parts_of(expected)), strict=True):
        assert isinstance(ours, nc.Array)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-12, atol=1e-13)
        else:
            np.testing.assert_array_equal(np.asarray(ours), theirs)


@pytest.mark.parametrize("call", CALLS)
def test_float64(call):
    expected = numpy_result(call, X, Y)
    assert_like(compiled(call, X, Y), expected)
    x, y = (nc.asarray(each, device="reference") for each in (X, Y))
    assert_like(function_of(call)(x, y), expected)


@pytest.mark.parametrize("call", NUMPY_CALLS)
def test_integers_and_bools(call):
    for dtype, scale in [(np.int8, 40), (np.uint8, 2), (np.uint64, 9), (bool, 2)]:
        x, y = ((each * scale).astype(np.int64).astype(dtype) for each in (X, Y))
        try:
            expected = numpy_result(call, x, y)
        except TypeError:
            with pytest.raises(nc.Error):
                compiled(call, x, y)
        else:
            assert_like(compiled(call, x, y), expected)


@pytest.mark.parametrize("call", REDUCTIONS + ORDER + PRODUCTS + MOVES)
def test_infinities_nans_and_ties(call):
    choices = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1.0, 1.0, -2.0, 3.0, 0.5]
    x = np.random.default_rng(1).choice(choices, X.shape)
    x[:, 1, 1], x[2, 2] = np.nan, [1, 1, -2, 3, 3]
    y = np.where(np.arange(5) == 3, x, Y) if call in ORDER + MOVES else abs(Y)
    assert_like(compiled(call, x, y), numpy_result(call, x, y))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("fmt", ["bf16", "f16"])
def test_rounds_once(call, fmt):
    """Each result is the rounding of a number within float32's error of the exact one."""
    x, y = nc.asarray(X, fmt), nc.asarray(Y, fmt)
    expected = parts_of(numpy_result(call, values_of(x), values_of(y)))
    for ours, exact in zip(parts_of(compiled(call, x, y)), map(np.asarray, expected), strict=True):
        if exact.dtype.kind != "f" or call in INTERPOLATIONS:
            assert_like(ours, exact)
            continue
        assert (ours.shape, ours.dtype) == (exact.shape, x.dtype)
        slack = 1e-6 * (abs(exact) + 1)
        low, high = (
            values_of(nc.asarray(exact + side * slack, fmt, device="reference")) for side in (-1, 1)
        )
        assert ((low <= values_of(ours)) & (values_of(ours) <= high)).all()


@pytest.mark.parametrize("call", CALLS)
def test_the_cpu_gives_the_bits_of_the_interpreter(call):
    x, y = nc.asarray(X, "bf16"), nc.asarray(Y, "bf16")
    with nc.math_mode("pedantic"):
        results = [parts_of(compiled(call, x, y, device)) for device in ("cpu", "reference")]
    for native, interpreted in zip(*results, strict=True):
        assert_same_bits(native, interpreted)


@pytest.mark.parametrize("fmt", ["e4m3fn", "e5m2fnuz", "e2m1fn", "e8m0fnu", nc.Format(11, 30)])
def test_every_call_works_in_an_unusual_format(fmt):
    x, y = (nc.asarray(abs(each), fmt) for each in (X, Y))
    for call in CALLS:
        if "like=" in call and x.dtype.dtype is None:
            continue  # NumPy itself reads the dtype of these calls.
        expected = parts_of(numpy_result(call, values_of(x), values_of(y)))
        for ours, exact in zip(parts_of(compiled(call, x, y)), expected, strict=True):
            if np.asarray(exact).dtype.kind == "f" and call not in INTERPOLATIONS:
                assert ours.dtype == x.dtype, call
                rounded = values_of(nc.asarray(exact, fmt, device="reference"))
                steps = {"rtol": nc.finfo(fmt).eps, "atol": 1e-5}
                np.testing.assert_allclose(values_of(ours), rounded, err_msg=call, **steps)
