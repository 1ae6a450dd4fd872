"""Quantization, and products of codes. Integer results must match exactly."""

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from typed_nodes import TypedCall, code_of

import narrowcast as nc

BFLOAT16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
INTEGERS = [np.uint8, np.int8, np.int16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2]
FLOATS = [E4M3, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e3m2fn]
GRANULARITIES = [((), {}), ((5,), {"axis": -2}), ((2, 5, 3), {"axis": 2, "block_size": 4})]


@pytest.fixture
def random():
    return np.random.default_rng(0)


def codes(random, dtype, *shape):
    if dtype in FLOATS:
        return random.uniform(-6, 6, shape).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return random.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(random, *shape):
    return random.uniform(0.01, 0.1, shape).astype(np.float32)


def assert_same(actual, expected):
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES)
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_there_and_back(dtype, shape, attributes, random):
    x, scale = random.normal(0, 0.5, (2, 5, 10)).astype(np.float32), scales(random, *shape)
    zero = None if dtype in FLOATS else codes(random, dtype, *shape)
    there = TypedCall(
        "QuantizeLinear", x, scale, zero, opset=28, output_dtype=code_of(dtype), **attributes
    )
    assert_same(there.run(), there.evaluated())
    back = TypedCall("DequantizeLinear", *there.run(), scale, zero, opset=28, **attributes)
    assert_same(back.run(), back.evaluated())


def test_ties_go_to_even_before_the_zero_point(device):
    x = np.float32([0.5, 1.5, 2.5, -0.5, 1e30, -np.inf])
    node = TypedCall("QuantizeLinear", x, np.float32(1), np.uint8(3), opset=10)
    assert node.run(device)[0].tolist() == [3, 5, 5, 3, 255, 0]


@pytest.mark.parametrize(
    ("opset", "precision", "expected"), [(21, None, 2731), (23, None, 2730), (23, np.float32, 2731)]
)
def test_the_precision_of_the_division(opset, precision, expected):
    """8192 / 3 is 2730.67, and float16 has only even numbers there."""
    inputs = np.float16([8192]), np.float16(3), np.int16(0)
    node = TypedCall(
        "QuantizeLinear", *inputs, opset=opset, precision=precision and code_of(precision)
    )
    assert node.run()[0].tolist() == [expected]


def test_dequantizing_to_another_type_with_e8m0_scales():
    x = np.array([[0.5, 6, -3, 1]], ml_dtypes.float4_e2m1fn)
    scale = np.array([[2.0**-20, 2.0**30]], ml_dtypes.float8_e8m0fnu)
    node = TypedCall(
        "DequantizeLinear", x, scale, opset=24, block_size=2, output_dtype=code_of(BFLOAT16)
    )
    expected = np.array([[2.0**-21, 6 * 2.0**-20, -3 * 2.0**30, 2.0**30]], BFLOAT16)
    assert_same(node.run(), [expected])


@pytest.mark.parametrize("opset", [21, 25])
@pytest.mark.parametrize("dtype", [np.int16, E4M3])
def test_narrow_rounds_only_the_operands_of_quantization(dtype, opset, random):
    x, scale = random.normal(0, 30, 500).astype(np.float32), np.float32(0.037)
    rounded = [each.astype(BFLOAT16).astype(np.float32) for each in (x, scale)]
    node = TypedCall("QuantizeLinear", x, scale, np.zeros((), dtype), opset=opset)
    expected = TypedCall("QuantizeLinear", *rounded, np.zeros((), dtype)).evaluated()
    assert_same(node.run(fmt="bf16"), expected)


def test_narrow_dequantizes_with_one_rounding(random):
    x, scale = codes(random, np.int8, 500), np.float32(0.037)
    (result,) = TypedCall("DequantizeLinear", x, scale, np.int8(-128)).run(fmt="f16")
    assert_same_bits(result, ((x + 128.0) * float(np.float16(scale))).astype(np.float16))
    (result,) = TypedCall("DequantizeLinear", x * np.int16(7), scale).run(fmt="bf16")
    assert_same_bits(result, (x * 7.0 * float(scale.astype(BFLOAT16))).astype(BFLOAT16))


@pytest.mark.parametrize(
    ("scale", "attributes"), [((4,), {}), ((2, 2), {"block_size": 3}), ((2, 3), {})]
)
def test_scales_that_do_not_fit(scale, attributes):
    node = TypedCall("QuantizeLinear", np.ones((2, 3), "f4"), np.ones(scale, "f4"), **attributes)
    with pytest.raises(ValueError, match=r"expected one scale.*of \(2, 3\)"):
        node.run()


@pytest.mark.parametrize("centre", [-9, 0.3, 9])
def test_dynamic_quantization(centre, random, device):
    node = TypedCall(
        "DynamicQuantizeLinear", random.normal(centre, 1, (7, 99)).astype("f4"), outputs=3
    )
    assert_same(node.run(device), node.expected())


@pytest.mark.parametrize(
    ("left", "right", "left_zero", "right_zero"),
    [
        ((2, 7, 300), (300, 19), (), (19,)),
        ((1, 40), (40, 3), None, None),
        ((7, 40), (40, 7), (7,), ()),
        ((2, 7, 40), (2, 40, 5), (2, 7, 1), (2, 1, 5)),
        ((40,), (40, 5), (), (1,)),
        ((3, 40), (40,), (), ()),
    ],
)
@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_products(types, left, right, left_zero, right_zero, random, device):
    a, b = codes(random, types[0], *left), codes(random, types[1], *right)
    a_zero = None if left_zero is None else codes(random, types[0], *left_zero)
    b_zero = None if right_zero is None else codes(random, types[1], *right_zero)
    node = TypedCall("MatMulInteger", a, b, a_zero, b_zero, fixed=(1, 3))
    if a_zero is not None:
        a = a.astype(np.int32) - (a_zero[:, None] if a_zero.ndim == 1 else a_zero)
        b = b.astype(np.int32) - b_zero
    assert_same(node.run(device), [a.astype(np.int32) @ b])


def test_weights_stay_eight_bit_and_are_packed_once(random):
    a, b = codes(random, np.uint8, 9, 64), codes(random, np.int8, 64, 128)
    node = TypedCall("MatMulInteger", a, b, np.uint8(7), np.int8(3), fixed=(1,))
    node.proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    model = nc.onnx.load(node.proto)
    model({"x0": a}), model({"x0": a[:5]})
    stored = model._programs.weights._arrays.values()
    assert [(x.dtype, x.size) for x in stored if x.size > 1] == [(np.int8, b.size)]


@pytest.mark.parametrize("columns", [(), (9,)])
@pytest.mark.parametrize("left", [(2, 6, 30), (30,)])
def test_quantized_products(left, columns, random):
    a = codes(random, np.uint8, *left), scales(random), codes(random, np.uint8)
    b = codes(random, np.uint8, 30, 9), scales(random, *columns), codes(random, np.uint8, *columns)
    node = TypedCall("QLinearMatMul", *a, *b, np.float32(3), np.uint8(120))
    assert len(np.unique(node.run()[0])) > 5
    assert_same(node.run(), node.expected())


def test_quantized_products_of_floats(random):
    a, b, zero = codes(random, E4M3, 4, 8), codes(random, E4M3, 8, 3), np.zeros((), E4M3)
    half = np.float32(0.5)
    node = TypedCall("QLinearMatMul", a, half, zero, b, half, zero, np.float32(2), zero)
    assert_same(node.run(), [(a.astype("f4") @ b.astype("f4") / 8).astype(E4M3)])


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [1, 0, 2, 1], "strides": [2, 1]},
        {"auto_pad": "SAME_LOWER"},
        {"group": 2, "dilations": [2, 1]},
    ],
)
def test_convolutions(attributes, random, device):
    x, x_zero = codes(random, np.uint8, 2, 4, 9, 8), np.uint8(99)
    w, w_zero = codes(random, np.uint8, 6, 4 // attributes.get("group", 1), 3, 2), np.uint8(140)
    node = TypedCall("ConvInteger", x, w, x_zero, w_zero, **attributes)
    assert_same(node.run(device), node.expected())
    inputs = x, scales(random), x_zero, w, scales(random, 6), w_zero, np.float32(3), np.uint8(9)
    node = TypedCall("QLinearConv", *inputs, np.arange(6, dtype="i4") * 9000, **attributes)
    assert_same(node.run(device), node.expected())


@pytest.mark.parametrize(
    ("layout", "size"),
    {
        "q4_0": 18,
        "q4_1": 20,
        "q5_0": 22,
        "q5_1": 24,
        "q8_0": 34,
        "q8_1": 36,
        "iq4_nl": 18,
        "mxfp4": 17,
        "q2_k": 84,
        "q4_k": 144,
        "q6_k": 210,
    }.items(),
)
def test_gguf_layouts(layout, size, random):
    x = codes(random, np.uint8, 1200 * size)
    shape = [600, 512 if layout.endswith("_k") else 64]
    node = TypedCall("DequantizePacked", x, opset=29, format=f"gguf:{layout}", shape=shape)
    assert_same(node.run(), node.evaluated())


def test_other_gguf_layouts_are_refused():
    x = np.zeros(176, np.uint8)
    with pytest.raises(NotImplementedError, match="got 'gguf:q5_k'"):
        TypedCall("DequantizePacked", x, opset=29, format="gguf:q5_k", shape=[256]).run()
