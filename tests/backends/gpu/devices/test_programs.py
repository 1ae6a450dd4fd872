"""Programs on a GPU give the interpreter's bits."""

import json
import re

import node_cases
import numpy as np
import pytest
from bits import assert_same_bits
from cards import minilm
from paths import ROOT
from random_programs import random_program
from target_programs import CASES

import narrowcast as nc
from narrowcast.api.arrays.array import DeviceArray
from narrowcast.api.compiling.draws import same_draws
from narrowcast.backends.device import DeviceData
from narrowcast.backends.registry import open_device


def sampled(values, is_quick):
    return [pytest.param(x, marks=[] if is_quick(x) else [pytest.mark.slow]) for x in values]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_target_programs(gpu, case):
    results = nc.jit(case.function, device=gpu)(*case.arguments)
    assert {result.device for result in results} == {gpu}
    case.check(results)


@pytest.mark.parametrize("seed", sampled(range(100), lambda seed: seed < 2))
def test_random_programs(gpu, seed):
    """The arguments are views, with any strides. Every other one is on the device already."""
    program, arguments = random_program(seed)
    expected = nc.jit(program, device="reference")(*arguments)
    for at in range(seed % 2, len(arguments), 2):
        data, dtype = arguments[at]._stored()
        arguments[at] = DeviceArray(DeviceData.upload(open_device(gpu), data), dtype, gpu)
    for actual, wanted in zip(nc.jit(program)(*arguments), expected, strict=True):
        assert (actual.dtype, actual.device) == (wanted.dtype, gpu)
        assert_same_bits(actual, wanted)


QUICK_NODES = [
    *("gather_negative_indices", "if", "top_k", "scatternd_add"),
    *("cast_FLOAT_to_FLOAT8E4M3FN", "maxpool_2d_pads"),
]


def node_sample():
    """The first case of each operator, unless it is written out in others."""
    firsts = {}
    for name, case in node_cases.cases().items():
        if not re.search("expanded|ai_onnx_ml|image_decoder|tfidf|scan_sum", name):
            last = case.proto.graph.node[-1]
            if not last.domain:
                firsts.setdefault(last.op_type, name)
    return sorted({*firsts.values(), *QUICK_NODES})


@pytest.mark.parametrize("name", sampled(node_sample(), QUICK_NODES.__contains__))
def test_onnx_nodes(gpu, name):
    case = node_cases.cases()[name]
    assert nc.onnx.Backend.supports_device(gpu.upper())
    with same_draws(0):
        results = [
            nc.onnx.Backend.run_model(case.proto, case.inputs, x) for x in (gpu, "reference")
        ]
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("fmt", "batch", "length"),
    [
        ("bf16", 2, 5),
        *(pytest.param(x, 8, 20, marks=pytest.mark.slow) for x in ("bf16", "f16", "f32")),
    ],
)
@pytest.mark.thorough
def test_minilm_has_the_bits_of_the_cpu(gpu, fmt, batch, length):
    text = (ROOT / "examples" / "sentences.json").read_text()
    feeds = {x: np.array(rows)[:batch, :length] for x, rows in json.loads(text).items() if "_" in x}
    model = nc.narrow(minilm(), fmt)
    (expected,) = model(feeds).values()
    (actual,) = model({name: nc.asarray(x, device=gpu) for name, x in feeds.items()}).values()
    assert actual.device == gpu and np.isfinite(np.asarray(expected, np.float32)).all()
    assert_same_bits(actual, expected)


def test_arrays_from_outside_are_read_at_each_call(gpu):
    on_host, on_device = np.float32([1, 2]), nc.asarray(np.eye(2), "f32", device=gpu)

    def function(x):
        return x @ on_device.T + on_host + x * on_device.sum()

    runs, x = [nc.jit(function, device=device) for device in (gpu, "cpu")], np.float32([3, 5])
    for step in range(3):
        on_host[0], on_device[0, 1] = step, -step
        assert runs[0](x).tolist() == runs[1](x).tolist() == function(x).tolist()


def test_writes_and_integers_are_checked_on_the_device(gpu):
    def step(w, g, n):
        w -= g * 2**n
        return w

    w = nc.asarray(np.ones((2, 3)), device=gpu)
    assert nc.jit(step)(w[0], w[1], 1).tolist() == [-1] * 3
    with pytest.raises(ValueError, match="shares it"):
        nc.jit(step)(w[0], w[0], 1)
    with pytest.raises(OverflowError, match="64 bits"):
        nc.jit(step)(w[0], w[1], 64)
    turned = w.T + 1
    turned.ravel()[0], turned.T.ravel()[1] = 7, 9
    assert turned.tolist() == [[2, 2], [9, 2], [2, 2]]
