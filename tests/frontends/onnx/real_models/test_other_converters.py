"""What onnxruntime's float16 tool and quantisers make of the real models, against onnxruntime."""

import json
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
from exports import exported
from onnx_models import relative_error
from other_tools import (
    literally,
    quantized_dynamically,
    quantized_statically,
    to_float16,
    with_coded_weights,
    with_packed_weights,
)
from paths import ROOT

import narrowcast as nc
from narrowcast.transforms.precision.narrowing import WIDENING

pytestmark = pytest.mark.slow

SENTENCES = json.loads((ROOT / "examples" / "sentences.json").read_text())
GENERATOR = np.random.default_rng(0)
FEEDS = {name: np.array(rows)[1:3] for name, rows in SENTENCES.items() if "_" in name} | {
    "pixel_values": GENERATOR.standard_normal((1, 3, 224, 224), np.float32),
    "input_features": GENERATOR.standard_normal((1, 80, 3000), np.float32),
}
TO_FLOAT16 = {
    "throughout": to_float16(),
    "inside": to_float16(keep_io_types=True),
    "without inference": to_float16(keep_io_types=True, disable_shape_infer=True),
    "but some": to_float16(
        op_block_list=["Softmax", "Pow", "ReduceMean", "Relu", "Range"],
        force_fp16_initializers=True,
    ),
}
QUANTIZERS = {
    "dynamic": quantized_dynamically("QUInt8"),
    "dynamic by channel": quantized_dynamically(per_channel=True, reduce_range=True),
    "QDQ": quantized_statically("QDQ", "QInt8", "QInt8"),
    "QDQ by channel": quantized_statically("QDQ", "QInt8", "QInt8", per_channel=True),
    "QDQ of 16 bits": quantized_statically(
        "QDQ", "QUInt16", "QInt8", extra_options={"UseQDQContribOps": True}
    ),
    "QOperator": quantized_statically("QOperator"),
    "4 bits": with_packed_weights(block_size=32, is_symmetric=True),
    "8 bits": with_packed_weights(bits=8, block_size=128),
    "4 bits as QDQ": with_packed_weights("QDQ", block_size=64),
    "NF4": with_coded_weights(1),
}
QUANTIZED = {
    "minilm": ["dynamic", "dynamic by channel", "QDQ", "QOperator", "4 bits", "8 bits", "NF4"],
    "resnet-50.torchscript": ["dynamic", "QDQ by channel", "QDQ of 16 bits", "QOperator"],
    "resnet-50.dynamo": ["QDQ", "QOperator"],
    "t5-small.torchscript": ["dynamic by channel", "4 bits"],
    "flan-t5-small.dynamo": ["dynamic", "4 bits as QDQ"],
    "distilgpt2.torchscript": ["dynamic", "QOperator", "4 bits"],
    "dinov2-small.dynamo": ["dynamic", "QDQ by channel", "QOperator", "8 bits"],
    "whisper-tiny.torchscript": ["dynamic", "4 bits"],
}
"""A selection. On some other pairs, such as T5 with static scales, onnxruntime itself fails."""


@contextmanager
def converted(name, convert):
    """The converted file, and its feeds."""
    if name == "minilm":
        source = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    else:
        source = exported(*name.split("."))
    feeds = {name: FEEDS[name] for name in nc.onnx.load(source).inputs}
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep them all.
        convert(source, path := Path(folder, "model.onnx"), feeds)
        inputs = nc.onnx.load(path).inputs
        yield path, {name: x.astype(inputs[name].dtype) for name, x in feeds.items()}


def first_output(model, feeds):
    return np.asarray(model(feeds)[model.outputs[0]])


@pytest.mark.parametrize("way", TO_FLOAT16)
@pytest.mark.parametrize("name", [name for name in QUANTIZED if "t5" not in name])
def test_float16(name, way):
    """onnxruntime's CPU provider computes most of such a file in float32."""
    with converted(name, TO_FLOAT16[way]) as (path, feeds):
        actual, expected = first_output(nc.onnx.load(path), feeds), literally(path, feeds)[0]
    print(f"{name}, {way}: {relative_error(actual, expected):.2g}")
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < 0.005


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_float16_that_overflows_where_onnxruntime_computes_wide(exporter):
    with converted(f"t5-small.{exporter}", TO_FLOAT16["inside"]) as (path, feeds):
        model, expected = nc.onnx.load(path), literally(path, feeds)[0]
    assert relative_error(first_output(model, feeds), expected) > 0.5
    assert relative_error(first_output(model.narrowed(WIDENING), feeds), expected) < 0.01


@pytest.mark.parametrize(("name", "way"), [(x, way) for x in QUANTIZED for way in QUANTIZED[x]])
def test_quantized(name, way):
    """One code that lands on the other side of a tie moves many in the next layer, and so on.

    So each stretch from codes to codes is compared by itself, on onnxruntime's codes.
    """
    with converted(name, QUANTIZERS[way]) as (path, feeds):
        proto = onnx.load(path)
        assert np.isfinite(first_output(nc.onnx.load(path), feeds)).all()
    coded = [x.output[0] for x in proto.graph.node if re.search("^Q|^DynamicQuantize", x.op_type)]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, coded))
    names = [each.name for each in proto.graph.output]
    expected = dict(zip(names, literally(proto.SerializeToString(), feeds), strict=True))
    given = {name: f"{name} given" for name in coded}
    for each in proto.graph.node:
        each.input[:] = [given.get(name, name) for name in each.input]
    for name in coded:
        code = onnx.helper.np_dtype_to_tensor_dtype(expected[name].dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(given[name], code, None))
    actual = nc.onnx.load(proto)(feeds | {given[name]: expected[name] for name in coded})

    error = relative_error(actual[names[0]], expected[names[0]])
    apart = [abs(np.asarray(actual[name]).astype(int) - expected[name]) for name in coded]
    moved = sum(map(np.count_nonzero, apart)) / max(sum(each.size for each in apart), 1)
    print(f"{error:.1g}; of the codes in {len(coded)} tensors, a share of {moved:.1g} differ")
    assert error < 1e-4
    assert all(each.max() <= 1 for each in apart) and moved < 1e-3
