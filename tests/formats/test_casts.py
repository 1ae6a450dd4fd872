"""Casts against exact fractions: every kind of format, source, rounding mode and target."""

import math
import random
from fractions import Fraction

import numpy as np
import oracle
import pytest
from bits import assert_same_bits
from formats.samples import (
    COMMON,
    DEVICES,
    FEW,
    INTEGERS,
    NAMED,
    OTHER_TARGETS,
    SETTINGS,
    UNUSUAL,
    array_of,
    boundaries,
    check,
    each_format,
    edge_codes,
    random_format,
    sample_values,
)

import narrowcast as nc
from narrowcast.formats import as_format

# Every mode is tried between every two formats, even where it has nothing to round.
pytestmark = pytest.mark.filterwarnings("ignore:.* has no effect")


def check_casts(sources, fmt, back_ends=DEVICES, settings=SETTINGS):
    def casts(*arrays):
        return {
            f"{x.dtype} {mode} {saturate=}": nc.cast(x, fmt, rounding=mode, saturate=saturate)
            for x in arrays
            for mode, saturate in settings
        }

    expected = {
        f"{nc.asarray(x).dtype} {mode} {saturate=}": oracle.round_array(x, fmt, mode, saturate)
        for x in sources
        for mode, saturate in settings
    }
    check(casts, sources, expected, back_ends)


def float_sources(fmt):
    return [boundaries(fmt, source) for source in (np.float32, np.float64)]


def integer_source(dtype, fmt):
    """Powers of two, and the ties of `fmt` above them, each with its neighbours."""
    limits, choose, numbers = np.iinfo(dtype), random.Random(0), {0, 2, 5, 6}
    for power in range(limits.bits + 1):
        step = 2 ** max(power - fmt.mantissa_bits, 0)
        anywhere = choose.randrange(2**power, 2 ** (power + 1)) // step * step
        numbers |= {2**power, 2**power + step // 2, anywhere + step // 2}
    near = {
        sign * number + offset for number in numbers for sign in (1, -1) for offset in (-1, 0, 1)
    }
    return np.array(sorted(x for x in near if limits.min <= x <= limits.max), dtype)


@each_format(NAMED + UNUSUAL, random_count=10, slow_count=140)
def test_codes_have_their_values_and_come_back(fmt):
    magnitudes = 2 ** (fmt.exponent_bits + fmt.mantissa_bits)
    codes = range(magnitudes)
    if magnitudes > 2**15:
        last = oracle.largest_code(fmt)
        codes = [*edge_codes(fmt, 500), *codes[last + 1 : last + 3], magnitudes - 1]
    codes = np.array([sign + code for sign in {0, fmt.signed * magnitudes} for code in codes], "u8")
    values = np.array([oracle.value_of(code, fmt) for code in codes])
    array = nc.from_bits(codes, fmt)
    assert_same_bits(array, values)
    for name, run in DEVICES.items():
        decoded, encoded = run(lambda x, y: (x.astype("f64"), y.astype(fmt)), array, values)
        assert_same_bits(decoded, values, name)
        written = [oracle.value_of(code, fmt) for code in np.asarray(encoded.to_bits())]
        assert_same_bits(written, values, name)


@each_format(NAMED + UNUSUAL, random_count=10, slow_count=140)
def test_floats_round_in_every_mode(fmt):
    check_casts(float_sources(fmt), fmt)


@pytest.mark.parametrize("source", [np.float32, np.float64])
@each_format(map(as_format, ["bf16", "f16", "tf32"]))
def test_every_midpoint_of_the_larger_named_formats(fmt, source):
    """Too many for fractions, so the answers are read off the sorted list of values."""
    values = np.array([oracle.value_of(code, fmt) for code in range(oracle.largest_code(fmt) + 1)])
    low, high = values[:-1], values[1:]
    even, odd = (np.where(np.arange(low.size) % 2 == bit, low, high) for bit in (0, 1))
    middle = ((low + high) / 2).astype(source)
    x = np.stack(
        [low.astype(source), np.nextafter(middle, 0), middle, np.nextafter(middle, np.inf)]
    )
    inward, outward = np.stack([low] * 4), np.stack([low, high, high, high])
    magnitudes = {
        "nearest_even": 2 * [np.stack([low, low, even, high])],
        "nearest_away": 2 * [np.stack([low, low, high, high])],
        "odd": 2 * [np.stack([low, odd, odd, odd])],
        "toward_zero": [inward, inward],
        "up": [outward, inward],
        "down": [inward, outward],
    }
    check(
        lambda x: {mode: nc.cast(x, fmt, rounding=mode) for mode in magnitudes},
        [np.stack([x, -x])],
        {mode: np.stack([plus, -minus]) for mode, (plus, minus) in magnitudes.items()},
    )


@each_format(FEW, slow_count=20)
def test_other_targets_round_alike(fmt):
    settings = [("nearest_even", False), ("nearest_even", True), ("up", False)]
    check_casts(float_sources(fmt), fmt, OTHER_TARGETS, settings)


@each_format(FEW, random_count=4, slow_count=36)
def test_64_bit_integers_round_in_every_mode(fmt):
    check_casts([integer_source(dtype, fmt) for dtype in ("int64", "uint64")], fmt)


@each_format(map(as_format, ["bf16", "f32", "e4m3fn"]))
@pytest.mark.thorough
def test_smaller_integers_and_bools_round_in_every_mode(fmt):
    sources = [integer_source(dtype, fmt) for dtype in INTEGERS if dtype.itemsize < 8]
    check_casts([*sources, np.array([False, True])], fmt)


@each_format(map(as_format, ["bf16", "f16", "f32", "f64"]))
def test_integers_round_alike_on_other_targets(fmt):
    sources = [integer_source(dtype, fmt) for dtype in INTEGERS]
    check_casts(sources, fmt, OTHER_TARGETS, [("nearest_even", False)])


@each_format(FEW, random_count=3, slow_count=20)
def test_casts_between_any_two_formats(fmt):
    values = sample_values(fmt)
    targets = COMMON + UNUSUAL + [random_format(seed) for seed in range(3)]
    choose = random.Random(str(fmt))
    casts = [(target, "nearest_even", False) for target in targets]
    casts += [(target, *choose.choice(SETTINGS)) for target in choose.sample(targets, 4)]
    check(
        lambda x: {
            f"{target} {mode} {saturate}": nc.cast(x, target, rounding=mode, saturate=saturate)
            for target, mode, saturate in casts
        },
        [array_of(values, fmt)],
        {" ".join(map(str, cast)): oracle.round_array(values, *cast) for cast in casts},
    )


@each_format([*COMMON, nc.Format(11, 40), nc.Format(4, 3, specials="fnuz")])
def test_floats_truncate_and_saturate_to_integers(fmt):
    powers = np.array([2.0**bits for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)])
    near = np.concatenate([powers + offset for offset in (-1, -0.5, 0, 0.5, 1)])
    near = np.concatenate([near, np.nextafter(powers, 0), -near])
    rounded = [oracle.round_array(near, fmt, mode) for mode in ("up", "down")]
    values = np.concatenate([sample_values(fmt), *rounded])

    def truncated(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        numbers = [0 if math.isnan(x) else int(min(max(x, low), high)) for x in values.tolist()]
        return np.array(numbers, dtype)

    expected = {dtype.name: truncated(dtype) for dtype in INTEGERS} | {"bool": values != 0}
    back_ends = DEVICES | OTHER_TARGETS if fmt.name in ("float32", "float64") else DEVICES
    check(
        lambda x: {name: x.astype(name) for name in expected},
        [array_of(values, fmt)],
        expected,
        back_ends,
    )


@each_format(COMMON + UNUSUAL, random_count=30)
def test_exact_numbers_round_once(fmt):
    """These lie closer to each boundary than float64 can tell."""
    points = [Fraction(x) for x in boundaries(fmt, np.float64, 10).tolist() if math.isfinite(x)]
    hair = Fraction(1, 2**1200)
    numbers = [point + side * hair for point in points for side in (-1, 0, 1)] + [10**400]
    assert_same_bits(nc.asarray(numbers, fmt), oracle.round_array(np.array(numbers, object), fmt))


@pytest.mark.parametrize("names", ["f32 f16", "f32 bf16", "f16 e5m2", "bf16 f32", "e11m40 f32"])
def test_each_of_two_written_casts_rounds(names):
    first, second = map(as_format, names.split())
    x = boundaries(second, np.float64)
    expected = oracle.round_array(oracle.round_array(x, first), second)
    back_ends = DEVICES | OTHER_TARGETS
    check(lambda x: {names: x.astype(first).astype(second)}, [x], {names: expected}, back_ends)


def test_an_unknown_rounding_mode_lists_the_modes():
    with pytest.raises(ValueError, match="nearest_even, nearest_away, toward_zero") as error:
        nc.cast(np.ones(3), "bf16", rounding="nearest")
    assert isinstance(error.value, nc.Error)


@pytest.mark.parametrize(
    ("x", "options"), [([1.5], {"rounding": "up"}), ([300], {"saturate": True})]
)
def test_a_cast_to_integers_refuses_options_that_it_would_ignore(x, options):
    with pytest.raises(nc.Error, match="int8"):
        nc.cast(np.array(x), "int8", **options)
