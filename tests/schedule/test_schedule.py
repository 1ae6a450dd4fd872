"""What gets fused, what gets stored, and what is shared."""

import re

import numpy as np
import pytest
from bits import assert_same_bits

import narrowcast as nc
from narrowcast.api.compiling.families import strides_of
from narrowcast.backends.cpu.schedule.kernels import DotKernel, TurningKernel
from narrowcast.backends.cpu.schedule.program import schedule
from narrowcast.driver.pipeline import prepare
from narrowcast.schedule.placement import KERNEL_LIMIT
from narrowcast.targets import TARGETS, host

WIDE_FILTERS = np.ones((32, 8, 3, 3), np.float32)
WIDE_FILTERS.flags.writeable = False


def plan(function, *arguments):
    traced, stored = nc.jit(function).trace(*arguments)
    return schedule(prepare(traced.graph), list(map(strides_of, stored)), host(), 2, True)


def ones(*shape):
    return nc.asarray(np.ones(shape), "bf16")


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def test_a_chain_through_views_is_one_kernel():
    program = plan(lambda a, b: ((a * b).T[::2] + 1).reshape(25, 2, 300), ones(300, 100), ones(100))
    assert [len(launch.calls) for launch in program.launches] == [1]
    assert program.arena_bytes == 0


@pytest.mark.parametrize("function", [nc.softmax, layer_norm])
def test_reductions_over_the_same_rows_are_one_launch(function):
    program = plan(function, ones(8, 128, 384))
    assert len(program.launches) == 1
    assert program.arena_bytes == 0


def test_a_product_takes_its_tail():
    program = plan(lambda x, w, b: np.tanh(x @ w + b), ones(4, 50, 64), ones(64, 96), ones(96))
    assert [type(kernel) for kernel in program.kernels] == [DotKernel]
    assert program.arena_bytes == 0


@pytest.mark.parametrize("accumulate", ["f32", "f16"])
@pytest.mark.parametrize("fmt", ["bf16", "f16", "e4m3fn", "e5m4"])
@pytest.mark.parametrize(("rows", "order"), [(16, "F"), (7, "C"), (45, "F")])
def test_a_product_rounds_its_arguments_as_it_packs_them(rows, order, fmt, accumulate):
    def product(x, w):
        return nc.matmul(nc.cast(x, fmt), nc.cast(w.T, fmt).T, accumulate=accumulate, dtype="f32")

    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, 270), np.float32)
    w = generator.standard_normal((270, 37), np.float32).copy(order)
    w[5, :5], x[1, 9] = [np.inf, np.nan, 7e4, 3.4e38, 1e-40], np.uint32(0x7F800001).view(np.float32)
    with nc.math_mode("pedantic"):
        assert [type(kernel) for kernel in plan(product, x, w).kernels] == [DotKernel]
        exact = product(*(nc.asarray(each, device="reference") for each in (x, w)))
        assert_same_bits(nc.jit(product)(x, w), exact)


def test_kernels_do_not_depend_on_sizes():
    def block(x, w):
        return nc.softmax(layer_norm(x) @ w)

    small, large = (
        plan(block, ones(2, 9, 70), ones(70, 70)),
        plan(block, ones(5, 33, 90), ones(90, 40)),
    )
    assert set(small.kernels) == set(large.kernels)


def test_the_arena_reuses_dead_buffers():
    def deep(x, w):
        for _ in range(20):
            x = x @ w
        return x

    assert plan(deep, ones(64, 64), ones(64, 64)).arena_bytes == 2 * 64 * 64 * 2


def test_owned_weights_are_packed_narrow_and_stay_out_of_the_code():
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    narrowed = nc.narrow(lambda x: x @ weights, "bf16")
    (buffer,) = plan(narrowed, np.ones((8, 64), np.float32)).weights
    assert buffer.panels
    assert buffer.nbytes == weights.nbytes // 2


def test_a_long_chain_is_split_and_never_recursed_over():
    def chain(x):
        for _ in range(3000):
            x = x * 0.5 + 1
        return x

    x = np.arange(5, dtype=np.float32)
    assert max(len(kernel.body) for kernel in plan(chain, x).kernels) <= 2 * KERNEL_LIMIT + 2
    assert_same_bits(nc.jit(chain)(x), chain(x))


def test_a_stencil_does_not_grow_exponentially():
    def smooth(x):
        for _ in range(40):
            x = x[1:] + x[:-1]
        return x

    x = np.arange(2000, dtype=np.float32)
    assert_same_bits(nc.jit(smooth)(x), smooth(x))


@pytest.mark.parametrize(
    ("name", "register"),
    [("x86-64", "%xmm"), ("x86-64-v3", "%ymm"), ("x86-64-v4", "%zmm"), ("aarch64", ".4s")],
)
def test_each_target_uses_its_full_width(name, register):
    lowered = nc.jit(lambda x, w: (x @ w).sum(1) * 3).lower(ones(9, 40), ones(40, 40), target=name)
    assert register in lowered.asm
    assert f"<{TARGETS[name].vector_bytes // 4} x float>" in lowered.llvm
    assert "bfloat" not in lowered.llvm
    assert "__trunc" not in lowered.asm
    assert lowered.object.startswith(b"\x7fELF")


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(nc.Error, match=r"x86-64-v3.*got 'z80'"):
        nc.jit(np.abs).lower(ones(3), target="z80")


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("fmt", ["bf16", "e4m3fn"])
def test_a_product_keeps_its_sums_in_registers(fmt, target):
    x, image, filters = (nc.asarray(np.ones(x), fmt) for x in [(64, 64), *[(32, 8, 3, 3)] * 2])
    with_weights = nc.narrow(lambda image: nc.conv(image, WIDE_FILTERS, padding=1), fmt)
    programs = [(lambda a, b: a.T @ b, x, x), (nc.conv, image, filters), (with_weights, image)]
    for function, *arguments in programs:
        blocks = nc.jit(function).lower(*arguments, target=target).asm.split("\n.LBB")
        loops = (re.split(r"\tj[a-z]+\t", block)[0] for block in blocks)
        tiles = [loop for loop in loops if loop.count("fmadd231") >= 8]
        assert max(tile.count("fmadd231") for tile in tiles) >= 12
        assert not [x for tile in tiles for x in tile.splitlines() if "mm" in x and "%rsp" in x]


def attention(query, key, value):
    return nc.softmax(query @ key.mT / 8) @ (value * 2)


def test_attention_is_one_launch_whose_memory_grows_with_the_length():
    short, long = (plan(attention, *[ones(4, length, 64)] * 3) for length in (2048, 8192))
    assert [len(launch.calls) > 1 for launch in long.launches] == [False, True]
    for program, length in ((short, 2048), (long, 8192)):
        assert program.arena_bytes == 4 * length * 64 * 2
    assert long.launches[1].scratch_bytes < 4 * short.launches[1].scratch_bytes < 2**24


def test_convolutions_keep_channels_last_and_copy_no_windows():
    def layers(x, w):
        for _ in range(3):
            x = np.maximum(nc.conv(x, w, padding=1), 0)
        return x

    image, filters = (np.ones(shape, np.float32) for shape in [(1, 32, 60, 60), (32, 32, 3, 3)])
    program = plan(layers, image, filters)
    kinds = [type(call.kernel) for launch in program.launches for call in launch.calls]
    assert (kinds.count(TurningKernel), kinds.count(DotKernel)) == (2, 3)
    assert program.arena_bytes < 3.3 * image.nbytes


def test_the_first_few_of_a_sort_are_selected():
    (launch, *_) = plan(lambda x: np.argsort(x)[:40], ones(50_000)).launches
    assert launch.calls[0].kernel.in_scratch
