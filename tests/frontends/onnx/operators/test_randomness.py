import numpy as np
import pytest
from onnx_models import model_of, node, relative_error
from real_samples import VOICE, speech
from single_nodes import Call, assert_like_onnxruntime, each, floats
from written_models import narrowing_for, write

import narrowcast as nc
from narrowcast.api.compiling.draws import same_draws

COUNT = 20_000
ONES = np.ones(COUNT, np.float32)
DRAWS = [
    Call("RandomUniform", 7, shape=[COUNT], low=-1.0, high=3.0, seed=0.5),
    Call("RandomUniformLike", 7, ONES, low=-1.0, high=3.0, dtype=11),
    Call("RandomNormal", 7, shape=[COUNT], mean=1.0, scale=3.0, seed=0.0),
    Call("RandomNormalLike", 7, ONES.astype(np.float16)),
    Call("Multinomial", 7, np.float32([[500, -np.inf, 501]]), sample_size=COUNT),
    Call("Dropout", 13, ONES, np.float32(0.2), np.True_, seed=3),
]


@each(DRAWS)
def test_distribution_is_that_of_onnxruntime(call):
    """Two samples of one distribution differ by 0.03 in their CDFs less than once in a million."""
    (ours,), (theirs,) = call.run(), call.expected()
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    ours, theirs = np.sort(ours, None), np.sort(theirs, None)
    points = np.concatenate([ours, theirs])
    gaps = np.searchsorted(ours, points, "right") - np.searchsorted(theirs, points, "right")
    assert np.abs(gaps).max() < 0.03 * COUNT


def test_bernoulli_gives_one_with_the_given_probability(device):
    """onnxruntime is no oracle here: it gives 0 with that probability."""
    (draws,) = Call("Bernoulli", 15, np.float32([[0], [0.25], [1]]) * ONES).run(device)
    assert draws.mean(1).tolist() == [0, pytest.approx(0.25, abs=0.015), 1]


@each(DRAWS)
def test_every_device_draws_the_same(call):
    with same_draws(0):
        np.testing.assert_array_equal(call.run("cpu")[0], call.run("reference")[0])


@pytest.mark.parametrize(
    ("seeds", "shared"), [((None, None), False), ((1.0, 1.5), False), ((2.0, 2.0), True)]
)
def test_only_equal_seeds_share_a_stream(seeds, shared):
    nodes = [
        node("RandomUniform", "", name, shape=[8], seed=seed)
        for name, seed in zip("ab", seeds, strict=True)
    ]
    results = nc.onnx.load(model_of(nodes, {}, "ab"), device="reference")({})
    assert np.array_equal(np.asarray(results["a"]), np.asarray(results["b"])) == shared


def test_a_narrow_uniform_never_reaches_its_upper_end():
    (draws,) = Call("RandomUniform", 22, shape=[COUNT], dtype=16).run()
    assert draws.astype(np.float32).max() == 1 - 2**-8


def test_narrowing_keeps_the_stream():
    call = Call("RandomNormalLike", 7, ONES)
    with same_draws(0):
        np.testing.assert_allclose(call.run(fmt="bf16")[0], call.run()[0], rtol=2**-8)


@pytest.mark.slow
def test_a_converted_voice_draws_what_its_original_draws(tmp_path):
    voice, feeds = nc.onnx.load(f"hf://rhasspy/piper-voices/{VOICE}"), speech("hello")
    write(voice, narrowing_for(voice, "f16")).save(tmp_path / "voice.onnx")
    with same_draws(3):
        wide, narrow = (x(feeds)["output"] for x in (voice, nc.onnx.load(tmp_path / "voice.onnx")))
    assert relative_error(narrow, wide) < 0.1
    assert not np.array_equal(np.asarray(voice(feeds)["output"]), np.asarray(wide))


def test_the_mask_of_dropout_tells_what_was_kept():
    result, mask = Call("Dropout", 13, ONES, None, np.True_, outputs=2).run()
    np.testing.assert_array_equal(result, 2 * mask)


@each([Call("Dropout", 7, floats(5), ratio=0.9), Call("Dropout", 12, floats(5), outputs=2)])
def test_dropout_at_inference(call):
    assert_like_onnxruntime(call)
