"""A cache of fixed size that is fed back is not copied, and no array that is held ever changes."""

import random
import tracemalloc

import numpy as np
import pytest
from bits import assert_same_bits
from onnx_models import model_of, node

import narrowcast as nc

SHAPE = (2, 3, 400, 32)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def written(cache, at, new):
    cache[:, :, at] = new
    return cache, cache[:, :, 5] * 2, cache


def through_jit():
    step = nc.jit(lambda *arguments: written(*arguments)[:2])
    return lambda cache, at, new: step(cache, np.array([at]), new)[0]


def through_onnx(fmt=None):
    inputs = {"past": ("float32", None), "new": ("float32", None), "at": ("int64", None)}
    model = nc.onnx.load(model_of([node("TensorScatter", "past new at", "y")], inputs, opset=24))
    model = model if fmt is None else nc.narrow(model, fmt)
    return lambda cache, at, new: model({"past": cache, "new": new, "at": np.array([at] * 2)})["y"]


@pytest.mark.parametrize("made", [through_jit, through_onnx])
def test_a_step_copies_nothing(made):
    step, cache, new = made(), normal(0, *SHAPE), normal(1, 2, 3, 1, 32)
    expected = cache.copy()
    expected[:, :, :6] = new
    for at in range(3):
        cache = step(cache, at, new)
    tracemalloc.start()
    try:
        for at in range(3, 6):
            cache = step(cache, at, new)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < cache.nbytes / 8
    assert_same_bits(cache, expected)


@pytest.mark.parametrize("made", [through_jit, through_onnx])
@pytest.mark.parametrize("length", [400, None])
def test_whatever_is_kept_dropped_or_written_to(made, length):
    step, draw = made(), random.Random(0)
    if not length:  # Another length first, so that the program is general.
        step(normal(0, 2, 3, 390, 32), 0, normal(1, 2, 3, 1, 32))
    held, seen = [(normal(0, *SHAPE), normal(0, *SHAPE))], []
    for turn in range(120):
        at, new = draw.randrange(400), normal(turn, 2, 3, 1, 32)
        which = -1 if draw.random() < 0.8 else draw.randrange(len(held))
        expected = held[which][1].copy()
        expected[:, :, [at]] = new
        held.append((step(held[which][0], at, new), expected))
        if draw.random() < 0.15:  # The view outlives its array.
            view, expected = np.asarray(held[which := draw.randrange(len(held))][0]), held[which][1]
            view[0, 0, turn] = expected[0, 0, turn] = 7
            seen.append((view, expected))
        if len(held) > 3 or draw.random() < 0.8:
            del held[-2]
    for actual, expected in held + seen:
        assert_same_bits(actual, expected)


def test_other_results_see_the_new_rows_and_have_their_own_memory():
    step, cache, new = nc.jit(written), normal(0, *SHAPE), normal(1, 2, 3, 1, 32)
    for at in (3, 4, 5):
        cache, doubled, again = step(cache, np.array([at]), new)
    assert_same_bits(doubled, new[:, :, 0] * 2)
    assert_same_bits(again, cache)
    with pytest.raises(IndexError):
        step(cache, np.array([400]), new)
    assert_same_bits(again, cache)


@pytest.mark.parametrize("fmt", ["bf16", "f16"])
def test_a_narrowed_decoder_rounds_its_buffers_only_when_they_are_new(fmt):
    names = "query key value past_key past_value last total"
    heads = {"num_heads": 3, "kv_num_heads": 3, "domain": "com.microsoft"}
    attention = node("GroupQueryAttention", names, "y keys values", **heads)
    inputs = dict.fromkeys(names.split()[:5], ("float32", None)) | {"last": ("int32", None)}
    proto = model_of([attention], inputs, outputs=("y", "keys", "values"), weights={"total": np.int32(12)})
    proto.opset_import.add(domain="com.microsoft", version=1)
    model, oracle = (nc.narrow(nc.onnx.load(proto, device=x), fmt) for x in ("cpu", "reference"))

    def step(model, at, keys, values):
        new = dict(zip(names.split(), normal(at, 3, 2, 1, 96), strict=False))
        return model(new | {"past_key": keys, "past_value": values, "last": np.int32([at, at])})

    found = expected = {"keys": normal(0, *SHAPE), "values": normal(1, *SHAPE)}
    for at in range(1, 12):
        if at == 5:  # What the caller writes has not been rounded.
            for results in (found, expected):
                results["values"][0, 0, 1] = 1.0001
        tracemalloc.start()
        with nc.math_mode("pedantic"):
            found = step(model, at, found["keys"], found["values"])
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            expected = step(oracle, at, expected["keys"], expected["values"])
        assert_same_bits(found["y"], expected["y"])
        assert at < 8 or peak < found["keys"].nbytes / 8
    for name in ("keys", "values"):
        assert_same_bits(found[name], expected[name])
