"""Stochastic rounding: unbiased, and a function of the seed and the row-major index alone."""

import math
from fractions import Fraction

import numpy as np
import oracle
import pytest
from bits import assert_same_bits, values_of
from formats.samples import (
    COMMON,
    DEVICES,
    OTHER_TARGETS,
    UNUSUAL,
    boundaries,
    check,
    each_format,
    sample_values,
)

import narrowcast as nc
from narrowcast.ops.core import primitive


def stochastic(x, seed, fmt="bf16"):
    return nc.cast(x, fmt, rounding="stochastic", seed=seed)


def threshold(number, fmt):
    """floor(fraction * 2**32), where the fraction is how far `number` is into its step."""
    if not math.isfinite(number) or number == 0:
        return 0
    binade = abs(number).bit_length() if isinstance(number, int) else math.frexp(number)[1]
    step = Fraction(2) ** (max(binade - 1, fmt.zero - fmt.bias) - fmt.mantissa_bits)
    return int(abs(Fraction(number)) / step % 1 * 2**32)


@each_format(COMMON + UNUSUAL, slow_count=50)
def test_a_value_goes_away_from_zero_when_the_noise_is_below_its_fraction(fmt):
    """The noise is chosen here, on both sides of each value's threshold."""
    random = np.random.default_rng(0)
    integers = random.integers(-(2**63), 2**63, 300) >> random.integers(0, 64, 300)
    with np.errstate(all="ignore"):
        anywhere = sample_values(fmt) * random.uniform(0, 1, sample_values(fmt).size) ** 8
        floats = np.concatenate([boundaries(fmt, np.float64), anywhere])
        sources = [floats, floats.astype(np.float32), integers]
    arguments, expected = [], {}
    for index, x in enumerate(sources):
        thresholds = np.array([threshold(number, fmt) for number in x.tolist()])
        noise = np.maximum(thresholds - random.integers(0, 2, x.size), 0)
        outward = np.where(
            x < 0, oracle.round_array(x, fmt, "down"), oracle.round_array(x, fmt, "up")
        )
        inward = oracle.round_array(x, fmt, "toward_zero")
        # Unlike rounding toward zero, it overflows from a whole step past the largest value.
        step = 2.0 ** (math.frexp(oracle.largest(fmt))[1] - 1 - fmt.mantissa_bits)
        end = Fraction(oracle.largest(fmt)) + Fraction(step)
        beyond = np.array([number == number and abs(number) >= end for number in x.tolist()])
        expected[index] = np.where((noise < thresholds) | beyond, outward, inward)
        arguments.append((x, noise.astype(np.uint32)))

    def casts(*pairs):
        rounded = (primitive("cast", *pair, dtype=fmt, rounding="stochastic") for pair in pairs)
        return dict(enumerate(rounded))

    check(casts, arguments, expected)


@pytest.mark.parametrize(
    ("fmt", "low", "high"),
    [("bf16", 1, 1 + 2**-7), ("e4m3fn", -(2**-9), 0), ("e8m0fnu", 2, 4), ("e2m1fn", -6, -4)],
)
def test_it_is_unbiased_and_keeps_exact_values(fmt, low, high, device):
    count, fractions = 2**16, np.array([0, 0.01, 0.25, 0.5, 0.9, 1])
    x = np.repeat(low + (high - low) * fractions[:, None], count, axis=1)
    rounded = values_of(stochastic(nc.asarray(x, device=device), 7, fmt))
    assert np.isin(rounded, [low, high]).all()
    deviation = np.sqrt(fractions * (1 - fractions) / count)
    assert (np.abs((rounded == high).mean(axis=1) - fractions) <= 4 * deviation).all()


def test_neighbouring_seeds_and_positions_are_independent():
    count = 2**16
    x = np.full(count + 1, 1 + 2**-8, np.float32)
    first, second = (values_of(stochastic(x, seed)) > 1 for seed in (0, 1))
    for a, b in [(first[1:], first[:-1]), (first[1:], second[1:]), (first[1:], second[:-1])]:
        assert abs((a == b).mean() - 0.5) < 4 * 0.5 / math.sqrt(count)


def test_the_noise_depends_only_on_the_seed_and_the_row_major_index(set_threads):
    x = np.random.default_rng(0).standard_normal((701, 403), np.float32)
    expected = values_of(stochastic(nc.asarray(x.ravel(), device="reference"), 5)).reshape(x.shape)
    for threads in (1, 2):
        set_threads(threads)
        for layout in (x, np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(np.float64)):
            assert_same_bits(stochastic(layout, 5), expected)
    assert_same_bits(stochastic(x[:3], 5), expected[:3])
    assert_same_bits(nc.jit(lambda x: stochastic(x, 5)[9:2:-2].T)(x), expected[9:2:-2].T)
    check(lambda x: {"x": stochastic(x, 5)}, [x], {"x": expected}, OTHER_TARGETS)


@pytest.mark.parametrize("seed", [0, -1, np.int8(3), np.uint32(2**31), 2**64 - 1])
def test_a_traced_seed_gives_the_bits_of_a_written_one(seed):
    x = np.random.default_rng(0).standard_normal(100)
    expected = nc.jit(lambda x: stochastic(x, int(seed)))(x)
    for name, run in DEVICES.items():
        assert_same_bits(run(stochastic, x, seed), expected, name)


@pytest.mark.parametrize(
    ("seed", "advice"), [(None, "seed=0"), (0.5, "integers"), (np.arange(2), "one integer")]
)
def test_a_missing_or_bad_seed_says_what_to_write(seed, advice):
    with pytest.raises(nc.Error, match=advice):
        stochastic(np.ones(3), seed)


def update(w, g, i, rounding="stochastic"):
    return nc.cast(w - 0.001 * g, "bf16", rounding=rounding, seed=i)


@pytest.mark.parametrize(
    "run",
    [
        update,
        nc.jit(update),
        nc.vmap(update, (0, 0, None)),
        lambda w, g, i: nc.fori_loop(0, 2, lambda i, w: update(w, g, i), w),
        lambda w, g, i: nc.grad(lambda w: (update(w, g, i) ** 2).sum())(w),
        lambda w, g, i: nc.narrow(update, "bf16")(w.astype("f32"), g.astype("f32"), i),
        lambda w, g, i: update(w, g, i, "up"),
    ],
)
def test_a_rounding_with_no_effect_warns_at_every_call(run):
    w = nc.asarray(np.ones(4), "bf16")
    for i in range(3):
        with pytest.warns(RuntimeWarning, match=r"has no effect.*astype\('f32'\)") as caught:
            run(w, w, i)
        assert caught[0].filename == __file__


def test_the_remedies_for_it_work_and_draw_no_warning(recwarn):
    w = np.ones(4000, np.float32)
    outside = nc.jit(lambda w, i: update(w, nc.narrow(np.square, "bf16")(w), i))
    for result in (update(nc.asarray(w), nc.asarray(w, "bf16"), 0), outside(w, 0)):
        assert abs(result.astype("f32").mean().item() - 0.999) < 1e-4
    assert not recwarn
