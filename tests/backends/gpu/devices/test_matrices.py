"""The card's own matrix instructions have the bits of their emulation on the CPU."""

import json
import warnings

import numpy as np
import pytest
import tools
from backends.gpu.kernels.matrix_cases import ODD_SIZES, at_the_edges, every_form, layers
from bits import assert_same_bits
from cards import minilm
from paths import ROOT

import narrowcast as nc
from narrowcast.backends.gpu.backend import trust_in
from narrowcast.backends.gpu.schedule import tiles
from narrowcast.backends.registry import open_device

pytestmark = pytest.mark.gpu

FORMATS = ["bf16", "f16", "tf32"]


@pytest.fixture
def unit():
    """The card's. A failed probe must fail the test, since the emulation would pass it."""
    instructions = open_device("cuda").target.matrix_instructions
    tools.require(instructions, "a card of compute capability 8.0 or more")
    if trust_in("cuda").target.matrix_instructions != instructions:
        trust_in.cache_clear()  # So that this test sees the failure too.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*matrix instruction")
        yield instructions[0].unit


def check(function, *arguments):
    graph = nc.jit(function).lower(*arguments, target=open_device("cuda").target.name).graph
    assert "method=[matrix instructions]" in graph and "emulated" not in graph
    results = nc.jit(function, device="cuda")(*arguments)
    for actual, expected in zip(results, nc.jit(function)(*arguments), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("case", every_form(FORMATS), ids=str)
def test_every_tile_in_every_layout(unit, case, monkeypatch):
    monkeypatch.setattr(tiles, "ENOUGH_BLOCKS", 1)
    check(*case.program(unit))


@pytest.mark.parametrize("case", ODD_SIZES, ids=str)
def test_odd_sizes(unit, case):
    check(*case.program(unit))


@pytest.mark.parametrize("fmt", FORMATS)
def test_every_edge_of_the_arithmetic(unit, fmt):
    check(*at_the_edges(unit, fmt))


@pytest.mark.parametrize("mode", ["pedantic", "default", "fast:bf16"])
def test_layers_in_every_mode(unit, mode):
    function, *arguments = layers(unit)
    with nc.math_mode(mode):
        check(function, *arguments)


def test_a_product_that_fills_the_card(unit, pytestconfig):
    """Blocks then run together, and copies really are in flight. A simulator takes a small one."""
    rows, depth, columns = (
        (70, 264, 72) if hasattr(pytestconfig, "fake_driver") else (2500, 1003, 2312)
    )
    case = ODD_SIZES[0]._replace(rows=rows, depth=depth, columns=columns)
    check(*case.program(unit))


def test_an_encoder_like_minilm_has_the_bits_of_the_cpu(unit, pytestconfig):
    """It has MiniLM's layers and sizes, with seeded weights, for a machine that lacks the file."""
    generator, width, heads = np.random.default_rng(0), 384, 12
    count, batch = (1, 1) if hasattr(pytestconfig, "fake_driver") else (6, 8)

    def weight(*shape):
        values = (generator.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)
        values.flags.writeable = False
        return values

    sizes = [*[(width, width)] * 4, (width, 4 * width), (4 * width, width)]
    blocks = [[(weight(*x), weight(x[1])) for x in sizes] for _ in range(count)]

    def encoder(x):
        for block in blocks:
            *projections, out, up, down = (lambda x, w=w, b=b: x @ w + b for w, b in block)
            q, k, v = (f(x).reshape(batch, -1, heads, 32).swapaxes(1, 2) for f in projections)
            mixed = (nc.softmax(q @ k.mT / np.sqrt(32.0).item()) @ v).swapaxes(1, 2)
            x = nc.layer_norm(x + out(mixed.reshape(x.shape)))
            x = nc.layer_norm(x + down(nc.gelu(up(x))))
        return (x,)

    with nc.math_mode("pedantic"):
        check(nc.narrow(encoder, "bf16", accumulate=unit), weight(batch, 19, width).copy())


@pytest.mark.parametrize("fmt", ["bf16", "f16"])
def test_minilm_has_the_bits_of_the_cpu(unit, fmt, pytestconfig):
    batch, length = (2, 5) if hasattr(pytestconfig, "fake_driver") else (8, 20)
    text = (ROOT / "examples" / "sentences.json").read_text()
    feeds = {x: np.array(rows)[:batch, :length] for x, rows in json.loads(text).items() if "_" in x}
    model = nc.narrow(minilm(), fmt, accumulate=unit)
    (expected,) = model(feeds).values()
    (actual,) = model({name: nc.asarray(x, device="cuda") for name, x in feeds.items()}).values()
    assert actual.device == "cuda" and np.isfinite(np.asarray(expected, np.float32)).all()
    assert_same_bits(actual, expected)
