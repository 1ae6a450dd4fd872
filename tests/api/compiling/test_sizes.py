"""One program for a range of sizes. Its results are those of a program for each size."""

import functools
import json
import math
import numbers
import random
import threading

import numpy as np
import pytest
from bits import assert_same_bits
from compilations import counted
from random_programs import random_program

import narrowcast as nc
from narrowcast.errors import ShapeError
from narrowcast.trace.tree import flatten

LENGTHS = (20, 23, 37, 64, 1, 0, 2, 3, 130, 300, 23)


def rows(length, width=8, dtype=np.float32):
    return np.random.default_rng(length).normal(size=(length, width)).astype(dtype)


def assert_like_exact(function, samples, fmt=None):
    """Returns how many programs they took. A new `jit` compiles for its first shape alone."""
    function = nc.narrow(function, fmt) if fmt else function
    general, programs = nc.jit(function), 0
    for arguments in samples:
        try:
            expected = flatten(nc.jit(function)(*arguments))[0]
        except nc.Error as error:
            with pytest.raises(type(error)):
                general(*arguments)
            continue
        with counted() as compiled:
            actual = flatten(general(*arguments))[0]
        programs += len(compiled)
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours.dtype == theirs.dtype
            assert_same_bits(ours, theirs, [np.shape(x) for x in arguments])
    return programs


WEIGHTS = rows(8, 24)


def attention(x):
    length, _ = x.shape
    q, k, v = ((x @ WEIGHTS[:, at : at + 8]).reshape(length, 2, 4) for at in (0, 8, 16))
    scores = nc.softmax(q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) / 2)
    return (scores @ v.swapaxes(0, 1)).swapaxes(0, 1).reshape(length, -1) + x


def written_to(x):
    y = x * 2
    y[1:3] = 5
    y[-1] = x[0]
    y += 1
    return y


GENERAL = {
    "attention": attention,
    "statistics": lambda x: (x.mean(0), x.var(), np.sort(x, 0), x.cumsum(0), x.argmax(0)),
    "slices": lambda x: (x[1:] - x[:-1], x[::-1], x[3:-2:3], x[-1], x[: x.shape[0] // 2]),
    "joined": lambda x: np.concatenate([x, x[-2:], np.zeros_like(x)]).T.reshape(-1),
    "gradient": nc.grad(lambda x: np.tanh(x[1:] @ WEIGHTS).sum() * x.mean()),
    "mapped": nc.vmap(lambda row: row @ WEIGHTS),
    "scanned": lambda x: nc.scan(lambda total, row: (total + row, total * row), x[0], x),
    "written to": written_to,
}


@pytest.mark.parametrize("name", GENERAL)
def test_new_lengths_compile_nothing(name):
    samples = [(rows(length),) for length in (20, 23, 37, 45, 61, 99)]
    assert assert_like_exact(GENERAL[name], samples) == 2


@pytest.mark.parametrize("fmt", [None, "bf16"])
@pytest.mark.parametrize("name", GENERAL)
def test_every_range_has_the_exact_bits(name, fmt):
    assert_like_exact(GENERAL[name], [(rows(length),) for length in LENGTHS], fmt)


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_at_random_sizes(seed):
    draw = random.Random(seed)

    def resized(shape):
        choices = [0, 1, 2, *(draw.randint(3, 70) for _ in range(12))]
        return tuple(draw.choice(choices) if at == seed % 3 else x for at, x in enumerate(shape))

    samples = [random_program(seed, resize=resized)[1] for _ in range(7)]
    with nc.math_mode(("default", "pedantic", "fast")[seed // 3 % 3]):
        assert_like_exact(random_program(seed)[0], samples)


def test_sums_keep_their_order_across_blocks():
    lengths = (600, 700, 4096, 4097, 8192, 9000, 12288, 13000)
    assert_like_exact(lambda x: (x.sum(), x @ x), [(rows(n, 1)[:, 0],) for n in lengths])


def test_strides_may_vary_too():
    samples = [(rows(n, n + 5)[::2, ::-1][:, :8],) for n in (40, 44, 50, 58, 70)]
    assert assert_like_exact(lambda x: x * 2, samples) == 2


def test_sizes_that_were_equal_may_part():
    pairs = [(20, 20), (23, 23), (30, 30), (31, 40), (50, 41), (33, 33)]
    assert assert_like_exact(lambda x, y: x @ y.T, [(rows(m), rows(n)) for m, n in pairs]) <= 4


@functools.cache
def scale_of(length):
    return 1 / length


def through_a_view(x):
    y = x + 0
    y[::2].T[0] *= 3
    return y


def caught(x):
    try:
        return x * {37: 2.0}[x.shape[0]]
    except KeyError:
        return x


AS_PYTHON = {
    "isinstance": lambda x: x * isinstance(x.shape[0], int) * isinstance(x.size, numbers.Integral),
    "type": lambda x: x * (type(x.shape[0]) is int),
    "range": lambda x: sum(x[i] for i in range(0, x.shape[0], 9)),
    "len": lambda x: x / len(x),
    "branch": lambda x: x + 1 if x.shape[0] % 2 else x - 1,
    "dict": lambda x: x * {37: 2.0, 45: 3.0}.get(x.shape[0], 1.0),
    "missing key": caught,
    "set of shapes": lambda x: x * (x.shape in {(37, 8)}),
    "cache": lambda x: x * scale_of(x.shape[0]),
    "floats": lambda x: x * (x.shape[0] ** -0.5 + 1 / x.size + math.log(x.shape[0])),
    "operand": lambda x: (x.shape[0] * x, x - x.shape[0], x ** (x.shape[0] % 3)),
    "text": lambda x: x * int(f"{x.shape[0]}"[-1]) + int(str(x.shape)[1]),
    "json": lambda x: x * json.loads(json.dumps(x.shape))[0],
    "hash": lambda x: x * hash(x.shape[0]),
    "bits": lambda x: x * (x.shape[0].bit_length() + (x.shape[0] & 3) + (1 << x.shape[0] % 4)),
    "weak in NumPy": lambda x: x * (np.float32(0.1) * x.shape[0]) + WEIGHTS[:, 0] * x.shape[0],
    "NumPy's functions": lambda x: x * np.where(WEIGHTS[:, 0] > 0, x.shape[0], WEIGHTS[:, 1]),
    "arange": lambda x: (
        x + np.arange(x.shape[0], dtype=np.float32)[:, None] * np.ones(x.shape, "f")
    ),
    "list": lambda x: np.stack([x[0]] * (x.shape[0] // 10)),
    "concrete array": lambda x: x + nc.asarray(rows(64))[: x.shape[0]] * x.shape[0],
    "returned": lambda x: x.shape[0] * 2,
    "view": through_a_view,
}


@pytest.mark.parametrize("name", AS_PYTHON)
def test_a_size_is_a_python_integer_to_the_function(name):
    function = AS_PYTHON[name]
    compiled = nc.jit(function)
    for length in (20, 23, 37, 45, 24, 50):
        x = rows(length)
        pairs = zip(flatten(compiled(x))[0], flatten(function(x))[0], strict=True)
        for actual, expected in pairs:
            assert np.asarray(actual).dtype == np.asarray(expected).dtype
            np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-6)


def test_a_size_that_the_function_keeps_stays_what_it_was():
    kept = []

    def function(x):
        kept.append(x.shape[0])
        return x + 1

    compiled = nc.jit(function)
    for length in (20, 23):
        compiled(rows(length))
    assert (kept, kept[1] * 2, {23: "found"}[kept[1]], f"{kept}") == (
        [20, 23],
        46,
        "found",
        "[20, 23]",
    )
    later = nc.jit(lambda x: np.broadcast_to(x[:, :1], (x.shape[0], kept[1])) + 1)
    for length in (30, 31, 40):
        assert_same_bits(later(rows(length)), np.tile(rows(length)[:, :1], 23) + 1)


def test_a_general_program_goes_stale_like_any_other():
    settings = {"scale": 2.0}
    compiled = nc.jit(lambda x: x * settings["scale"])
    for length, scale in [(20, 2.0), (23, 2.0), (30, 2.0), (31, 3.0), (23, 3.0), (40, 3.0)]:
        settings["scale"] = scale
        assert_same_bits(compiled(rows(length)), rows(length) * scale)


def test_errors_name_the_sizes_of_their_own_call():
    take, add = nc.jit(lambda x, i: x[i]), nc.jit(lambda x, y: x + y)
    for length in (20, 23):
        take(rows(length), np.array([0, 1]))
        add(rows(length), rows(length))
    with counted() as compiled, pytest.raises(IndexError, match=r"index 30 .* from -30 to 29"):
        take(rows(30), np.array([0, 30]))
    assert not compiled
    with pytest.raises(ShapeError, match=r"\(30, 8\), \(31, 8\)"):
        add(rows(30), rows(31))


def test_threads_share_a_general_program():
    compiled, wrong = nc.jit(lambda x: (x * 2).T.reshape(-1)), []

    def work(first):
        for length in range(first, 200, 4):
            if not np.array_equal(compiled(rows(length)), (rows(length) * 2).T.reshape(-1)):
                wrong.append(length)

    threads = [threading.Thread(target=work, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
