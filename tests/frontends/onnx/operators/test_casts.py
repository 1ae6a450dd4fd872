"""Cast, CastLike and BitCast, and the sub-byte integers that they brought."""

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from typed_nodes import TypedCall, code_of

import narrowcast as nc

SUB_BYTE = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
EIGHT_BIT = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
]
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)
E8M0 = ml_dtypes.float8_e8m0fnu


def cast(x, dtype, opset=28, **attributes):
    return TypedCall("Cast", x, to=code_of(dtype), opset=opset, **attributes)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", [*EIGHT_BIT, ml_dtypes.bfloat16])
def test_every_half_goes_where_onnx_sends_it(dtype, saturate):
    node = cast(HALVES, dtype, saturate=saturate)
    (result,) = node.run()
    assert result.dtype == dtype
    assert_same_bits(result, node.evaluated()[0])


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]
)
def test_formats_without_nan(dtype):
    numbers = HALVES[~np.isnan(HALVES)]
    assert_same_bits(cast(numbers, dtype).run()[0], numbers.astype(dtype))


def test_saturation_is_only_for_eight_bits():
    assert cast(np.float32([1e6]), np.float16, saturate=1).run()[0] == np.inf


@pytest.mark.parametrize(("opset", "infinity"), [(19, np.nan), (23, np.nan), (24, 240)])
def test_infinity_in_fnuz_by_version(opset, infinity):
    x, dtype = np.float32([np.inf, -1e9]), ml_dtypes.float8_e4m3fnuz
    assert_same_bits(cast(x, dtype, opset).run()[0], [infinity, -240.0])
    like = TypedCall("CastLike", x, np.zeros(0, dtype), opset=opset)
    assert_same_bits(like.run()[0], [infinity, -240.0])


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_round_modes(round_mode, device):
    node = cast(HALVES[:0x7C00], E8M0, round_mode=round_mode)
    assert_same_bits(node.run(device)[0], node.evaluated()[0])


def test_the_ends_of_e8m0():
    x = np.float32([0, 2.0**-130, 3, 1.25 * 2.0**127, np.inf, np.nan])
    low, high, nan = 2.0**-127, 2.0**127, np.nan
    assert_same_bits(cast(x, E8M0).run()[0], [low, low, 4, high, high, nan])
    loose = cast(x, E8M0, saturate=0, round_mode="nearest")
    assert_same_bits(loose.run()[0], [nan, nan, 4, nan, nan, nan])


def test_an_unknown_round_mode():
    with pytest.raises(NotImplementedError, match=r"round_mode.*'sideways'"):
        cast(np.float32([1]), E8M0, round_mode="sideways").run()


@pytest.mark.parametrize("dtype", SUB_BYTE)
def test_sub_byte_integers_wrap_integers_and_saturate_floats(dtype, device):
    limits, integers = ml_dtypes.iinfo(dtype), np.arange(-300, 300)
    (wrapped,) = cast(integers, dtype).run(device)
    assert wrapped.dtype == dtype and wrapped.tobytes() == integers.astype(dtype).tobytes()
    floats = np.float32([*integers / 4, np.nan, np.inf])
    expected = np.trunc(np.nan_to_num(floats)).clip(limits.min, limits.max).astype(dtype)
    assert cast(floats, dtype).run(device)[0].tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", SUB_BYTE)
def test_the_spare_bits_of_a_byte_are_ignored(dtype, device):
    x = np.arange(256, dtype=np.uint8).view(dtype)
    assert_same_bits(cast(x, np.float32).run(device)[0], x.astype(np.float32))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2])
def test_sub_byte_integers_move_and_wrap(dtype, device):
    def function(x):
        return np.concatenate([x.T, x[::-1]]), (x * x - x).astype(np.int32)

    x = np.arange(16).reshape(4, 4).astype(dtype)
    for actual, expected in zip(nc.jit(function, device=device)(x), function(x), strict=True):
        assert actual.dtype == expected.dtype
        assert actual.tolist() == expected.tolist()


def test_sub_byte_integers_meet_other_types_as_bytes():
    x = nc.asarray(np.array([-8, 7], ml_dtypes.int4), device="reference")
    total = x + np.array([3, 3], ml_dtypes.uint2)
    assert (total.dtype, total.tolist()) == (np.int16, [-5, 10])


def test_narrow_keeps_the_type_that_cast_like_names():
    node = TypedCall("CastLike", np.float32([1.1, 1e4]), np.zeros(1, ml_dtypes.float8_e4m3fn))
    assert_same_bits(node.run(fmt="bf16")[0], [1.125, 448])


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (np.uint16, ml_dtypes.bfloat16),
        (np.float16, np.int16),
        (ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz),
        (ml_dtypes.int4, ml_dtypes.float4_e2m1fn),
        (ml_dtypes.float4_e2m1fn, ml_dtypes.int4),
        (ml_dtypes.uint2, ml_dtypes.int2),
        (bool, np.int8),
    ],
)
def test_bit_cast(source, dtype, device):
    x = np.arange(-6, 7).astype(source)
    (result,) = TypedCall("BitCast", x, to=code_of(dtype), opset=26).run(device)
    assert result.dtype == dtype
    assert_same_bits(result, x.view(dtype))


def test_bit_cast_counts_bits_not_bytes():
    with pytest.raises(TypeError, match="as wide as int4; got int8"):
        TypedCall("BitCast", np.zeros(2, ml_dtypes.int4), to=code_of(np.int8), opset=26).run()
