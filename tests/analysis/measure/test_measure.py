"""The default measure's properties, on seeded random outputs and on the cases that motivate it."""

import numpy as np
import pytest
from faulty_models import F32, normal
from onnx_models import model_of, node, relative_error

import narrowcast as nc

SEEDS = range(12)


def judged(narrow, wide, name="y", **options):
    """The verdict on two given outputs. Nothing can be read from how they were computed."""
    sample = (F32(narrow), F32(wide))
    reference = nc.jit(lambda _, wide: {name: wide})
    return nc.verify(lambda narrow, _: {name: narrow}, sample, reference=reference, **options)


def damaged(seed, shape):
    """Values, and the same with some of them off by a fifth of their usual size or more."""
    generator = np.random.default_rng(seed)
    wide = generator.normal(size=shape) * 10.0 ** generator.integers(-3, 4)
    narrow = wide.copy()
    row = generator.integers(shape[0])
    narrow[row] += wide.std() * generator.uniform(0.2, 2) * generator.choice([-1, 1], shape[1])
    return narrow, wide, generator


def norm(x):
    return x / np.sqrt(x * x)


def coarse(x):
    return (x + 512) - 512


@pytest.mark.parametrize("seed", SEEDS)
def test_more_right_rows_never_hide_a_wrong_one(seed):
    narrow, wide, generator = damaged(seed, (3, 64))
    right = generator.normal(size=(3000, 64)) * wide.std() * 10.0 ** generator.integers(-2, 6)
    before, after = judged(narrow, wide), judged(*(np.vstack([x, right]) for x in (narrow, wide)))
    assert after.error >= 0.99 * before.error > 0.1


@pytest.mark.parametrize("seed", SEEDS)
def test_larger_right_columns_never_hide_a_wrong_one(seed):
    narrow, wide, generator = damaged(seed, (40, 64))
    right = generator.uniform(0, 640, size=(40, 256)) * wide.std() * 10.0 ** generator.integers(3)
    before, after = judged(narrow, wide), judged(*(np.hstack([right, x]) for x in (narrow, wide)))
    assert after.error >= 0.6 * before.error > 0.06


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
def test_a_fill_that_is_added_never_hides_what_it_leaves(seed, fill):
    generator = np.random.default_rng(seed)
    wide = generator.normal(size=(1, 256))
    mask = np.where(np.arange(256) < generator.integers(16, 256), 0, fill)
    assert judged(wide + generator.normal(size=256) / 2 + mask, wide + mask).error > 0.1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "join",
    [
        lambda part, other: np.concatenate([other, part], axis=-1),
        lambda part, other: np.concatenate([part.ravel(), other.ravel()]) * 0.5,
        lambda part, other: np.where(np.arange(4) < 3, np.resize(F32(-1e4), 4), part),
        lambda part, other: np.stack([other[:, :4], part], axis=1).T,
    ],
)
def test_what_is_joined_to_an_output_never_hides_it(seed, join):
    generator = np.random.default_rng(seed)
    x = F32(generator.uniform(0.5, 1.5, (generator.integers(1, 4), 4)))
    boxes = F32(generator.uniform(0, 640, (len(x), 100)))
    report = nc.verify(lambda x, boxes: join(coarse(x), boxes * 2), (x, boxes), "bf16")
    assert report.error > 0.5
    assert report.findings[0].op == "add"


@pytest.mark.parametrize("seed", SEEDS)
def test_an_offset_changes_nothing_in_logits(seed):
    generator = np.random.default_rng(seed)
    wide = 3 * generator.normal(size=(4, 64))
    narrow = wide + generator.normal(size=wide.shape) * 10 ** generator.uniform(-2, 0)
    errors = [judged(narrow + x, wide + x, "logits").error for x in (0, -68, 1000)]
    assert errors == pytest.approx([errors[0]] * 3, rel=0.02)
    vocabulary = 3 * generator.normal(size=(2, 10_000))
    assert judged(vocabulary + 5, vocabulary, "logits").error < 1e-6


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "offset"), [("logits", 0), ("y", 1000)])
def test_no_pass_stands_above_poor_agreement(seed, name, offset):
    generator = np.random.default_rng(seed)
    scale = 1 if offset else 10 ** generator.uniform(-4, 0)
    wide = generator.normal(size=(50, 10)) * scale + offset
    report = judged(wide + 2 * scale * generator.normal(size=wide.shape), wide, name, tolerance=0.1)
    assert report.agreement[name].top1 <= 0.56
    assert not report.passed


def test_one_near_tie_among_many_samples_is_no_failure():
    samples = [F32([[0, 5, at]]) for at in (1, 2, 3, 4, 5.001)]
    report = nc.verify(lambda x: {"logits": x * 1}, samples, "bf16")
    assert (report.passed, report.agreement["logits"].top1) == (True, 0.8)


WEIGHT = normal(64, 96, seed=3) / 8
HEALTHY = {
    "a product": lambda x: x @ WEIGHT,
    "a head of one": lambda x: x @ WEIGHT[:, :1],
    "a head of three": lambda x: x @ WEIGHT[:, :3] * F32([1000, 1, 0.01]),
    "a sparse layer": lambda x: np.maximum(x @ WEIGHT - 1, 0),
    "a saturated layer": lambda x: np.tanh(4 * x @ WEIGHT[:, :30]),
    "a residual": lambda x: nc.layer_norm(x + nc.gelu(x @ WEIGHT) @ WEIGHT.T),
    "probabilities": lambda x: nc.softmax(4 * x @ WEIGHT),
    "repeated rows": lambda x: np.tile(x[:1], (500, 1)) @ WEIGHT,
    "dead columns": lambda x: (x @ WEIGHT) * F32([1, 1, 1e-8, 1, 1e-30, 1] * 16),
    "a wave through zero": lambda x: np.sin(x[0, 0] * 0 + np.linspace(0, 2 * np.pi, 65, dtype=F32)),
    "nearly one": lambda x: 1 + x[:, :7] / 1000,
}


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
@pytest.mark.parametrize("rows", [1, 2, 8, 2000])
@pytest.mark.parametrize("name", HEALTHY)
def test_noise_near_zero_fails_no_healthy_program(name, rows, fmt):
    samples = [normal(rows, 64, seed=seed) for seed in range(8)]
    assert nc.verify(HEALTHY[name], samples, fmt).passed


@pytest.mark.parametrize("shape", [(1, 8), (1, 1000), (160, 384), (3000,), (500, 1)])
def test_the_error_is_of_the_size_of_relative_l2(shape):
    wide = normal(*shape)
    narrow = wide + normal(*shape, seed=1) / 1000
    assert 0.7 < judged(narrow, wide).error / relative_error(narrow, wide) < 3.5
    assert judged(narrow, wide, metric="l2").error == pytest.approx(relative_error(narrow, wide))


def test_one_row_of_twenty_thousand():
    def rms_norm(x):
        return x / np.sqrt(np.mean(np.square(x), axis=-1, keepdims=True))

    x = normal(20_000, 8)
    x[12_345] = 888
    report = nc.verify(rms_norm, x, "f16")
    assert (report.error, report.findings[0].op) == (1, "square")
    assert nc.verify(rms_norm, x, "f16", metric="l2").passed


@pytest.mark.parametrize("rows", [1, 100])
def test_scores_beside_boxes_in_a_model(rows):
    nodes = [node("Mul", "x x", "square"), node("Sqrt", "square", "root")]
    nodes += [node("Div", "x root", "scores"), node("Concat", "boxes scores", "y", axis=1)]
    model = nc.onnx.load(model_of(nodes, {"x": (F32, [rows, 1]), "boxes": (F32, [rows, 4])}))
    sample = {"x": np.full((rows, 1), 888), "boxes": 640 * abs(np.tanh(normal(rows, 4)))}
    report = nc.verify(model, sample, "f16")
    assert (report.error, report.findings[0].node) == (1, "square")


@pytest.mark.parametrize(("value", "kind"), [(888, "overflow"), (1e-4, "underflow")])
def test_one_value_lost_to_range_among_larger_ones_that_the_same_operations_gave(value, kind):
    sizes, x = F32([*np.linspace(5, 640, 99), 1]), F32([*[2] * 99, value])

    def scaled(x):
        return (norm(x) if value > 1 else np.sqrt(x * x) / x) * sizes

    report = nc.verify(scaled, x, "f16")
    assert (report.error, report.findings[0].kind) == (1, kind)
    assert nc.verify(scaled, x, "f16", keep=report.keep).passed
    assert nc.sweep(scaled, x, "f16")["f16"].error == 1


def test_one_label_lost_to_range():
    x = np.full(20_000, 2, F32)
    x[7] = 888
    report = nc.verify(lambda x: norm(x) > 0.5, x, "f16")
    assert (report.passed, report.findings[0].kind) == (False, "overflow")


@pytest.mark.parametrize("name", ["logits", "y"])
@pytest.mark.parametrize("masked", [1, 60])
def test_logits_beside_a_fill(name, masked):
    mask = np.arange(64) >= masked
    report = nc.verify(lambda x: {name: np.where(mask, coarse(x), -1e4)}, normal(1, 64), "bf16")
    assert (report.passed, report.findings[0].op) == (False, "add")


def test_a_clamped_fill_is_as_good_in_logits():
    mask = np.arange(64) > 9
    assert nc.verify(lambda x: {"logits": np.where(mask, x, -1e9)}, normal(4, 64), "f16").passed


def test_a_score_near_zero_is_judged_on_the_scale_of_all_the_samples():
    def score(x):
        return (x + 8) - 8

    samples = [F32([[x]]) for x in (7.5, -11, 0.09, 3)]
    assert not nc.verify(score, samples[2], "bf16").passed
    assert nc.verify(score, samples, "bf16").passed
    assert not nc.verify(coarse, samples, "bf16").passed


def embed(x, attention_mask):
    return coarse(x) * (attention_mask[..., None] == 0) + x


REAL = np.arange(10).reshape(2, 5) < 8


def test_padding_is_not_judged_unless_it_is_spoiled():
    x, mask = normal(2, 5, 64), np.int64(REAL)
    x[~REAL] = x[1, 4]
    report = nc.verify(embed, (x, mask), "bf16")
    assert report.passed
    assert "attention_mask marks some rows of output 0 as padding" in report.notes
    assert not nc.verify(lambda x, keep: embed(x, keep), (x, mask), "bf16").passed
    x[~REAL] = 4e4
    assert nc.verify(embed, (x, mask), "f16").error is None


@pytest.mark.parametrize("mask", [F32(~REAL) * -1e4, ~REAL, np.int64(REAL)])
def test_a_mask_is_not_believed_where_the_inputs_are_no_filler(mask):
    assert not nc.verify(embed, (normal(2, 5, 64), mask), "bf16").passed


def test_logits_that_move_together_may_feed_sigmoids():
    wide = normal(32, 6)
    assert not judged(wide + 1, wide, "logits").passed


@pytest.mark.parametrize(
    ("amplitude", "passes"), [(0.5, False), (1, False), (2, False), (16, True)]
)
def test_an_offset_does_not_hide_that_a_series_is_flattened(amplitude, passes):
    series = F32(amplitude * np.sin(np.arange(96) / 8))
    for x in (series[None], np.stack([series] * 3, axis=1)):
        assert nc.verify(lambda x: x + 290, x, "bf16").passed == passes


def test_pixels_may_move_by_a_level_and_labels_not():
    def picture(x):
        return np.round(nc.sigmoid(x) * 255).astype(np.uint8)

    x = normal(3, 32, 32)
    assert (np.asarray(nc.narrow(picture, "f16")(x)) != np.asarray(picture(x))).mean() > 0.02
    assert nc.verify(picture, x, "f16").passed
    assert not nc.verify(lambda x: picture(coarse(x)), x, "f16").passed
    assert not nc.verify(lambda x: picture(x).astype(np.int64), x, "f16").passed


def test_an_output_is_no_cache_for_its_first_word():
    def values(x):
        return {"present_value": x * x, "present.0.key": x * x, "risk": np.tanh(x)}

    report = nc.verify(values, F32([300, 400]), "f16")
    assert (report.error, list(report.outputs)) == (None, ["present_value", "risk"])
    assert "a cache of 1 output, such as present.0.key, was not judged" in report.notes


@pytest.mark.parametrize("number", [20.0, np.float64(20)])
def test_numbers_with_no_array_beside_them_are_rounded(number):
    assert nc.narrow(np.exp, "f16")(number) == np.inf
    assert nc.verify(np.exp, [1.0, number], "f16").findings[0].kind == "overflow"


def test_a_function_that_draws_has_the_same_numbers_in_both_runs():
    generator = np.random.default_rng(0)
    assert nc.verify(lambda x: x + F32(generator.normal(size=8)), normal(8), "f32").error == 0
    assert not nc.verify(lambda x: coarse(x * F32(generator.random(8))), normal(8), "bf16").passed


def test_what_cannot_be_judged_is_refused():
    x = normal(8)
    with pytest.raises(nc.Error, match="0 at best"):
        nc.verify(norm, x, "f16", metric=np.allclose)
    with pytest.raises(nc.Error, match="no result"):
        nc.verify(lambda _: None, x, "f16")
    with pytest.raises(nc.Error, match="a tuple of the function's arguments"):
        nc.verify(lambda a, b: a * b, [x, x], "f16")


def test_a_small_value_and_its_epsilon_underflow_together():
    report = nc.verify(lambda x: np.log(x * x + 1e-10), F32([1e-4, 0.5, 2]), "f16")
    assert report.findings[0].kind in ("underflow", "constant")
