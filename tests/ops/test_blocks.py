import math
from dataclasses import replace
from fractions import Fraction

import gfloat
import gfloat.formats
import numpy as np
import oracle
import pytest
from bits import assert_same_bits, values_of

import narrowcast as nc
from narrowcast.formats import as_format
from narrowcast.formats.blocks import BLOCK_FORMATS
from narrowcast.ops.blocks import round_to_blocks

F32, E4M3 = as_format("f32"), as_format("e4m3fn")
# The element format, its largest value, and the size of a block.
LAYOUTS = {
    "mxfp8_e4m3": (E4M3, 448, 32),
    "mxfp8_e5m2": (as_format("e5m2"), 57344, 32),
    "mxfp6_e2m3": (as_format("e2m3fn"), 7.5, 32),
    "mxfp6_e3m2": (as_format("e3m2fn"), 28, 32),
    "mxfp4": (as_format("e2m1fn"), 6, 32),
    "mxint8": (nc.Format(1, 7, bias=0, specials="finite"), 127 / 64, 32),
    "nvfp4": (as_format("e2m1fn"), 6, 16),
}
each_block_format = pytest.mark.parametrize("name", BLOCK_FORMATS)


def exact_scale(peak, name, scale_rounding, tensor_scale):
    top = Fraction(LAYOUTS[name][1])
    if name == "nvfp4":
        mode = "up" if scale_rounding == "up" else "nearest_even"
        return max(oracle.round_exact(peak / top / tensor_scale, E4M3, mode, True), 2.0**-9)
    # Down: the peak stays below the binade after the top one. Up: it stays within the range.
    beyond = Fraction(2) ** math.frexp(top)[1]
    for exponent in range(-127, 128):
        scaled = peak / Fraction(2) ** exponent
        if scaled <= top if scale_rounding == "up" else scaled < beyond:
            break
    return 2.0**exponent


def exact_quantize(row, name, scale_rounding="down", rounding="nearest_even"):
    """The scales of a vector, its tensor scale, and the exact values that it gets."""
    element, top, size = LAYOUTS[name]
    blocks = [row[start : start + size] for start in range(0, len(row), size)]
    peaks = [
        Fraction(max(map(abs, block))) if all(map(math.isfinite, block)) else None
        for block in blocks
    ]
    outer = Fraction(1)
    if name == "nvfp4":
        mode = "up" if scale_rounding == "up" else "nearest_even"
        ideal = max(filter(None, peaks), default=Fraction(0)) / (6 * 448)
        outer = Fraction(max(oracle.round_exact(ideal, F32, mode, True), 2.0**-149))
    scales, values = [], []
    for block, peak in zip(blocks, peaks, strict=True):
        scales.append(math.nan if peak is None else exact_scale(peak, name, scale_rounding, outer))
        for number in block:
            if peak is None:
                values.append(math.nan)
                continue
            scaled = Fraction(number) / Fraction(scales[-1]) / outer if number else number
            value = oracle.round_exact(scaled, element, rounding, saturate=True)
            value = min(max(value, -2), top) + 0.0 if name == "mxint8" else value
            values.append(value * scales[-1] * float(outer))
    return scales, float(outer), np.array(values)


def awkward_row(dtype):
    """Blocks of every magnitude and with every special value, and a short one at the end."""
    draw, limits = np.random.default_rng(0), np.finfo(dtype)
    ties = np.arange(32) / 4 * (-1) ** np.arange(32)
    blocks = [draw.normal(size=32) * 2.0**power for power in (-140, -126, -20, 0, 3, 9)]
    blocks += [ties, ties * 6 / 7.75, np.zeros(32), -np.zeros(32), ties * 448 / 7.75]
    blocks += [[special, *ties[1:]] for special in (math.nan, math.inf, -math.inf)]
    blocks += [[1000, limits.smallest_subnormal, -limits.smallest_subnormal, *ties[3:]]]
    blocks += [np.nextafter(ties.astype(dtype), way) for way in (-9, 9)]
    blocks += [[np.nextafter(dtype(-4), 0), *ties[1:] / 4], draw.normal(size=5)]
    return np.concatenate(blocks).astype(dtype)


def check_exactly(row, name, devices=("cpu", "reference"), **options):
    scales, tensor_scale, values = exact_quantize(values_of(row).tolist(), name, **options)
    for device in devices:
        blocks = nc.quantize(nc.asarray(row, device=device), name, **options)
        assert_same_bits(blocks.scales, scales, device)
        assert_same_bits(blocks.dequantize("f64"), values, device)
        assert (
            blocks.tensor_scale is None if name != "nvfp4" else blocks.tensor_scale == tensor_scale
        )
    return blocks, values


@each_block_format
@pytest.mark.parametrize("scale_rounding", ["down", "up"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_against_exact_fractions(name, scale_rounding, dtype):
    row, limits = awkward_row(dtype), np.finfo(dtype)
    check_exactly(row, name, scale_rounding=scale_rounding)
    for extreme in (limits.max, limits.smallest_subnormal, 0):
        ends = np.resize(np.array([extreme, -extreme / 3, 0], dtype), row.size)
        check_exactly(ends, name, ["cpu"], scale_rounding=scale_rounding)


@pytest.mark.parametrize("name", ["mxfp8_e5m2", "mxint8", "nvfp4"])
@pytest.mark.parametrize("rounding", oracle.MODES[1:])
def test_rounding_modes(name, rounding):
    check_exactly(awkward_row(np.float32), name, rounding=rounding)


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "mxint8", "nvfp4"])
def test_narrow_and_integer_sources_and_results(name):
    row = awkward_row(np.float32)
    blocks, values = check_exactly(nc.asarray(row, "bf16"), name, ["cpu"])
    for fmt in map(as_format, ("f32", "bf16", "f16")):
        assert_same_bits(blocks.dequantize(fmt), oracle.round_array(values, fmt))
    assert blocks.dequantize().dtype == F32
    check_exactly(np.array([2**62 - 1, 2**60 + 2**56 + 1, 2**61 + 2**54 + 1, -3]), name, ["cpu"])


@pytest.mark.parametrize("name", [name for name in BLOCK_FORMATS if name != "nvfp4"])
def test_against_gfloat(name):
    info = getattr(gfloat.formats, f"format_info_{name.replace('mxfp4', 'mxfp4_e2m1')}")
    draw = np.random.default_rng(1)
    x = draw.normal(size=(60, 32)) * 2.0 ** draw.integers(-135, 120, (60, 1))
    x[0], x[1, 0] = 0, -1.999 * 2.0**120
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x]
    assert np.array_equal(values_of(nc.quantize(x, name).dequantize("f64")), expected)


@each_block_format
def test_rounding_scales_up_clamps_nothing(name):
    x = np.random.default_rng(2).uniform(0, 9, (50, 32)).astype(np.float32)
    raised = nc.quantize(x, name, scale_rounding="up", rounding="up").dequantize("f64")
    assert np.all(np.asarray(raised) >= x)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis(name, axis, device):
    x = np.random.default_rng(3).normal(size=(33, 64, 5)).astype(np.float32)
    blocks = nc.quantize(nc.asarray(x, device=device), name, axis=axis)
    last = nc.quantize(np.ascontiguousarray(np.moveaxis(x, axis, -1)), name)
    assert blocks.shape == blocks.elements.shape == x.shape
    assert blocks.scales.shape[axis] == math.ceil(x.shape[axis] / LAYOUTS[name][2])
    assert_same_bits(blocks.scales, np.moveaxis(np.asarray(last.scales), -1, axis))
    assert_same_bits(blocks.dequantize(), np.moveaxis(np.asarray(last.dequantize()), -1, axis))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 40)])
def test_empty_arrays(name, shape, device):
    assert nc.quantize(nc.asarray(np.zeros(shape), device=device), name).dequantize().shape == shape


@pytest.mark.parametrize("name", ["mxfp4", "mxint8", "nvfp4"])
def test_stochastic_rounding_is_unbiased_and_repeatable(name):
    x = np.tile(np.float32([6, 0.7, -2.3]), (20_000, 1))

    def trip(x, seed):
        return nc.quantize(x, name, rounding="stochastic", seed=seed).dequantize()

    result = np.asarray(trip(x, 1))
    step = np.ptp(result, axis=0)[1:]
    assert np.all(np.abs(result.mean(axis=0, dtype=float) - x[0])[1:] < 0.02 * step)
    assert_same_bits(nc.jit(trip, device="reference")(x, 1), result)
    assert not np.array_equal(values_of(nc.jit(trip)(x, 2)), result)


def test_stochastic_noise_follows_the_row_major_index():
    x = np.random.default_rng(4).uniform(4, 6, (40, 7)).astype(np.float32)
    blocks = nc.quantize(x, "mxfp4", axis=0, rounding="stochastic", seed=5)
    assert_same_bits(blocks.elements, nc.cast(x, "e2m1fn", rounding="stochastic", seed=5))


@pytest.mark.parametrize("name", ["mxfp6_e3m2", "nvfp4"])
def test_through_jit(name, device):
    x = np.random.default_rng(5).normal(size=(40, 40)).astype(np.float32)
    returned = nc.jit(lambda x: {"w": nc.quantize(x, name, axis=0)}, device=device)(x)["w"]
    assert repr(returned) == f"BlockArray(shape=(40, 40), format={name}, axis=0)"
    decode = nc.jit(lambda blocks: blocks.dequantize(), device=device)
    expected = nc.quantize(x, name, axis=0).dequantize()
    assert_same_bits(decode(returned), expected)
    assert_same_bits(decode(nc.quantize(x.T, name)), expected.T)
    assert_same_bits(nc.jit(lambda: decode(returned), device=device)(), expected)
    assert_same_bits(nc.jit(lambda x: round_to_blocks(x, returned.format, 0))(x), expected)


def test_narrow_leaves_scales_alone():
    x = np.float32([6, 4, -1]) * 2**-24  # Their scale is subnormal in f16.
    blocks = nc.quantize(x / 2**10, "mxfp4")
    assert_same_bits(nc.narrow(lambda b: b.dequantize(), "f16")(blocks), x / 2**10)
    assert_same_bits(nc.narrow(lambda x: nc.quantize(x, "mxfp8_e4m3").dequantize(), "f16")(x), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_format": "e4m3fn"}, "one of mxfp8_e4m3"),
        ({"scale_rounding": "nearest"}, "'down' or 'up'"),
        ({"rounding": "even"}, "nearest_even"),
        ({"rounding": "stochastic"}, "needs a seed"),
        ({"axis": 1}, "rank 1"),
        ({"x": 1.0}, "rank 0"),
        ({"x": [1j]}, "complex"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(nc.Error, match=message):
        nc.quantize(**{"x": [1.0], "block_format": "MXFP4"} | options)


@pytest.mark.parametrize("use", [np.asarray, np.sum, lambda blocks: blocks @ np.ones(64)])
def test_numpy_is_told_to_dequantize(use):
    with pytest.raises(nc.Error, match="dequantize"):
        use(nc.quantize(np.ones(64), "mxfp4"))


def test_bad_dequantizing():
    blocks = nc.quantize(np.ones(64), "mxfp4")
    with pytest.raises(nc.Error, match="float format"):
        blocks.dequantize(np.int8)
    with pytest.raises(nc.Error, match=r"scales of shape \(2,\)"):
        replace(blocks, scales=blocks.scales[:1]).dequantize()
