"""Products through NVIDIA's libraries: against stand-ins here, and on a card with `-m gpu`.

Operands are small whole numbers, so a sum is exact in any order, and a result must have the bits
of the exact one, rounded once.
"""

import ml_dtypes
import numpy as np
import pytest
import tools
from backends.gpu.kernels import simulator
from bits import assert_same_bits
from cards import require_libraries
from fake_nvidia_libraries import Libraries
from numpy.lib.array_utils import byte_bounds
from onnx_models import model_of, node, onnxruntime_session

import narrowcast as nc
from narrowcast.backends.gpu.cuda import libraries as vendor
from narrowcast.backends.gpu.cuda.calls import VendorCall
from narrowcast.backends.gpu.executable import GpuExecutable
from narrowcast.backends.gpu.schedule.launches import GpuLaunch
from narrowcast.backends.registry import open_device
from narrowcast.errors import AllocationError, DeviceError
from narrowcast.schedule.stages import walk

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
F16, F32, F64 = np.float16, np.float32, np.float64


class Workspace:
    def __init__(self, nbytes):
        self.data = np.empty(nbytes + 256, np.uint8)
        self.address = self.data.ctypes.data + 255 & -256


class SimulatedCard:
    """Our kernels run in the simulator, and vendor calls in the stand-ins."""

    name, stream, allocate = "cuda", 1, Workspace

    def __init__(self, monkeypatch, capability=90):
        self.libraries, self.target = Libraries(monkeypatch, capability), f"sm_{capability}"
        launch = simulator._Run._launch

        def either(run, step):
            return self._call(run, step) if isinstance(step, VendorCall) else launch(run, step)

        monkeypatch.setattr(simulator._Run, "_launch", either)

    def __call__(self, function, *arguments):
        return simulator.simulate(function, *arguments, target=self.target)

    def _call(self, run, call):
        buffers = [run._data(operand.buffer) for operand in call.operands]
        offsets = (x.offset * data.itemsize for x, data in zip(call.operands, buffers, strict=True))
        addresses = [(x.ctypes.data & -16) + at for x, at in zip(buffers, offsets, strict=True)]
        vendor.prepare(self, call)(addresses)
        b, a, *others = self.libraries.calls[-1].arrays
        for touched, buffer in zip((a, b, *others), buffers, strict=True):
            (first, last), (low, high) = byte_bounds(touched), byte_bounds(buffer)
            assert low <= first <= last <= high


@pytest.fixture
def card(monkeypatch):
    return SimulatedCard(monkeypatch)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    """On a card, a refusal must show, where a user's product would go to the next method."""
    if request.param == "simulated":
        return request.getfixturevalue("card")

    def on_card(function, *arguments):
        target = open_device("cuda").target.name
        require_libraries(*set(steps(function, *arguments, target=target)) - {"kernel"})
        return nc.jit(function, device="cuda")(*arguments)

    monkeypatch.setattr(GpuExecutable, "_despite_refusals", lambda _, attempt: attempt())
    return on_card


@pytest.fixture
def fast():
    """Only this mode sends fp8 to cuBLASLt. It changes nothing else in a lone product."""
    with nc.math_mode("fast"):
        yield


def whole(*shape, dtype=F32, most=3):
    """Aligned as a device's memory is, so that a test decides what is not."""
    values = np.random.default_rng(shape).integers(-most, most + 1, shape)
    return np.asarray(nc.asarray(values, dtype))


def exact(function, *arguments):
    return function(*(x.astype(F64) for x in arguments)) + 0.0


def assert_equal(actual, expected):
    """A library may give an exact zero either sign."""
    assert_same_bits(np.asarray(actual).astype(F64) + 0.0, expected.astype(F64) + 0.0)


def steps(function, *arguments, target="sm_90"):
    """The engine of each leaf of the program, with ours as "kernel"."""
    leaves = walk(simulator.planned(function, *arguments, target=target)[1].steps)
    kinds = (x for x in leaves if isinstance(x, VendorCall | GpuLaunch))
    return [x.plan.engine if isinstance(x, VendorCall) else "kernel" for x in kinds]


@pytest.mark.parametrize(
    ("a_type", "b_type", "result", "expected"),
    [
        (BF16, BF16, BF16, "cuBLAS"),
        (BF16, BF16, F32, "cuBLAS"),
        (BF16, BF16, F16, "cuBLAS kernel"),
        (F16, F16, F16, "cuBLAS"),
        (F16, F16, F32, "cuBLAS"),
        (F32, F32, F32, "cuBLAS"),
        (F64, F64, F64, "cuBLAS"),
        (BF16, F32, F32, "kernel cuBLAS"),
        (E4M3, E4M3, BF16, "cuBLASLt"),
        (E4M3, E5M2, F32, "cuBLASLt"),
        (E5M2, E4M3, F16, "cuBLASLt"),
        (E5M2, E5M2, BF16, "kernel kernel cuBLAS"),
        (np.int8, np.int8, np.int32, "cuBLAS"),
    ],
)
@pytest.mark.usefixtures("fast")
def test_each_pair_of_formats(run, a_type, b_type, result, expected):
    def linear(a, w):
        return nc.matmul(a, w.mT, dtype=result)

    a, w = whole(3, 5, 48, dtype=a_type, most=7), whole(3, 32, 48, dtype=b_type, most=7)
    assert steps(linear, a, w) == expected.split()
    assert_equal(run(linear, a, w), exact(lambda a, w: a @ w.mT, a, w).astype(result))


def test_default_mode_adds_fp8_products_in_float32(run):
    """The fp8 units keep 13 bits below the largest term, and would lose every small one here."""
    a = np.array([[448, *[2.0**-3] * 31]] * 16, E4M3)

    def gram(a):
        return nc.matmul(a, a.T, dtype="f32")

    assert "cuBLASLt" not in steps(gram, a)
    assert_equal(run(gram, a), exact(lambda a: a @ a.T, a))


LAYOUTS = {
    # A product of views of two [2, 3, 32, 32] arrays, and how many copies float32 needs for it.
    "a[0, 0, :7, :16] @ b[0, 0, :16]": 0,
    "a[0, 0, :16, :7].T @ b[1, 2, :16]": 0,
    "a[1, 0, :7] @ b[0, 1, :16].T": 0,
    "a[0, 0].T @ b[0, 0, :16].T": 0,
    "a[0, 0, 1:8, 3:19] @ b[0, 0, 2:18, 5:21]": 0,
    "a[0, 0, ::2] @ b[0, 0]": 0,
    "a[0, 0, 3] @ b[0, 0]": 0,
    "a[0, 0, :, 3] @ b[0, 0].T": 0,
    "a[0, 0] @ b[0, 0, :, 5]": 0,
    "a[0, 0, :, :1] @ b[0, 0, :1]": 0,
    "a[0, 0, 0] @ b[0, 0, :, 0]": 0,
    "a[..., :5, :] @ b": 0,
    "a[0, 0, :5] @ b": 0,
    "a[:, 1, :5] @ b[0, ::2].mT": 0,
    "a[:, :1, :5] @ b[0]": 2,
    "a[..., :5, :].swapaxes(0, 1) @ b.reshape(3, 2, 32, 32)": 1,
    "a[0, ::-1, :5] @ b[0]": 1,
    "a[0, 0, ::-1] @ b[0, 0, :, ::-1]": 2,
    "a[0, 0, :5, ::2] @ b[0, 0, ::2, ::2]": 2,
    "np.broadcast_to(a[0, 0, 0], (5, 32)) @ b[0, 0]": 1,
    "np.lib.stride_tricks.sliding_window_view(a[0, 0, 0], 16) @ b[0, 0, :16]": 1,
    "a[0, 0, :5, ::2] @ b[0, :, :16]": 1,
}


@pytest.mark.parametrize("expression", LAYOUTS)
@pytest.mark.parametrize(("dtype", "result"), [(F32, F32), (E4M3, F32), (np.int8, np.int32)])
@pytest.mark.usefixtures("fast")
def test_every_layout(run, expression, dtype, result):
    left, right = expression.split(" @ ")
    function = eval(f"lambda a, b: nc.matmul({left}, {right}, dtype=result)", globals() | locals())
    a, b = whole(2, 3, 32, 32, dtype=dtype), whole(2, 3, 32, 32, dtype=dtype, most=2)
    assert_equal(run(function, a, b), exact(eval(f"lambda a, b: {expression}"), a, b))
    if dtype == F32:
        assert steps(function, a, b) == ["kernel"] * LAYOUTS[expression] + ["cuBLAS"]


@pytest.mark.usefixtures("fast")
def test_an_argument_that_starts_off_the_alignment_is_copied_where_that_matters(card):
    def linear(a, w):
        return nc.matmul(a, w.T, dtype="f32")

    for dtype, expected in [(E4M3, ["kernel", "cuBLASLt"]), (BF16, ["cuBLAS"])]:
        a, w = whole(65, dtype=dtype)[1:].reshape(4, 16), whole(16, 16, dtype=dtype)
        assert steps(linear, a, w) == expected
        assert_equal(card(linear, a, w), exact(lambda a, w: a @ w.T, a, w))


@pytest.mark.parametrize(("dtype", "engine"), [(E4M3, "cuBLASLt"), (E5M2, "cuBLAS")])
@pytest.mark.usefixtures("fast")
def test_a_weight_is_converted_and_transposed_by_the_weight_store(run, dtype, engine):
    a, w = whole(5, 32, dtype=dtype), whole(32, 16, dtype=dtype)

    def layer(a):
        return nc.matmul(a, w, dtype="f32")

    assert steps(layer, a) == ["kernel"] * (dtype == E5M2) + [engine]
    assert_equal(run(layer, a), exact(np.matmul, a, w))


def test_a_tail_reads_the_accumulator_or_the_rounded_product_as_written(run):
    a, b = np.array([[256, 1]], BF16), np.ones((2, 1), BF16)

    def both(a, b):
        wide = nc.matmul(a, b, dtype="f32")
        return (wide + 1).astype("bf16"), wide.astype("bf16")

    assert [x.item() for x in run(both, a, b)] == [258, 256]
    assert run(lambda a, b: a @ b + 1, a, b).item() == 256
    assert (
        run(lambda a, b: nc.cast(nc.matmul(a, b, dtype="f32"), "bf16", rounding="up"), a, b) == 258
    )


def test_partial_sums_are_not_narrow(run):
    """A long, thin product is what cuBLAS splits along the depth."""
    a, b = whole(2, 2**15, dtype=F16, most=1) + F16(1), whole(2**15, 3, dtype=F16, most=1)
    b[: 2**14] += 8  # Either half alone overflows.
    b[2**14 :] -= 8
    assert_equal(run(np.matmul, a, b), exact(np.matmul, a, b).astype(F16))


def test_float32_is_not_taken_for_tf32(run):
    x = whole(8, 64, 16, 16) + F32(2.0**-14)
    identity = np.eye(64, dtype=F32)
    assert_equal(run(np.matmul, identity, x.reshape(8, 64, 256)), x.reshape(8, 64, 256))
    assert_equal(run(nc.conv, x, identity[..., None, None]), x)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "f16"])
def test_a_precision(run, precision):
    x, w = whole(2, 8, 6, 6), whole(8, 8, 1, 1)
    with nc.math_mode("fast", precision=precision):
        results = run(lambda x, w: (nc.conv(x, w), w[..., 0, 0] @ x.reshape(2, 8, 36)), x, w)
    for result in results:
        assert_equal(result.reshape(x.shape), np.einsum("fc,nchw->nfhw", w[..., 0, 0], x))
    if isinstance(run, SimulatedCard):
        fast = {"tf32": "TF32", "bf16": "16BF", "f16": "16F"}[precision]
        computes = ["TF32" if precision == "tf32" else "32F", f"32F_FAST_{fast}"]
        assert [call.compute for call in run.libraries.calls] == computes


def test_a_card_without_tf32_rounds_the_operands_itself(monkeypatch):
    a, b = np.full((2, 1), 1 + 2.0**-11 + 2.0**-20, F32), np.ones((1, 2), F32)
    with nc.math_mode("fast:tf32"):
        assert_equal(SimulatedCard(monkeypatch, 75)(np.matmul, a, b), np.full((2, 2), 1 + 2.0**-10))


def test_a_half_precision_accumulator(run):
    a, b = whole(5, 16, dtype=F16), whole(16, 8, dtype=F16)

    def product(a, b):
        return nc.matmul(a, b, accumulate="f16")

    assert steps(product, a, b) == ["kernel"]
    with nc.math_mode("fast"):
        assert steps(product, a, b) == ["cuBLAS"]
        assert_equal(run(product, a, b), exact(np.matmul, a, b))


def test_products_in_loops_branches_and_pedantic_blocks(run):
    def program(x, ws):
        x, _ = nc.scan(lambda x, w: (x @ w, None), x, ws)
        x = nc.cond(x[0, 0] < 1e9, lambda x: x @ ws[0].T, lambda x: x, x)
        with nc.math_mode("pedantic"):
            return x @ ws[1]

    x, ws = whole(3, 4), whole(2, 4, 4)
    assert steps(program, x, ws).count("cuBLAS") == 2
    assert_equal(run(program, x, ws), x @ ws[0] @ ws[1] @ ws[0].T @ ws[1])


CONVOLUTIONS = [
    ((2, 3, 9, 8), (4, 3, 3, 2), {}, BF16, "cuDNN"),
    ((1, 3, 9, 8), (4, 3, 3, 3), {"padding": (1, 2), "stride": (2, 3)}, F16, "cuDNN"),
    ((3, 6, 9, 8), (4, 3, 2, 3), {"groups": 2, "dilation": (3, 2), "padding": 1}, F32, "cuDNN"),
    ((1, 4, 5, 5), (8, 1, 3, 3), {"groups": 4, "padding": (2, 0)}, F32, "cuDNN"),
    ((2, 4, 11), (2, 2, 4), {"groups": 2, "stride": 2, "padding": 3}, F64, "cuDNN"),
    ((2, 2, 4, 5, 6), (3, 2, 2, 1, 3), {"padding": (1, 0, 1), "stride": (1, 2, 1)}, F32, "cuDNN"),
    ((1, 1, 3, 3), (1, 1, 3, 3), {}, F32, "cuDNN"),
    ((2, 3, 5, 5), (4, 3, 2, 2), {"padding": ((0, 1), (1, 1))}, F32, "kernel kernel cuDNN"),
    ((2, 3, 5, 5), (4, 3, 2, 2), {"dtype": "f32"}, BF16, "kernel kernel cuDNN"),
    ((2, 3, 5, 5), (4, 3, 2, 2), {"padding": 1}, E4M3, "kernel kernel cuDNN kernel"),
    ((2, 4, 5, 5), (4, 4, 2, 2), {"dtype": "int32"}, np.int8, "kernel kernel cuBLAS"),
    ((2, 2, 3, 3, 3, 3), (3, 2, 2, 2, 2, 2), {}, F32, "kernel cuBLAS"),
]


@pytest.mark.parametrize(("image", "filters", "options", "dtype", "expected"), CONVOLUTIONS)
def test_convolutions(run, image, filters, options, dtype, expected):
    def convolve(x, w):
        return nc.conv(x, w, **options)

    x, w = whole(*image, dtype=dtype), whole(*filters, dtype=dtype)
    assert steps(convolve, x, w) == expected.split()
    assert_equal(run(convolve, x, w), np.asarray(nc.jit(convolve, device="reference")(x, w)))


def test_convolutions_of_views_and_their_derivatives_and_batches(run):
    def convolve(x, w):
        return nc.conv(x.transpose(0, 3, 1, 2), w[..., ::-1], padding=1, groups=2)

    def program(x, w):
        gradients = nc.grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1))(x, w)
        return *gradients, nc.vmap(convolve, (None, 0))(x, np.stack([w, -w]))

    x, w = whole(2, 4, 4, 4), whole(2, 2, 2, 2)
    assert {"cuDNN", "cuBLAS"} <= set(steps(program, x, w))
    expected = nc.jit(program, device="reference")(x, w)
    for actual, wanted in zip(run(program, x, w), expected, strict=True):
        assert_equal(actual, np.asarray(wanted))


def test_a_tangent_and_a_stack_of_filters_stay_convolutions(run):
    def tangent(x, w):
        return nc.jvp(lambda x: nc.conv(x, w, padding=1), (x,), (x,))[1]

    def stacked(x, w):
        return nc.vmap(nc.conv, (None, 0))(x, w.reshape(2, 2, 3, 2, 2))

    x, w = whole(1, 3, 5, 5), whole(4, 3, 2, 2)
    for program in (tangent, stacked):
        assert steps(program, x, w) == ["cuDNN"]
        assert_equal(run(program, x, w), np.asarray(nc.jit(program, device="reference")(x, w)))


@pytest.mark.parametrize(("fmt", "name"), [("f16", "float16"), ("bf16", "bfloat16")])
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 1, 1, 1]], ids=["even", "uneven"])
def test_an_onnx_convolution_with_a_bias(run, fmt, name, pads):
    x, weights = whole(2, 4, 6, 6), {"w": whole(6, 2, 3, 3), "b": whole(6)}
    convolution = node("Conv", "x w b", "y", group=2, pads=pads, strides=[2, 1])
    proto = model_of([convolution], {"x": (F32, x.shape)}, weights=weights)
    model = nc.narrow(nc.onnx.load(proto), fmt)
    plan = f"cuDNN convolution: {name} x {name}, compute 32F, accumulate float32, result {name}"
    assert plan in model.lower({"x": x}, target="sm_90").graph
    (expected,) = onnxruntime_session(proto).run(None, {"x": x})
    assert_equal(run(lambda x: model({"x": x})["y"], x), expected)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("channels", [2, 64])
def test_a_bias_meets_the_sums_before_they_are_rounded(run, channels, is_constant):
    """The sum is 257, which alone would round to 256, and then to 256 again with the bias."""
    x, w = np.zeros((2, channels, 8, 8), BF16), np.ones((channels, channels, 1, 1), BF16)
    x[:, 0], x[:, 1] = 256, 1
    own = np.ones(channels, BF16)
    own.flags.writeable = False
    proto = model_of(
        [node("Conv", "x w b", "y")],
        {
            "x": (BF16, x.shape),
            "w": (BF16, w.shape),
            **({} if is_constant else {"b": (BF16, own.shape)}),
        },
        weights={"b": own} if is_constant else None,
        opset=22,
    )
    model = nc.onnx.load(proto)

    def layer(x, w, b):
        return model({"x": x, "w": w} | ({} if is_constant else {"b": b}))["y"]

    assert steps(layer, x, w, own) == ["cuDNN"]
    assert_equal(run(layer, x, w, own), np.full(x.shape, 258.0))


@pytest.mark.parametrize(
    "layer",
    [
        lambda total, bias: (total + bias[:4].astype("f32")).astype("bf16"),
        lambda total, bias: (total + bias[:4, None, None].astype("f32") / 512).astype("bf16"),
        lambda total, bias: (total + bias[:4, None, None].astype("f32")).astype("bf16") - total,
    ],
    ids=["along the rows", "not narrow", "sums that are read again"],
)
def test_what_is_not_a_bias_stays_out_of_the_convolution(run, layer):
    def function(x, w, bias):
        return layer(nc.conv(x, w, dtype="f32"), bias)

    arguments = whole(2, 3, 4, 4, dtype=BF16), whole(4, 3, 1, 1, dtype=BF16), whole(9, dtype=BF16)
    expected = nc.jit(function, device="reference")(*arguments)
    assert_equal(run(function, *arguments), np.asarray(expected))


@pytest.mark.usefixtures("fast")
def test_a_library_without_an_algorithm_refuses(card):
    card.libraries.algorithms = 0
    x = whole(1, 16, 16, dtype=E4M3)
    for function, engine in [(np.matmul, "cuBLASLt"), (nc.conv, "cuDNN")]:
        with pytest.raises(vendor.Refusal, match=f"{engine} failed for .*test_libraries.py"):
            card(lambda x, function=function: function(x, x), x)
    assert card.libraries.calls == []


@pytest.mark.parametrize(
    ("status", "error"), [("NOT_SUPPORTED", DeviceError), ("ALLOC_FAILED", AllocationError)]
)
def test_a_status_at_run_time_is_an_error(card, status, error):
    their_error = tools.module("nvmath.bindings.cublas").cuBLASError
    card.libraries.refusal = their_error.__new__(their_error, f"CUBLAS_STATUS_{status}")
    with pytest.raises(error, match=f"cuBLAS failed for matmul.*{status}"):
        card(np.matmul, whole(2, 2), whole(2, 2))
