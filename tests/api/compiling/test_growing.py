"""A result that is fed back and lengthened is not copied, and nobody can tell."""

import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from bits import assert_same_bits
from compilations import counted

import narrowcast as nc

WIDTH = 16


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def joined(past, new):
    return np.concatenate([past, new], -2)


def attention(keys, values, x):
    """As a decoder is exported: three heads share each of two, and the keys are scaled."""

    def repeated(cache):
        batch, heads, length, size = cache.shape
        shape = (batch, heads, 3, length, size)
        return np.broadcast_to(cache[:, :, None], shape).reshape(batch, 3 * heads, length, size)

    keys, values = joined(keys, x[:, :2] * 0.7), joined(values, np.tanh(x[:, 2:4]))
    weights = nc.softmax(x @ (repeated(keys).mT * 0.3))
    return keys, values, weights @ repeated(values)


def rounded_throughout(keys, values, x):
    """As a fused operator is narrowed: it rounds the old rows too."""
    keys = joined(keys.astype("bf16"), x[:, :2].astype("bf16")).astype("f32")
    return keys, joined(values, x[:, 2:4]), x[:, :2] @ keys.mT


def returned_twice(keys, values, x):
    keys, values = joined(keys, x[:, :2]), joined(values, x[:, 2:4])
    return keys, values, keys, values * 2, keys.astype("f64")


def past_read_again(keys, values, x):
    return joined(keys, x[:, :2]), joined(values, x[:, 2:4]), keys.sum(2)


@pytest.mark.parametrize("mode", ["default", "fast"])
@pytest.mark.parametrize("fmt", [None, "bf16"])
@pytest.mark.parametrize("step", [attention, rounded_throughout, returned_twice, past_read_again])
def test_decoding_has_the_bits_of_exact_programs(step, fmt, mode):
    step = nc.narrow(step, fmt) if fmt else step
    batch, general = 1 + (fmt is None), nc.jit(step)
    cache = normal(0, batch, 2, 27, WIDTH), normal(1, batch, 2, 27, WIDTH)
    steps = []
    with nc.math_mode(mode):
        with counted() as compiled:
            for at in range(8):  # The room moves at 32 rows.
                x = normal(at, batch, 6, 1, WIDTH)
                steps.append((cache, x, results := general(*cache, x)))
                cache = results[:2]
        assert len(compiled) <= 5  # Beside the two, those that derive rooms from the first past.
        for cache, x, results in steps[1::2]:
            expected = nc.jit(step)(*map(np.array, cache), x)
            for ours, theirs in zip(results, expected, strict=True):
                assert_same_bits(ours, theirs)


def test_repeated_heads_are_the_right_ones():
    arguments = normal(0, 2, 2, 9, WIDTH), normal(1, 2, 2, 9, WIDTH), normal(2, 2, 6, 3, WIDTH)
    with nc.math_mode("pedantic"):
        compiled, interpreted = (
            nc.jit(attention, device=x)(*arguments) for x in ("cpu", "reference")
        )
    assert_same_bits(compiled[2], interpreted[2])


@pytest.mark.parametrize("fmt", [None, "bf16"])
def test_a_step_takes_far_less_memory_than_the_cache(fmt):
    step = nc.jit(nc.narrow(attention, fmt) if fmt else attention)
    cache, x = (normal(0, 1, 2, 4100, 64),) * 2, normal(1, 1, 6, 1, 64)
    for _ in range(3):
        *cache, _ = step(*cache, x)
    tracemalloc.start()
    try:  # A new thread has no workspace yet, so copies inside the program count too.
        thread = threading.Thread(target=lambda: cache.extend(step(*cache, x)))
        thread.start()
        thread.join()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert cache[2].shape == (1, 2, 4104, 64)
    assert peak < cache[0].nbytes / 3


class Grown:
    """A function that has begun to append in place, and three results that share a room."""

    def __init__(self):
        self.step, self.results, self.expected = nc.jit(joined), [], []
        result = plain = normal(0, 2, 20, 4)
        for at in range(5):
            result, plain = (
                self.step(result, normal(at, 2, 1, 4)),
                joined(plain, normal(at, 2, 1, 4)),
            )
            self.results.append(result)
            self.expected.append(plain)

    def assert_as_expected(self):
        for result, expected in zip(self.results, self.expected, strict=True):
            assert_same_bits(result, expected)


WRITES = {
    "item": lambda x: x.__setitem__((0, 3), 9),
    "numpy": lambda x: np.asarray(x).__setitem__((0, 3), 9),
    "view": lambda x: x[0].__setitem__(3, 9),
    "dlpack": lambda x: np.from_dlpack(x).__setitem__((0, 3), 9),
    "another name": lambda x: nc.asarray(x).__setitem__((0, 3), 9),
}


@pytest.mark.parametrize("which", [2, 4])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_only_its_own_array_and_what_follows(write, which):
    grown, new = Grown(), normal(9, 2, 1, 4)
    WRITES[write](grown.results[which])
    grown.expected[which][0, 3] = 9
    assert_same_bits(grown.step(grown.results[which], new), joined(grown.expected[which], new))
    grown.assert_as_expected()


def test_branches_do_not_disturb_each_other():
    grown = Grown()
    for at in (4, 4, 2, 5, 6, 5):
        new = normal(len(grown.results), 2, 1, 4)
        grown.results.append(grown.step(grown.results[at], new))
        grown.expected.append(joined(grown.expected[at], new))
    grown.assert_as_expected()


def test_threads_may_branch_from_one_past():
    grown, ends = Grown(), {}

    def branch(seed):
        result = grown.results[-1]
        for _ in range(12):
            result = grown.step(result, normal(seed, 2, 1, 4))
        ends[seed] = result

    threads = [threading.Thread(target=branch, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(4):
        assert_same_bits(
            ends[seed], joined(grown.expected[-1], np.tile(normal(seed, 2, 1, 4), (12, 1)))
        )


def test_it_is_an_array_like_any_other():
    grown = Grown()
    a, b, c, d = grown.results[1:]
    assert np.asarray(a).flags.c_contiguous
    assert_same_bits(pickle.loads(pickle.dumps(b)), grown.expected[2])
    assert_same_bits(
        nc.jit(lambda x: x[:, 1:] + c)(d), grown.expected[4][:, 1:] + grown.expected[3]
    )
    assert_same_bits(grown.step(d, d), joined(grown.expected[4], grown.expected[4]))
    grown.assert_as_expected()


def test_a_step_that_fails_leaves_its_past_whole():
    step = nc.jit(lambda past, table, at: joined(past, table[at]))
    table, result = normal(0, 5, 4), normal(1, 20, 4)
    expected = joined(result, table[:4])
    for at in range(3):
        result = step(result, table, np.array([at]))
    with pytest.raises(IndexError):
        step(result, table, np.array([5]))
    assert_same_bits(step(result, table, np.array([3])), expected)
