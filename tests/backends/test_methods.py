"""The compute-type plan, over every kind of format, mode and card."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from nvidia_table import admits

import narrowcast as nc
from narrowcast.backends.cpu.methods import METHODS as CPU_METHODS
from narrowcast.backends.gpu.cuda.methods import ROUTINES
from narrowcast.backends.gpu.methods import METHODS as GPU_METHODS
from narrowcast.driver.pipeline import prepare
from narrowcast.formats import as_dtype
from narrowcast.ir import Windows, make, placeholder, verify
from narrowcast.schedule.plans import Product
from narrowcast.schedule.products import choose_method, plan_products
from narrowcast.targets import TARGETS, find_target

FLOATS = "e2m1fn e4m3fn e5m2 e4m3fnuz e5m4 e8m0fnu bf16 f16 tf32 f32 e11m10 f64".split()  # noqa: SIM905
MODES = ("pedantic", "default", "fast", "fast:tf32", "fast:bf16", "fast:f16")


class Request(NamedTuple):
    stored: tuple
    accumulator: object
    result: object
    mode: str
    operation: str = "matmul"
    rows: int = 8
    depth: int = 64
    columns: int = 32


def product(a, b=None, accumulator="f32", result=None, mode="default", **changes):
    stored = as_dtype(a), as_dtype(b or a)
    return Request(stored, as_dtype(accumulator), as_dtype(result or accumulator), mode, **changes)


def choose_plan(request, target):
    stored, accumulator, result, mode, operation, rows, depth, columns = request
    shapes, prologue = [(rows, depth), (depth, columns)], {}
    if operation == "convolution":
        shapes = [(rows, depth, 1), (1, depth, columns)]
        prologue = {"prologue": Windows(((0, 0),), (1,), (1,), 1)}
    with nc.math_mode(mode):
        dot = make("dot", *map(placeholder, stored, shapes), accumulator=accumulator, **prologue)
    methods = GPU_METHODS if target.dialect else CPU_METHODS
    return choose_method(Product(dot, target, stored, result), methods).plan


def every_product():
    floats = [
        (a, b, accumulator, result)
        for a, b in itertools.product(FLOATS, repeat=2)
        for accumulator, results in [
            ("f32", ["f32", "bf16", "f16", "e4m3fn"]),
            ("f64", ["f64", "f32"]),
            ("f16", ["f16"]),
            ("bf16", ["bf16"]),
        ]
        for result in results
    ]
    integers = itertools.product(
        *[["int8", "uint8", "int16"]] * 2, ["int32", "int64"], [None, "f32"]
    )
    for types, mode in itertools.product([*floats, *integers], MODES):
        yield product(*types, mode)


def keeps_every_value(source, result):
    """By trying them, or for the formats that are too wide for that, by their fields."""
    if source == result or not isinstance(source, nc.Format):
        return source == result
    if source.bits > 16:
        return all(
            getattr(source, field) <= getattr(result, field)
            for field in ("exponent_bits", "mantissa_bits")
        )
    values = nc.from_bits(np.arange(2**source.bits), source).astype("f64")
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(result.dtype).astype(float), values, equal_nan=True)


@pytest.mark.thorough
def test_every_vendor_plan_is_a_combination_that_nvidia_documents():
    cards = [find_target(f"sm_{capability}") for capability in (75, 80, 89, 90, 120)]
    requests, used, conversions = list(every_product()), set(), set()
    requests += [request._replace(operation="convolution") for request in requests[::7]]
    requests += [product(x, None, "f32", x, operation="convolution") for x in ("bf16", "f16")]
    requests += [product("f32", mode="fast:tf32", operation="convolution")]
    for request, card in itertools.product(requests, cards):
        plan = choose_plan(request, card)
        assert plan.accumulator == request.accumulator
        assert plan.result in (request.result, request.accumulator)
        if ":" not in request.mode:
            assert plan.rounded == request.stored
            assert "TF32" not in plan.compute
            assert "FAST" not in plan.compute
        if plan.is_vendor:
            assert request.mode != "pedantic"
            names = [dtype.name for dtype in (*plan.inputs, plan.result)]
            assert admits(plan.engine, *names, plan.compute, card.capability), plan
            assert plan.engine != "cuDNN" or request.operation == "convolution"
            used.add((plan.engine, plan.inputs, plan.compute))
            conversions.update(zip(plan.rounded, plan.inputs, strict=True))
    assert used == {(row.engine, row.inputs, row.compute) for row in ROUTINES}
    assert [pair for pair in conversions if not keeps_every_value(*pair)] == []


def test_only_nvidia_cards_have_vendor_plans():
    for target in TARGETS.values():
        assert choose_plan(product("f32"), target).is_vendor == target.name.startswith("sm_")


CHOICES = [
    (product("bf16", result="bf16"), 90, "cuBLAS bfloat16 32F bfloat16"),
    (product("bf16", result="f16"), 90, "cuBLAS bfloat16 32F float32"),
    (product("bf16", result="bf16"), 75, "cuBLAS float32 32F float32"),
    (product("bf16", "f16"), 90, "cuBLAS float32 32F float32"),
    (product("e5m4", result="e5m4"), 90, "cuBLAS bfloat16 32F float32"),
    (product("e4m3fn", "e5m2", mode="fast"), 89, "cuBLASLt float8_e4m3fn 32F float32"),
    (product("e4m3fn", "e5m2", result="bf16"), 89, "cuBLAS bfloat16 32F bfloat16"),
    (product("e4m3fn", mode="fast"), 80, "cuBLAS bfloat16 32F float32"),
    (product("e5m2", mode="fast"), 90, "cuBLAS bfloat16 32F float32"),
    (product("e4m3fn", mode="fast", depth=40), 90, "cuBLAS bfloat16 32F float32"),
    (product("e4m3fn", mode="fast", columns=8), 90, "cuBLAS bfloat16 32F float32"),
    (product("f32", mode="fast"), 90, "cuBLAS float32 32F float32"),
    (product("f32", mode="fast:tf32"), 80, "cuBLAS float32 32F_FAST_TF32 float32"),
    (product("f32", mode="fast:tf32"), 75, "cuBLAS float32 32F float32"),
    (product("f32", mode="fast:bf16"), 90, "cuBLAS float32 32F_FAST_16BF float32"),
    (product("f32", mode="fast:f16"), 75, "cuBLAS float32 32F_FAST_16F float32"),
    (product("f32", "bf16", mode="fast:bf16"), 90, "cuBLAS bfloat16 32F float32"),
    (product("f32", accumulator="f64", mode="fast:tf32"), 90, "cuBLAS float64 64F float64"),
    (product("f16", accumulator="f16"), 90, "kernel float16 float32 float16"),
    (product("f16", accumulator="f16", mode="fast"), 90, "cuBLAS float16 16F float16"),
    (product("bf16", accumulator="bf16", mode="fast"), 90, "kernel bfloat16 float32 bfloat16"),
    (product("int8", accumulator="int32"), 75, "cuBLAS int8 32I int32"),
    (product("int8", accumulator="int32", depth=6), 90, "kernel int8 int32 int32"),
    (product("int8", accumulator="int32", depth=2**17), 90, "kernel int8 int32 int32"),
    (product("f32", rows=2**31), 90, "kernel float32 float32 float32"),
    (product("f16", result="f16", operation="convolution"), 75, "cuDNN float16 32F float16"),
    (product("bf16", operation="convolution"), 90, "cuDNN float32 32F float32"),
    (product("int8", accumulator="int32", operation="convolution"), 90, "cuBLAS int8 32I int32"),
]


@pytest.mark.parametrize(("request_", "capability", "expected"), CHOICES)
def test_the_choice_among_the_rows_that_fit(request_, capability, expected):
    plan = choose_plan(request_, find_target(f"sm_{capability}"))
    assert f"{plan.engine} {plan.inputs[0]} {plan.compute} {plan.result}" == expected


def test_a_cpu_multiplies_pairs_only_where_bfloat16_holds_the_operands():
    cpu = replace(find_target("x86-64-v4"), multiplies_pairs=True)
    paired = [product("bf16"), product("e4m3fn", "bf16"), product("f32", mode="fast:bf16")]
    for request in paired:
        assert choose_plan(request, cpu)[4:6] == ((as_dtype("bf16"),) * 2, "bf16 pairs")
        assert choose_plan(request, replace(cpu, multiplies_pairs=False)).compute == "float32"
    others = [product("bf16", mode="pedantic"), product("f16"), product("bf16", accumulator="bf16")]
    assert [choose_plan(request, cpu).compute for request in others] == ["float32"] * 3


def test_the_lowered_graph_shows_each_plan():
    x, image = np.ones((8, 16), np.float32), np.ones((2, 4, 9, 9), np.float16)
    with nc.math_mode("fast", precision="tf32"):
        square = nc.jit(lambda x: x @ x.T)
        assert (
            "plan=[kernel matmul: float32 as tf32 x float32 as tf32, compute float32, "
            "accumulate float32, result float32]" in square.lower(x, target="x86-64-v3").graph
        )
        assert "cuBLAS matmul: float32 x float32, compute 32F_FAST_TF32" in (
            square.lower(x, target="sm_80").graph
        )
    convolve = nc.jit(lambda x, w: nc.conv(x, w, padding=1, groups=2))
    filters = image[:, :2, :3, :3]
    assert "cuDNN convolution" in convolve.lower(image, filters, target="sm_80").graph
    assert "kernel convolution" in convolve.lower(image, filters, target="aarch64").graph


@pytest.mark.parametrize(
    ("function", "shapes", "method"),
    [
        (np.matmul, [(8, 16), (16, 8)], "tiles"),
        (np.matmul, [(16,), (16, 8)], "single row"),
        (np.matmul, [(8, 16), (16,)], "single row"),
        (np.matmul, [(8, 300), (300,)], "reduction if contiguous"),
        (lambda x, w: nc.conv(x, w, groups=4), [(2, 4, 9), (4, 1, 3)], "depthwise"),
    ],
)
def test_the_lowered_graph_names_the_method(function, shapes, method):
    arguments = [np.ones(shape, np.float32) for shape in shapes]
    assert f"method=[{method}]" in nc.jit(function).lower(*arguments, target="aarch64").graph


@pytest.mark.parametrize(("methods", "target"), [(CPU_METHODS, "aarch64"), (GPU_METHODS, "sm_90")])
def test_the_graph_that_fusion_reads_is_well_typed(methods, target):
    def layers(x, w):
        x = nc.conv(x, w, padding=((0, 1), 2))
        return nc.cond(
            x.sum() > 0, lambda x: nc.conv(x, w[:, :1], groups=4), lambda x: x[..., 2:, 2:], x
        )

    with nc.math_mode("fast:bf16"):
        traced, _ = nc.jit(layers).trace(np.ones((2, 4, 9, 9), "f"), np.ones((4, 4, 3, 3), "f"))
    planned = plan_products(prepare(traced.graph), methods, find_target(target))
    assert len(planned.choices) == 2
    verify(planned.graph)
