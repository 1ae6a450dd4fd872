"""The corners of reductions and products: range, accumulators, order and special values."""

import numpy as np
import pytest
from bits import assert_same_bits, values_of

import narrowcast as nc

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("fmt", "unit"),
    [
        ("f16", 2.0**13),
        ("f16", 2.0**-24),
        ("bf16", 2.0**125),
        ("bf16", 2.0**-133),
        (nc.Format(11, 10), 2.0**1021),
        (nc.Format(11, 10), 2.0**-1032),
    ],
)
def test_squares_neither_overflow_nor_underflow(fmt, unit, device):
    def results(x):
        return np.linalg.norm(x), np.std(np.stack([x[0], -x[0]])), np.median(x[[1, 1]])

    found = nc.jit(results, device=device)(nc.asarray([3 * unit, 4 * unit], fmt))
    assert [each.item() for each in found] == [5 * unit, 3 * unit, 4 * unit]


def test_high_powers_do_not_overflow():
    assert np.linalg.norm(nc.asarray([60000, 1], "f16"), 40).item() == 60000


def test_variance_does_not_cancel(device):
    x = nc.asarray(np.tile([2040, 2044], 5000), "f16", device=device)
    assert (np.var(x).item(), np.std(x).item()) == (4, 2)


def test_cumsum_takes_an_accumulator_and_a_result_type(device):
    ones, counts = nc.asarray(np.ones(1000), "bf16", device=device), np.arange(1, 1001)
    assert_same_bits(np.cumsum(ones), nc.asarray(counts, "bf16"))
    assert_same_bits(nc.cumsum(ones, dtype="f32"), counts)
    assert_same_bits(nc.cumsum(ones, accumulate="bf16"), np.minimum(counts, 256))


def test_initial_comes_first_in_a_narrow_accumulator(device):
    ones = nc.asarray(np.ones(8), "bf16", device=device)
    assert nc.sum(ones, initial=256).item() == 264
    assert nc.sum(ones, initial=256, accumulate="bf16").item() == 256


def test_einsum_keeps_its_intermediates_wide(device):
    big, small = (nc.asarray(np.full((2, 2), 2.0**e), "f16", device=device) for e in (12, -14))
    assert_same_bits(np.einsum("ab,bc,cd", big, big, small), np.full((2, 2), 2.0**12))


def test_einsum_does_not_form_an_outer_product_that_it_can_avoid():
    a = np.ones((9, 9))
    traced, _ = nc.jit(lambda a: np.einsum("ab,cd,bc", a, a, a)).trace(a)
    (call,) = (node for node in traced.graph.nodes if node.op == "call")
    assert max(node.size for node in call["composite"].body.nodes) == 81


def test_einsum_like_numpy_on_random_subscripts():
    generator = np.random.default_rng(0)
    sizes = dict(zip("abcde", [2, 3, 1, 4, 2], strict=True))
    for trial in range(150):
        ranks = generator.integers(0, 4, generator.integers(1, 5))
        terms = ["".join(generator.choice(list(sizes), rank)) for rank in ranks]
        output = generator.permutation(sorted(set("".join(terms))))[: generator.integers(4)]
        subscripts = ",".join(terms) + ("->" + "".join(output)) * (trial % 3 > 0)
        arrays = [generator.integers(-9, 9, [sizes[label] for label in term]) for term in terms]
        ours = [nc.asarray(array, device="reference") for array in arrays]
        actual = np.einsum(subscripts, *ours, optimize=trial % 2)
        assert_same_bits(actual, np.einsum(subscripts, *arrays), subscripts)


@pytest.mark.parametrize("fmt", ["f64", "bf16"])
def test_sorting_is_stable_and_puts_nan_last(fmt, device):
    choices = [NAN, -NAN, INF, -INF, 0.0, -0.0, 2.0**-133, -(2.0**-133), 1, -1]
    values = np.random.default_rng(0).choice(choices, (2, 300))
    x = nc.asarray(values, fmt, device=device)
    assert_same_bits(np.argsort(x), np.argsort(values, stable=True))
    assert_same_bits(np.sort(x), np.sort(values, stable=True))


def test_searchsorted_compares_with_the_exact_number():
    x = nc.asarray([1, 2, 3], "bf16")
    assert np.searchsorted(x, 2.001).item() == 2
    assert np.searchsorted(x, 1.999, "right").item() == 1


def test_interp_at_knots_and_infinities(device):
    x = np.array([NAN, -INF, INF, *np.arange(-1, 6.5, 0.5)])
    xp, fp = np.array([0, 1, 1, 2, 3, 4, 5, 5.0]), np.array([1, 2, 3, INF, INF, 0, 7, 9])
    assert_same_bits(np.interp(nc.asarray(x, device=device), xp, fp), np.interp(x, xp, fp))


def test_convolve_has_no_terms_past_the_ends():
    signal, kernel = np.array([1.0, 2, 3]), np.array([INF, 1])
    assert_same_bits(np.convolve(nc.asarray(signal), kernel), np.convolve(signal, kernel))


def test_isclose_keeps_its_tolerances_wide():
    x = nc.asarray([2.0**-9], "e4m3fn")
    assert not np.isclose(x, 0, atol=0.99 * 2.0**-9).item()
    assert np.isclose(x, 0, atol=2.0**-9).item()


def test_python_floats_take_the_format_of_the_array():
    x = nc.asarray([1, 2], "bf16")
    for result in [np.append(x, 0.1), np.hstack([x, 0.1]), np.pad(x, 1, constant_values=0.1)]:
        assert result.dtype == x.dtype
        assert values_of(result)[-1] == 0.10009765625


def test_result_type():
    x, n = nc.asarray([1], "bf16"), nc.asarray(np.ones(1, np.int8))
    assert np.result_type(x, 1.5, n) == x.dtype
    assert np.result_type(x, np.float16) == np.float32
    assert (np.result_type(n, 1), np.result_type(n, np.uint8(1))) == (np.int8, np.int16)
    assert np.isrealobj(x) and not np.iscomplexobj(x)


def test_empty_arrays_are_zeros():
    x = nc.asarray([1, 2], "bf16")
    for empty in (np.empty_like(x), np.empty(2, x.dtype, like=x)):
        assert (empty.dtype, empty.tolist()) == (x.dtype, [0, 0])


def test_vector_products_take_a_result_type():
    v, m = nc.asarray([256, 1], "bf16"), nc.asarray([[1, 1], [1, 1]], "bf16")
    for product, operands in [(np.vecdot, (m, v)), (np.matvec, (m, v)), (np.vecmat, (v, m))]:
        assert_same_bits(product(*operands, dtype=np.float32), [257, 257])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.clip(x, -1, 256),
        lambda x: x.clip(-300, 7),
        lambda x: np.clip(x, min=3, max=2**70),
        lambda x: np.clip(x, 3, 1000, out=x.copy()),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint64])
def test_clip_ignores_a_bound_that_no_integer_reaches(call, dtype):
    x = np.array([0, 5, 127], dtype)
    for result in (call(nc.asarray(x)), nc.jit(call)(x)):
        np.testing.assert_array_equal(np.asarray(result), call(x), strict=True)


def test_clip_refuses_bounds_that_it_cannot_meet():
    x = nc.asarray(np.uint8([0, 5]))
    with pytest.raises(OverflowError, match="300"):
        np.clip(x, 300, 400)
    with pytest.raises(ValueError, match="each bound once"):
        np.clip(x, 1, 2, min=0)


@pytest.mark.parametrize(
    "fill",
    [
        lambda m, out: np.einsum("ij->i", m, out=out),
        lambda m, out: np.einsum(m, [0, 1], m[0], [1], out=out),
        lambda m, out: np.compress([1, 0, 1], m[1], out=out),
        lambda m, out: np.clip([0.0, 3.0], 1, 2, out=out),
        lambda m, out: np.clip(a=m[:, 0], a_min=1, a_max=2, out=out),
    ],
)
def test_out_may_be_the_only_array_of_ours(fill):
    m = np.arange(6.0).reshape(2, 3)
    expected = fill(m, np.zeros(2))
    assert_same_bits(fill(m, nc.asarray(np.zeros(2))), expected)
    assert_same_bits(nc.jit(lambda x: fill(m, x.copy()))(np.zeros(2)), expected)
