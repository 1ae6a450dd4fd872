"""Where derivatives are rounded, bit for bit."""

import numpy as np
import pytest
from bits import assert_same_bits, values_of

import narrowcast as nc

WIDE_ENOUGH = ["bf16", "f16", nc.Format(6, 9)]
UNDER_16_BITS = ["e4m3fn", "e5m2", nc.Format(5, 4)]
each_format = pytest.mark.parametrize("fmt", WIDE_ENOUGH + UNDER_16_BITS, ids=str)
X, Y, Z = np.random.default_rng(0).uniform(0.5, 2, (3, 64))


def rounded(values, fmt):
    return values_of(nc.asarray(values, fmt))


def single(values):
    return values_of(values).astype(np.float32)


@pytest.fixture(params=["arguments", "constants"])
def run(request, device):
    """Calls a function on run-time values, or on constants, which folding may treat otherwise."""
    if request.param == "arguments":
        return lambda function, *args: nc.jit(function, device=device)(*args)
    return lambda function, *args: nc.jit(lambda: nc.jit(function)(*args), device=device)()


@pytest.mark.parametrize("size", [3, 24])
def test_the_gradient_of_a_sum_is_ones(run, size):
    x = nc.asarray(X[:size], "bf16")
    forward = nc.vmap(lambda x, v: nc.jvp(np.sum, (x,), (v,))[1], (None, 0))
    for gradient in (run(nc.grad(np.sum), x), run(forward, x, nc.asarray(np.eye(size), "bf16"))):
        assert (gradient.dtype, gradient.tolist()) == (x.dtype, [1] * size)


def test_a_row_gathered_a_thousand_times(run):
    gradient = nc.grad(lambda table, rows: np.sum(table[rows]))
    result = run(gradient, nc.asarray(np.ones((2, 3)), "bf16"), np.ones(1000, int))
    assert result.tolist() == [[0] * 3, [1000] * 3]


def test_the_norm_of_nine_hundreds(run):
    result = run(nc.grad(np.linalg.norm), nc.asarray([100] * 9, "f16"))
    assert result.tolist() == [0.333251953125] * 9


@each_format
def test_a_derivative_is_wide_and_reads_rounded_inputs(fmt, device):
    x, y, g = (nc.asarray(values, fmt, device=device) for values in (X, Y, Z))
    by_x, by_y = nc.vjp(np.divide, x, y)[1](g)
    assert by_x.dtype == by_y.dtype == x.dtype
    assert_same_bits(by_x, rounded(single(g) / single(y), fmt))
    assert_same_bits(by_y, rounded(-(single(g) / single(y)) * (single(x) / single(y)), fmt))


@each_format
def test_a_derivative_never_reads_a_rounded_result(fmt):
    """In bf16, 1 - tanh(x)**2 would be 0 from x = 3.5 on."""
    x = nc.asarray(2 * X, fmt, device="reference")
    expected = rounded(1 / np.cosh(values_of(x)) ** 2, fmt)
    assert_same_bits(nc.grad(lambda x: np.tanh(x).sum())(x), expected)
    assert_same_bits(nc.jvp(np.tanh, (x,), (np.ones_like(x),))[1], expected)


@each_format
def test_a_python_number_is_rounded_as_the_operation_rounds_it(fmt):
    x, g = (nc.asarray(values, fmt, device="reference") for values in (X, Y))
    (gradient,) = nc.vjp(lambda x: x * 0.7, x)[1](g)
    assert_same_bits(gradient, rounded(values_of(g) * rounded(0.7, fmt), fmt))


@each_format
def test_uses_are_summed_wide_and_rounded_once(fmt):
    x, y, z, g = (nc.asarray(values, fmt, device="reference") for values in (X, Y, Z, X[::-1]))
    (gradient,) = nc.vjp(lambda x: (x * y, x * z, x), x)[1]((g, g, g))
    assert_same_bits(
        gradient, rounded(single(g) + single(g) * single(z) + single(g) * single(y), fmt)
    )


@each_format
def test_only_formats_of_16_bits_round_on_the_way(fmt):
    x, y, z, g = (nc.asarray(values, fmt, device="reference") for values in (X, Y, Z, X[::-1]))

    def chain(first, second):
        product = single(g) * single(first)
        passed_on = rounded(product, fmt) if fmt in WIDE_ENOUGH else product
        return rounded(single(passed_on) * single(second), fmt)

    assert_same_bits(nc.vjp(lambda x: x * y * z, x)[1](g)[0], chain(z, y))
    assert_same_bits(nc.jvp(lambda x: x * y * z, (x,), (g,))[1], chain(y, z))


def test_a_small_gradient_survives_fp8_values():
    def scaled(x):
        return np.sum((x * 256 * 256).astype("f32") * 2.0**-16)

    assert nc.grad(scaled)(nc.asarray([2.0**-9], "e4m3fn", device="reference")).tolist() == [1]


def test_a_float64_contribution_is_not_rounded_twice(run):
    factor = np.array([1 + 2**-8 + 2**-40])
    gradient = nc.grad(lambda x, factor: np.sum(x * factor))
    assert run(gradient, nc.asarray([1], "bf16"), factor).tolist() == [1.0078125]


def over_trips(w, xs):
    return nc.scan(lambda total, x: (total + (w * x).astype("f32"), None), 0.0, xs)[0]


def over_nested_trips(w, xs):
    return nc.scan(lambda total, row: (total + over_trips(w, row), None), 0.0, xs.reshape(20, -1))[
        0
    ]


def over_branches(w, xs):
    def step(i, total):
        return total + nc.cond(i % 2, lambda: w * xs[i], lambda: xs[i] * w).astype("f32")

    return nc.fori_loop(0, len(xs), step, 0.0)


def over_examples(w, xs):
    return nc.vmap(lambda x: w * x)(xs).astype("f32").sum()


@each_format
@pytest.mark.parametrize("total", [over_trips, over_nested_trips, over_branches, over_examples])
def test_trips_are_summed_wide_and_rounded_once(total, fmt):
    xs = nc.asarray(np.resize(X, 300) / 2, fmt, device="reference")
    gradient = nc.grad(total)(nc.asarray(0.5, fmt), xs)
    assert_same_bits(gradient, rounded(values_of(xs).sum(), fmt))


@pytest.mark.parametrize("total", [over_trips, over_nested_trips, over_branches])
def test_a_thousand_trips_add_up_however_the_format_arrives(total):
    w, xs = np.float32(1), np.ones(1000, np.float32)
    assert nc.grad(total)(nc.asarray(w, "bf16"), nc.asarray(xs, "bf16")).item() == 1000
    assert nc.grad(nc.narrow(total, "bf16"))(w, xs).item() == 1000
    if total is not over_nested_trips:  # There, `narrow` also rounds what each inner loop gives.
        assert nc.narrow(nc.grad(total), "bf16")(w, xs + 2**-9).item() == 1000


@each_format
def test_a_loop_has_the_derivatives_of_its_unrolled_self(fmt):
    def step(state, x):
        return np.tanh(state * x) + state, state / x

    def unrolled(state, xs):
        rows = []
        for x in xs:
            state, row = step(state, x)
            rows.append(row)
        return state, np.stack(rows)

    def derivatives(loop):
        values, pullback = nc.vjp(loop, *point)
        return *pullback(values), *nc.jvp(loop, point, point)[1]

    point = tuple(nc.asarray(x, fmt, device="reference") for x in (X[:8], Y[:24].reshape(3, 8)))
    pairs = zip(derivatives(lambda *args: nc.scan(step, *args)), derivatives(unrolled), strict=True)
    for got, wanted in pairs:
        assert_same_bits(got, wanted)


def network(w, x):
    return np.mean(nc.log_softmax(np.tanh(x @ w * 0.3) ** 3))


W, BATCH = X.reshape(8, 8).astype(np.float32) - 1, Y.reshape(8, 8).astype(np.float32) - 1


@each_format
def test_the_gradient_of_a_narrowed_function_is_that_of_narrow_arrays(fmt):
    w, x = (nc.asarray(values, device="reference") for values in (W, BATCH))
    value, gradient = nc.value_and_grad(nc.narrow(network, fmt))(w, x)
    expected = nc.value_and_grad(network)(w.astype(fmt), x.astype(fmt))
    assert gradient.dtype == np.float32
    assert_same_bits(value, expected[0])
    assert_same_bits(gradient if fmt in WIDE_ENOUGH else gradient.astype(fmt), expected[1])


@pytest.mark.parametrize("fmt", WIDE_ENOUGH, ids=str)
def test_a_narrowed_gradient_rounds_each_step_of_it(fmt):
    """With one use of each value, that is what narrow arrays get too."""
    w, x = (nc.asarray(values, device="reference") for values in (W, BATCH))
    gradient = nc.narrow(nc.grad(network), fmt)(w, x)
    assert gradient.dtype == np.float32
    assert_same_bits(gradient, nc.grad(network)(w.astype(fmt), x.astype(fmt)))


def test_a_narrowed_gradient_keeps_numbers_and_indices_as_its_function_does():
    def normalized(x):
        return np.sum(nc.rms_norm(x, eps=1e-8) * nc.asarray([1, 0], x.dtype))

    x = nc.asarray([0, 0], "f32", device="reference")
    assert nc.narrow(nc.grad(normalized), "f16")(x).tolist() == [10000, 0]

    def picked(table, position):
        return table[(position * 2).astype(np.int64)]

    table = nc.asarray(np.ones(700), "f32", device="reference")
    gradient = nc.narrow(nc.grad(picked), "bf16")(table, nc.asarray(300.5, "f32"))
    assert np.flatnonzero(np.asarray(gradient)).tolist() == [600]  # 300.5 rounds to 300.


def test_keep_names_a_derivative_by_its_type():
    x = nc.asarray(X, "f32", device="reference")
    gradient = nc.grad(lambda x: np.sum(np.sin(x)))
    assert_same_bits(nc.narrow(gradient, "e5m2", keep="gradient of sin")(x), np.cos(x))


def test_a_derivative_has_the_math_mode_of_its_operation():
    def product(a, b):
        with nc.math_mode("pedantic"):
            return np.sum(a @ b)

    graph = nc.jit(nc.grad(product)).trace(W, BATCH)[0].graph
    assert {node.mode for node in graph.nodes if node.op == "call"} == {"pedantic"}


def flip_sign_bit(x):
    return nc.from_bits(x.to_bits() ^ 0x8000, "bf16")


def carry_bits(x):
    def step(_, state):
        return nc.from_bits(state[1], "bf16"), state[0].to_bits()

    return nc.fori_loop(0, 2, step, (x, np.zeros(x.shape, np.uint16)))[0]


@pytest.mark.parametrize(
    "function",
    [
        flip_sign_bit,
        carry_bits,
        lambda x: nc.vmap(flip_sign_bit)(x),
        lambda x: nc.cond(x[0] > 0, lambda: x, lambda: flip_sign_bit(x)),
        lambda x: x.to_bits().astype("f32"),
        lambda x: nc.asarray(np.arange(2.0**16))[x.to_bits()],
        lambda x: nc.quantize(x, "mxint8").dequantize(),
    ],
)
def test_bits_are_an_error_and_never_a_silent_zero(function):
    x = nc.asarray(X, "bf16", device="reference")
    with pytest.raises(nc.Error, match=r"test_rounding.py:\d+.*from the bits or integer codes"):
        nc.grad(lambda x: function(x).sum())(x)
    with pytest.raises(nc.Error, match=r"test_rounding.py:\d+.*from the bits or integer codes"):
        nc.jvp(function, (x,), (x,))


def test_bits_that_no_derivative_passes_through_are_allowed():
    def function(x):
        codes = np.where(x.to_bits() > 0, x, 0) + flip_sign_bit(nc.stop_gradient(x))
        return codes.sum(), flip_sign_bit(x)

    gradient, _ = nc.grad(function, has_aux=True)(nc.asarray([1, 0], "bf16", device="reference"))
    assert gradient.tolist() == [1, 0]
