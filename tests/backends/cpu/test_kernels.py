"""Convolutions, attention, sorts and transposed maps give the interpreter's bits."""

from dataclasses import replace

import numpy as np
import pytest
from bits import assert_same_bits, run_on, runnable_targets
from kernel_programs import MAKERS, attention, network

import narrowcast as nc
from narrowcast.backends.cpu.codegen.dot import pairs
from narrowcast.backends.cpu.schedule import launches
from narrowcast.targets import host


@pytest.fixture(autouse=True)
def pedantic_and_shared(monkeypatch):
    monkeypatch.setattr(launches, "OPERATIONS_PER_THREAD", 64)
    with nc.math_mode("pedantic"):
        yield


def check(program, arguments, actual):
    expected = nc.jit(program, device="reference")(*arguments)
    for result, wanted in zip(actual, expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(x, marks=pytest.mark.slow) for x in range(10, 60))]
)
def test_on_any_number_of_threads(maker, seed, set_threads):
    set_threads(1 + seed % 3)
    program, arguments = maker(seed)
    check(program, arguments, nc.jit(program)(*arguments))


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.name)
def test_on_every_vector_width(maker, target):
    program, arguments = maker(100 + len(target.name))
    check(program, arguments, run_on(target, program, *arguments))


@pytest.mark.parametrize("seed", range(3))
def test_a_network_at_sizes_that_vary(seed):
    program, (x, filters) = network(seed)
    compiled = nc.jit(program)
    for cut in (0, 1, 2, 4):
        arguments = np.ascontiguousarray(x[:, :, cut:]), filters
        check(program, arguments, compiled(*arguments))


@pytest.mark.parametrize("seed", range(3))
def test_attention_at_sizes_that_vary(seed):
    program, (query, key, value, bias) = attention(seed)
    compiled = nc.jit(program)
    for cut in (0, 1, 2, 4):
        keys = [np.ascontiguousarray(x[..., cut:, :]) for x in (key, value)]
        arguments = query, *keys, np.ascontiguousarray(bias[..., cut:])
        check(program, arguments, compiled(*arguments))


@pytest.mark.parametrize("rows", range(2, 21))
def test_every_mix_of_tall_and_short_tiles(rows):
    generator = np.random.default_rng(rows)
    x, weights = (generator.normal(size=shape).astype("f4") for shape in [(rows, 259), (259, 40)])
    narrowed = nc.narrow(lambda x: [x @ weights], "bf16")
    check(narrowed, [x], nc.jit(narrowed)(x))


@pytest.mark.parametrize("tile_rows", [6, 8])
@pytest.mark.parametrize("rows", [2, 9, 14, 41])
def test_the_tiles_of_pairs_with_a_stand_in_for_their_instruction(rows, tile_rows, monkeypatch):
    """Few machines have the instruction. All that surrounds it can run on any."""
    monkeypatch.setattr(pairs, "_add_pairs", pairs._add_one_by_one)
    target = replace(host(), name="stand-in", multiplies_pairs=True, tile_rows=tile_rows)
    generator = np.random.default_rng(rows)
    x, weights = (generator.normal(size=shape).astype("f4") for shape in [(rows, 259), (259, 70)])
    weights.flags.writeable = False
    narrowed = nc.narrow(lambda x: [x @ weights], "bf16")
    with nc.math_mode("default"):
        actual = run_on(replace(target, multiplies_matrices=False), narrowed, x)
    check(narrowed, [x], actual)


@pytest.mark.parametrize("payload", [0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF808000])
def test_a_nan_with_low_bits_survives_a_product_and_its_rounding(payload):
    a, b = np.ones((8, 8), np.float32), np.ones((8, 32), np.float32)
    a.view(np.uint32)[0, 0] = payload
    narrow = nc.asarray(b, "bf16")
    for program in (lambda: a @ narrow, lambda: narrow.T @ narrow + a[0, 0]):
        assert np.isnan(np.asarray(nc.jit(lambda f=program: nc.cast(f(), "bf16"))())[0]).all()


@pytest.mark.parametrize("limit", [0.0, -0.0, 1.5, -np.inf, np.nan])
@pytest.mark.parametrize("extreme", [np.minimum, np.maximum])
def test_an_extreme_with_a_constant_at_every_code(extreme, limit):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)

    def program(x):
        return [extreme(x, limit), extreme(limit, x)]

    check(program, [x], nc.jit(program)(x))
