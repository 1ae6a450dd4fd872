"""Small ONNX models for tests."""

import numpy as np
import tools
from onnx import helper, numpy_helper

from narrowcast.frontends.onnx.feeds import conform_feeds

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def node(op, inputs, outputs, **attributes):
    """A node named after its first output. Names are separated by spaces."""
    name = attributes.pop("name", outputs.split()[0])
    return helper.make_node(
        op, inputs.split(" ") if inputs else [], outputs.split(), name, **attributes
    )


def graph_of(nodes, inputs, outputs, weights=None):
    """`inputs` gives each one's element type and shape."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in inputs.items()
    ]
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return helper.make_graph(nodes, "test", declared, results, tensors)


def model_of(nodes, inputs, outputs=("y",), weights=None, opset=18, functions=()):
    opsets = {"": opset} | {function.domain: 1 for function in functions}
    return helper.make_model(
        graph_of(nodes, inputs, outputs, weights),
        opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
        ir_version=10,
        functions=functions,
    )


def assert_like_onnxruntime(model, feeds):
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    expected = onnxruntime_session(model.source.whole_proto()).run(None, feeds)
    for actual, wanted in zip(model(feeds).values(), expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(np.asarray(actual), wanted, rtol=1e-5, atol=1e-6)


def program_count(model, feeds):
    """Into how many programs the model is split for these feeds."""
    return len(list(model.stages(conform_feeds(model.source, feeds), tuple(model.outputs))))


def onnxruntime_session(proto):
    onnxruntime = tools.module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
