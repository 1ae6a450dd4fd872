"""Small ONNX models for tests."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def node(op, inputs, outputs, **attributes):
    """A node named after its first output. Names are separated by spaces."""
    name = attributes.pop("name", outputs.split()[0])
    return helper.make_node(
        op, inputs.split(" ") if inputs else [], outputs.split(), name, **attributes
    )


def model_of(nodes, inputs, outputs=("y",), weights=None, opset=18):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in inputs.items()
    ]
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def onnxruntime_session(proto):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
