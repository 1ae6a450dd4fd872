"""MiniLM as it is deployed: quantized, fused by onnxruntime, and converted to float16."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx_models import MINILM, onnxruntime_session, relative_error
from paths import ROOT

import narrowcast as nc

pytestmark = pytest.mark.slow
onnxruntime = pytest.importorskip("onnxruntime")
fusion_options = pytest.importorskip("onnxruntime.transformers.fusion_options")
optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")

SENTENCES = json.loads((ROOT / "examples" / "sentences.json").read_text())
FEEDS = {name: np.array(rows) for name, rows in SENTENCES.items() if "_" in name}


@pytest.fixture(scope="module")
def original():
    return nc.onnx.load(MINILM).source.whole_proto()


@pytest.fixture(scope="module")
def wide(original):
    return onnxruntime_session(original).run(None, FEEDS)[0]


def error_of(model, expected, feeds=FEEDS):
    return relative_error(model(feeds)["last_hidden_state"], expected)


def fused_by_onnxruntime(original, multi_head=False):
    options, copy = fusion_options.FusionOptions("bert"), onnx.ModelProto()
    options.use_multi_head_attention = multi_head
    copy.CopyFrom(original)
    copy.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return optimizer.optimize_by_fusion(copy, "bert", 12, 384, options)


def feeds_for(model):
    """Fusing the embeddings makes the ids int32."""
    return {name: FEEDS[name].astype(x.dtype) for name, x in model.source.inputs.items()}


def test_quantized(wide):
    """Eight bits already cost this model an error of 0.3, to which bfloat16 adds little."""
    model = nc.onnx.load(MINILM.replace("model.onnx", "model_quantized.onnx"))
    (expected,) = onnxruntime_session(model.source.whole_proto()).run(None, FEEDS)
    assert error_of(model, expected) < 0.1
    assert error_of(nc.narrow(model, "bf16"), wide) < 1.2 * relative_error(expected, wide)


@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_fused(original, wide, attention):
    proto = fused_by_onnxruntime(original, attention == "MultiHeadAttention").model
    counts = Counter(node.op_type for node in proto.graph.node)
    assert counts[attention] == counts["BiasGelu"] == 6 and counts["SkipLayerNormalization"] >= 12
    model = nc.onnx.load(proto)
    assert error_of(model, wide, feeds_for(model)) < 1e-4
    assert error_of(nc.narrow(model, "bf16"), wide, feeds_for(model)) < 0.02


def test_saved_by_the_graph_optimiser(original, wide, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(original.SerializeToString(), options)
    model = nc.onnx.load(options.optimized_model_filepath)
    assert "com.microsoft" in {node.domain for node in model.source.whole_proto().graph.node}
    assert error_of(model, wide) < 1e-4


def test_already_in_float16(original, wide):
    converted = fused_by_onnxruntime(original)
    converted.convert_float_to_float16(use_symbolic_shape_infer=False)
    weights = [x for x in converted.model.graph.initializer if np.prod(x.dims) > 1000]
    assert {x.data_type for x in weights} == {onnx.TensorProto.FLOAT16}
    converted.topological_sort()
    model = nc.onnx.load(converted.model)
    assert 1e-4 < error_of(model, wide, feeds_for(model)) < 0.005
