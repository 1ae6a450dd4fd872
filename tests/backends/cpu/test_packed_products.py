"""Products of packed weights: they stay packed, and have the bits of decoding first."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits, run_on
from c_programs import call_from_c, can_run
from onnx_models import model_of, node, relative_error
from typed_nodes import TypedCall

import narrowcast as nc
from narrowcast.backends.cpu.methods import METHODS
from narrowcast.backends.cpu.schedule.program import schedule
from narrowcast.errors import CompilerError
from narrowcast.formats import FLOAT32
from narrowcast.formats.blocks import BLOCK_FORMATS
from narrowcast.ir import make, verify
from narrowcast.ir.contraction import decoding_of
from narrowcast.reference import interpret
from narrowcast.schedule.access import row_major
from narrowcast.schedule.products import plan_products
from narrowcast.support.memory import release_pages
from narrowcast.targets import find_target, host

COLUMNS = 37
thorough = pytest.mark.thorough


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(np.uint8)


def packed(rows, depth, bits=4, size=32, zeros=False, level=0, dtype=np.float32, columns=COLUMNS):
    blocks = -(-depth // size)
    return TypedCall(
        "com.microsoft.MatMulNBits",
        normal(rows, depth).astype(dtype),
        octets(columns, blocks, size * bits // 8),
        (normal(columns, blocks) / 2**bits).astype(dtype),
        octets(columns, -(-blocks * bits // 8)) if zeros else None,
        fixed=(1, 2, 3),
        K=depth,
        N=columns,
        bits=bits,
        block_size=size,
        accuracy_level=level,
    )


def dequantized(rows, codes, scales, zeros=None, transposed=False, **attributes):
    """`DequantizeLinear` and then a product, as a model and its feeds."""
    weights = {"codes": codes, "scales": scales} | ({} if zeros is None else {"zeros": zeros})
    nodes = [
        node("DequantizeLinear", " ".join(weights), "w", **attributes),
        node("Gemm", "x w", "y", transB=int(transposed)),
    ]
    x = normal(rows, codes.shape[transposed]).astype(scales.dtype)
    return model_of(nodes, {"x": (x.dtype, x.shape)}, weights=weights, opset=23), {"x": x}


def graph_of(proto, feeds, fmt=None):
    model = nc.onnx.load(proto)
    return (nc.narrow(model, fmt) if fmt else model).lower(feeds)._graph


def method_of(graph):
    (choice,) = plan_products(graph, METHODS, host()).choices.values()
    return choice.methods[0].name


def weight_bytes(graph):
    strides = [row_major(x.shape) for x in graph.inputs]
    return sum(x.nbytes for x in schedule(graph, strides, host(), 1, keep_weights=True).weights)


def assert_decoded_exactly(proto, feeds, fmt=None):
    with nc.math_mode("pedantic"):
        assert method_of(graph_of(proto, feeds, fmt)) == "decoded panels"
        models = (nc.onnx.load(proto, device=device) for device in ("cpu", "reference"))
        ours, expected = ((nc.narrow(x, fmt) if fmt else x)(feeds) for x in models)
    assert_same_bits(*ours.values(), *expected.values())


@pytest.mark.parametrize(
    ("rows", "depth", "options"),
    [
        (1, 288, {}),
        (7, 296, {"zeros": True}),
        (7, 288, {"level": 4}),
        pytest.param(1, 528, {"bits": 8, "size": 512, "zeros": True}, marks=thorough),
        pytest.param(3, 48, {"bits": 2, "size": 16, "zeros": True}, marks=thorough),
        pytest.param(1, 64, {"dtype": np.float16}, marks=thorough),
        pytest.param(2, 32, {}, marks=thorough),
    ],
)
def test_packed_integers_have_the_interpreters_bits(rows, depth, options):
    call = packed(rows, depth, **options)
    assert_decoded_exactly(call.proto, call.feeds)


def four_bits(*shape, dtype=ml_dtypes.int4):
    return (octets(*shape) % 16 - 8 * (dtype == ml_dtypes.int4)).astype(np.int8).astype(dtype)


LINEAR = {
    "int4": dequantized(1, four_bits(296, 21), normal(10, 21), axis=0, block_size=32),
    "uint4, transposed, in f16": dequantized(
        5,
        four_bits(21, 64, dtype=ml_dtypes.uint4),
        normal(21, 4).astype(np.float16),
        four_bits(21, 4, dtype=ml_dtypes.uint4),
        transposed=True,
        block_size=16,
    ),
    "int8 by column": dequantized(5, octets(300, 21).view(np.int8), normal(21), axis=1),
    "uint8 by tensor": dequantized(1, octets(300, 21), np.float32(0.3), np.uint8(99)),
    "fp4": dequantized(
        1, normal(64, 21).astype(ml_dtypes.float4_e2m1fn), normal(4, 21), axis=0, block_size=16
    ),
}


@pytest.mark.parametrize(
    "name", [name if "int4" in name else pytest.param(name, marks=thorough) for name in LINEAR]
)
def test_another_operations_codes_stay_packed(name):
    assert_decoded_exactly(*LINEAR[name])


def test_narrow_rounds_each_decoded_weight():
    proto, feeds = LINEAR["int4"]
    assert_decoded_exactly(proto, feeds, "bf16")


@pytest.mark.parametrize(
    "name", [x if x == "mxfp4" else pytest.param(x, marks=thorough) for x in BLOCK_FORMATS]
)
def test_block_formats_stay_packed(name):
    weights = normal(272, 32) * 2.0 ** np.float32(np.arange(-64, 64, 4))
    weights[3, 5] = np.inf
    blocks = nc.quantize(weights, name, axis=0)

    def product(x):
        return x @ blocks

    x = normal(3, 272)
    graph = nc.jit(product).lower(x)._graph
    assert weight_bytes(graph) < weights.size * (0.9 if "4" in name[:5] else 1.3)
    assert_same_bits(nc.jit(product)(x), nc.jit(product, device="reference")(x))
    assert_same_bits(nc.asarray(x) @ blocks, nc.asarray(x) @ blocks.dequantize())


def test_operands_in_a_block_format_stay_packed():
    weights, x = nc.asarray(normal(64, 32)), normal(1, 64)
    ours, expected = (
        nc.narrow(nc.jit(lambda x: x @ weights, device=device), "bf16", operands="mxfp4")
        for device in ("cpu", "reference")
    )
    assert "decoded panels" in ours.lower(x).graph
    assert_same_bits(ours(x), expected(x))


@pytest.mark.parametrize("rows", [1, 7])
def test_int4_takes_half_a_byte_and_its_scales(rows):
    call = packed(rows, 256, columns=64, level=4)
    assert weight_bytes(graph_of(call.proto, call.feeds)) == 64 * (128 + 8 * 4 + 4)


@pytest.mark.parametrize(
    ("rows", "depth", "options"),
    [
        (1, 288, {}),
        (7, 560, {"bits": 8, "zeros": True}),
        pytest.param(1, 4200, {"bits": 8, "size": 128}, marks=thorough),
        pytest.param(270, 64, {"size": 16, "zeros": True, "columns": 530}, marks=thorough),
        pytest.param(5, 64, {"bits": 2}, marks=thorough),
    ],
)
def test_integer_blocks_are_as_precise_as_the_written_order(rows, depth, options):
    call = packed(rows, depth, level=4, **options)
    assert method_of(graph_of(call.proto, call.feeds)) == "integer blocks"
    assert relative_error(*call.run("cpu"), *call.run("reference")) < 5e-7


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=thorough)])
def test_the_largest_codes_overflow_no_integer(bits):
    x, codes = np.float32([[1] * 64, [-1] * 64]), np.full((2, 2, 4 * bits), 255, np.uint8)
    inputs = x, codes, np.ones((2, 2), np.float32), np.zeros((2, bits // 4), np.uint8)
    sizes = {"K": 64, "N": 2, "bits": bits, "block_size": 32, "accuracy_level": 4}
    (y,) = TypedCall("com.microsoft.MatMulNBits", *inputs, fixed=(1, 2, 3), **sizes).run("cpu")
    np.testing.assert_allclose(y, 64 * (2**bits - 1) * x[:, :2], rtol=1e-6)


def test_an_overflow_before_the_rounding_to_int8_is_not_hidden():
    call = packed(7, 288, level=4)
    call.feeds["x0"][0, 40], call.feeds["x0"][1, 7], call.feeds["x0"][2] = np.inf, np.nan, 0
    (y,) = call.run("cpu")
    assert np.isnan(y[:2]).all() and not y[2].any() and np.isfinite(y[3:]).all()


@thorough
@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3"])
@pytest.mark.parametrize("bits", [4, 8])
def test_integer_blocks_have_the_same_bits_for_any_target_and_batch(bits, target):
    call = packed(5, 288, bits, level=4, zeros=True)
    model, x = nc.onnx.load(call.proto), call.feeds["x0"]
    (expected,) = call.run("cpu")
    assert_same_bits(run_on(find_target(target), lambda x: model({"x0": x})["y0"], x), expected)
    single = packed(1, 288, bits, level=4, zeros=True)
    single.feeds["x0"] = x[3:4]
    assert_same_bits(*single.run("cpu"), expected[3:4])


@pytest.mark.parametrize(
    "target",
    [
        *(pytest.param(name, marks=thorough) for name in ("x86-64-v4", "aarch64")),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("ppc64le", "riscv64")),
    ],
)
def test_integer_blocks_exported_to_other_targets(target, tmp_path):
    calls = []
    for call in packed(1, 64, level=4), packed(5, 64, 8, level=4, zeros=True):
        lowered = nc.onnx.load(call.proto).lower(call.feeds, target=target)
        assert ("vpmaddubsw" in lowered.asm) == target.startswith("x86")
        calls.append(
            (lowered, [nc.asarray(call.feeds["x0"])], list(map(nc.asarray, call.run("cpu"))))
        )
    if not can_run(target):
        pytest.skip(f"compiled, but nothing here runs {target}")
    for (*_, expected), (status, results) in zip(
        calls, call_from_c(target, tmp_path, calls), strict=True
    ):
        assert status == 0
        assert_same_bits(*results, *expected)


def test_codes_that_a_function_multiplies_are_rounded_as_it_says():
    """Integer sums would skip the rounding of each code times its scale."""
    codes, scales = nc.asarray(octets(2, 32, 16)), nc.asarray(normal(2, 1, 16))

    def product(x, x_scales):
        weights = (codes.astype(np.float32) - np.float32(3)) * scales
        return (x.astype(np.float32) * x_scales).reshape(3, 64) @ weights.reshape(64, 16)

    arguments = octets(3, 2, 32).view(np.int8), normal(3, 2, 1)
    assert_same_bits(nc.jit(product)(*arguments), nc.jit(product, device="reference")(*arguments))


@pytest.mark.parametrize(
    "case",
    [
        dequantized(2, four_bits(36, 20), normal(3, 20), axis=0, block_size=12),
        dequantized(2, four_bits(32, 32), normal(32, 2), axis=1, block_size=16),
        dequantized(2, four_bits(32, 20), normal(32), axis=0),
    ],
    ids=["blocks that split a word", "blocks of columns", "a scale for each term"],
)
def test_other_layouts_are_decoded_first(case):
    proto, feeds = case
    assert method_of(graph_of(proto, feeds)) == "tiles"
    ours, expected = (nc.onnx.load(proto, device=x)(feeds)["y"] for x in ("cpu", "reference"))
    assert_same_bits(ours, expected)


@pytest.mark.parametrize(
    ("nodes", "method"),
    [
        ("Less codes zero, Where flags scales scaled", "tiles"),
        ("Less scaled scales, Where flags scales scaled", "decoded panels"),
        pytest.param("Neg scaled, Max flags scaled", "decoded panels", marks=thorough),
        pytest.param("Transpose scaled, Add flags scaled", "tiles", marks=thorough),
    ],
)
def test_any_arithmetic_on_codes_keeps_its_bits(nodes, method):
    (first, reads), (second, others) = (x.split(" ", 1) for x in nodes.split(", "))
    steps = [
        node("DequantizeLinear", "codes scales", "scaled"),
        node(first, reads, "flags"),
        node(second, others, "w"),
        node("MatMul", "x w", "y"),
    ]
    weights = {"codes": octets(24, 24).view(np.int8), "scales": normal(24), "zero": np.int8(0)}
    proto, feeds = model_of(steps, {"x": ("f4", [2, 24])}, weights=weights), {"x": normal(2, 24)}
    assert method_of(graph_of(proto, feeds)) == method
    ours, expected = (nc.onnx.load(proto, device=x)(feeds)["y"] for x in ("cpu", "reference"))
    assert_same_bits(ours, expected)


@pytest.mark.parametrize("level", [0, 4])
def test_the_planned_graph_is_well_typed_and_means_the_same(level):
    call = packed(3, 72, zeros=True, level=level)
    graph = graph_of(call.proto, call.feeds)
    planned = plan_products(graph, METHODS, host()).graph
    verify(planned)
    arguments = [call.feeds["x0"].view(np.uint32)]
    np.testing.assert_array_equal(interpret(planned, arguments), interpret(graph, arguments))
    (dot,) = filter(decoding_of, planned.nodes)
    with pytest.raises(CompilerError, match="codes and parameters"):
        make("dot", *dot.inputs[:-1], accumulator=FLOAT32, prologue=dot["prologue"])


@thorough
def test_a_files_four_bit_codes_are_not_kept_in_memory_unpacked():
    proto, feeds = dequantized(1, four_bits(2048, 2048), normal(64, 2048), axis=0, block_size=32)
    tracemalloc.start()
    try:
        model = nc.onnx.load(proto)
        y = model(feeds)["y"]
        weights = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        held = sum(x.size for x in tracemalloc.take_snapshot().filter_traces([weights]).traces)
    finally:
        tracemalloc.stop()
    assert 2**21 < held < 2**22
    values = four_bits(2048, 2048).astype(np.float64) * np.repeat(normal(64, 2048), 32, 0)
    assert relative_error(y, feeds["x"] @ values) < 1e-6


def test_packing_leaves_a_privately_mapped_weight_as_it_was(tmp_path):
    np.zeros((64, 64), np.float32).tofile(tmp_path / "weights")
    weights = np.asarray(np.memmap(tmp_path / "weights", np.float32, "c", shape=(64, 64)))
    weights[:] = 1
    weights.flags.writeable = weights.base.flags.writeable = False
    release_pages(weights)
    assert (weights == 1).all()


def test_the_gradient_passes_straight_through_the_rounding_to_int8():
    rounded, plain = (
        nc.onnx.load(packed(2, 64, level=x).proto, device="reference") for x in (4, 0)
    )
    ours, expected = (
        nc.grad(lambda x, model=model: model({"x0": x})["y0"].sum())(normal(2, 64))
        for model in (rounded, plain)
    )
    assert_same_bits(ours, expected)
