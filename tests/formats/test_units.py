"""The record of a matrix unit, and its rules, on sums that are worked out from the manual."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from bits import assert_same_bits

import narrowcast as nc
from narrowcast.formats.cards import CARDS

INF, NAN, LARGEST = np.inf, np.nan, float(np.finfo(np.float32).max)


def p(exponent):
    return 2.0**exponent


def term(value):
    """Two factors of about the same size."""
    half = p(int(np.log2(abs(value))) // 2)
    return value / half, half


ONE, ZERO = (1, 1), (0, 0)
SUMS = {
    # A unit, a format, the factors, the total before, and the total after.
    "a V100 drops what is 24 bits down": ("v100", "f16", [ONE, *[term(p(-24))] * 2], 0, 1),
    "an A100 keeps it": ("a100", "f16", [ONE, *[term(p(-24))] * 2], 0, 1 + p(-23)),
    "and drops the next bit": ("a100", "f16", [ONE, *[term(p(-25))] * 4], 0, 1),
    "an H100 keeps that": ("h100", "f16", [ONE, *[term(p(-25))] * 4], 0, 1 + p(-23)),
    "and drops the next": ("b200", "bf16", [ONE, *[term(p(-26))] * 8], 0, 1),
    "terms are cut toward zero": ("h100", "f16", [ONE, term(-p(-26))], 0, 1),
    "and so is the result": ("h100", "f16", [(-1, 1), term(-3 * p(-25))], 0, -1),
    "a product is not normalised": (
        "v100",
        "f16",
        [(1.5, 1.5), *[term(p(-23))] * 2],
        0,
        2.25 + p(-22),
    ),
    "but the total is": ("v100", "f16", [term(p(-23))] * 2, 2.25, 2.25),
    "the total is cut too": ("a100", "f16", [(32, 32), (-32, 32)], p(-14) + p(-15), p(-14)),
    "a block has 4 terms": ("v100", "f16", [ONE, (-1, 1), ZERO, ZERO, term(p(-26))], 0, p(-26)),
    "or 8": ("a100", "f16", [ONE, (-1, 1), *[ZERO] * 5, term(p(-26)), term(p(-28))], 0, p(-28)),
    "or 16": ("h100", "f16", [ONE, (-1, 1), *[ZERO] * 13, term(p(-26)), term(p(-28))], 0, p(-28)),
    "tf32 has 8": ("h100", "tf32", [ONE, (-1, 1), ZERO, ZERO, term(p(-26))], 0, 0),
    "or 4": ("h100:wmma", "tf32", [ONE, (-1, 1), ZERO, ZERO, term(p(-26))], 0, p(-26)),
    "float32 is rounded first": ("a100", "f32", [(1 + p(-11), 1)], 0, 1 + p(-10)),
    "or truncated": ("mi300", "f32", [(1 + 3 * p(-12), 1)], 0, 1),
    "a zero has no exponent": ("v100", "f16", [(0, p(15)), term(p(-28))], 0, p(-28)),
    "a subnormal counts at -14": ("v100", "f16", [(p(-24), p(14)), term(p(-24))], 0, p(-10)),
    "a subnormal result stays": ("h100", "bf16", [term(p(-140))], p(-149), p(-140) + p(-149)),
    "the floor is -132": ("a100", "bf16", [term(p(-149)), term(-p(-157))], 0, p(-149)),
    "or -133": ("h100", "bf16", [term(p(-149)), term(-p(-157))], 0, 0),
    "zero is positive": ("h100", "bf16", [term(-p(-150))], -0.0, 0),
    "products cannot overflow": ("a100", "bf16", [term(p(200)), term(-p(200))], 1, 0),
    "a sum under 2**128 is finite": ("h100", "bf16", [term(3 * p(102))], LARGEST, LARGEST),
    "and at it infinite": ("h100", "bf16", [term(p(104))], LARGEST, INF),
    "an aligned sum passes 2**31": ("h100", "bf16", [(2 - p(-7),) * 2] * 16, 1.5, 65 + p(-10)),
    "in fp8 too": ("b200", "e4m3fn", [(-1.875, 1.875)] * 32, 0, -112.5),
    "Inf stays": ("a100", "f16", [(-INF, p(-24)), ONE], 0, -INF),
    "Inf times zero": ("a100", "f16", [(INF, 0)], 0, NAN),
    "Inf less Inf": ("a100", "f16", [(INF, 1)], -INF, NAN),
    "f16 rounds to nearest": ("v100:f16", "f16", [ONE, term(p(-11)), term(p(-23))], 0, 1 + p(-10)),
    "a tie to even": ("v100:f16", "f16", [ONE, term(p(-11)), term(p(-24))], 0, 1),
    "and overflows": ("a100:f16", "f16", [(16, 1)], 65504, INF),
    "its floor is -19": ("v100:f16", "f16", [term(p(-25)), term(p(-43))], 0, 0),
    "or -20": ("a100:f16", "f16", [term(p(-25)), term(p(-44))], 0, p(-24)),
    "fp8 keeps 13 bits": ("ada", "e5m2", [ONE, term(p(-13)), *[term(p(-14))] * 2], 0, 1 + p(-13)),
    "of its result too": ("ada", "e5m2", [ONE, ONE, term(p(-13))], 0, 2),
    "all on a B200": ("b200", "e5m2", [ONE, ONE, term(p(-22))], 0, 2 + p(-22)),
    "an H100 promotes": (
        "h100",
        "e5m2",
        [ONE, *[ZERO] * 126, term(p(-15)), term(p(-20))],
        0,
        1 + p(-20),
    ),
    "unless it is fast": ("h100:fast", "e5m2", [ONE, *[ZERO] * 127, term(p(-20))], 0, 1),
    "mma_sync adds the total last": ("h100:mma_sync", "e5m2", [term(3 * p(-25))], 1, 1 + p(-23)),
    "after two halves": (
        "h100:mma_sync",
        "e5m2",
        [ONE, term(p(-28)), term(p(-26)), ZERO, (-1, 1)],
        0,
        p(-26),
    ),
    "slices round to nearest": (
        "h100:split=2",
        "f16",
        [ONE, *[ZERO] * 63, term(3 * p(-25))],
        0,
        1 + p(-23),
    ),
    "and have 64 terms": ("h100:split=2", "f16", [ONE, *[ZERO] * 62, term(3 * p(-25))], 0, 1),
    "an MI200 adds a tree": ("mi200", "f16", [ONE, ZERO, *[term(p(-24))] * 2], 0, 1 + p(-23)),
    "or pairs": ("mi200:older_mfma", "bf16", [term(p(-24)), ZERO, term(p(-24))], 1, 1),
    "and flushes operands": ("mi200", "f16", [(p(-15), p(15))], 0, 0),
    "and sums": ("mi200", "bf16", [term(1.5 * p(-126)), term(-p(-126))], p(-126), p(-126)),
    "an MI300 rounds to nearest": ("mi300", "f16", [term(p(-24)), term(p(-31))], 1, 1 + p(-23)),
    "from 31 bits": ("mi300", "f16", [term(p(-24)), term(p(-32))], 1, 1),
    "takes the total down": ("mi300", "f16", [ONE], -p(-40), 1 - p(-24)),
    "but drops it in fp8": ("mi300", "e5m2fnuz", [ONE], -p(-26), 1),
    "where odd terms go down": ("mi300", "e5m2fnuz", [ONE, term(-p(-28))], 0, 1 - p(-24)),
    "its products overflow": ("mi300", "bf16", [term(p(128)), term(-p(128))], 0, NAN),
    "Arm rounds to odd": ("arm", "bf16", [term(p(-60))], 1, 1 + p(-23)),
    "in each pair first": ("arm", "bf16", [ONE, term(-p(-60))], -1, -p(-24)),
    "flushes": ("arm", "bf16", [term(p(-127)), (p(-130), p(100))], 0, 0),
    "stops short of Inf": ("arm", "bf16", [term(1.5 * p(103))], LARGEST, LARGEST),
    "until 2**128": ("arm", "bf16", [term(p(104))], LARGEST, INF),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_by_hand(name, device):
    unit, fmt, factors, before, after = SUMS[name]
    a, b = (nc.asarray(x, fmt, device=device) for x in zip(*factors, strict=True))
    assert_same_bits(np.stack([a, b], 1), np.array(factors, float), "the case is not exact")
    total = nc.matmul(a, b, accumulate=unit, initial=np.float32(before), dtype="f32")
    assert_same_bits(total, np.float64(after))


def test_a_name_carries_every_option():
    unit = nc.MatrixUnit("H200", accumulator=np.float16, instruction="mma_sync", fast=True, split=3)
    assert repr(unit) == "MatrixUnit('h200:f16:mma_sync:fast:split=3')"
    assert unit == nc.MatrixUnit(str(unit)) == pickle.loads(pickle.dumps(unit))
    assert {unit: 1}[nc.MatrixUnit("h200:split=3:fast:mma_sync", accumulator="f16")] == 1
    assert replace(unit, split=1, fast=False) == nc.MatrixUnit("h200:f16:mma_sync") != unit
    assert nc.MatrixUnit("h100", instruction="wgmma") == nc.MatrixUnit("h100")


def test_cards_that_share_a_unit():
    a = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float16)
    results = {
        name: nc.matmul(a, a.T, accumulate=name, dtype="f32").tolist()
        for card in CARDS[:-1]
        for name in card.names
    }
    assert results["a10"] == results["a100"] == results["l40s"] != results["v100"]
    assert results["h200"] == results["h100"] == results["b200"] != results["a100"]
    assert results["mi300x"] == results["mi300"] != results["mi200"] == results["mi250x"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("h1000", {}, r"a matrix unit's name \(v100, .*got 'h1000'"),
        (None, {}, "a matrix unit's name .* got None"),
        ("h100:slow", {}, r"an option of h100 \(f16, fast, split=N, wgmma, .*got 'slow'"),
        ("h100:split=0", {}, "from 1 up as split; got 0"),
        ("h100", {"split": 2.0}, "from 1 up as split; got 2.0"),
        ("h100", {"accumulator": "bf16"}, r"h100 has \(float32, float16\); got bfloat16"),
        ("mi300:f16", {}, r"mi300 has \(float32\); got float16"),
        ("mi300", {"instruction": "mma_sync"}, r"mi300 has \(mfma\); got 'mma_sync'"),
    ],
)
def test_a_unit_that_does_not_exist(name, options, message):
    with pytest.raises(nc.Error, match=message):
        nc.MatrixUnit(name, **options)


@pytest.mark.parametrize(
    "case",
    [
        "v100 bf16",
        "v100 f32",
        "a100 e4m3fn",
        "a100 f64",
        "h100 e4m3fnuz",
        "h100:f16 bf16",
        "h100:wmma e5m2",
        "mi200 tf32",
        "mi300 e4m3fn",
        "arm f16",
    ],
)
def test_a_format_that_the_card_lacks(case):
    unit, fmt = case.split()
    a = nc.asarray(np.ones((1, 2, 2)), fmt)
    message = f"a format that {unit} multiplies .*; got {a.dtype}"
    for call in (nc.matmul, nc.conv, lambda *_, **x: nc.narrow(np.matmul, fmt, **x)):
        with pytest.raises(nc.Error, match=message):
            call(a, a, accumulate=unit)
