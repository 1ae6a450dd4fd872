"""ONNX's backend interface."""

import numpy as np
import pytest
from onnx_models import model_of, node

import narrowcast as nc

Backend = nc.onnx.Backend
X = np.float32([1, -2])
INPUTS = {"a": ("float32", [2]), "b": ("float32", [2])}
PROTO = model_of([node("Sub", "a b", "y")], INPUTS)


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared = Backend.prepare(PROTO)
    assert prepared.run([X, 2 * X])[0].tolist() == [-1, 2]
    assert prepared.run({"b": X, "a": 2 * X})["y"].tolist() == [1, -2]
    with pytest.raises(nc.Error, match=r"expected the inputs \['a', 'b'\]; got 1"):
        prepared.run(X)


def test_one_node():
    assert Backend.run_node(node("Relu", "x", "y"), [X])[0].tolist() == [1, 0]
    (y,) = Backend.run_node(node("Unsqueeze", "x", "y", axes=[0]), [X], opset_version=11)
    assert y.shape == (1, 2)


def test_what_is_supported():
    assert Backend.supports_device("CPU") and not Backend.supports_device("TPU")
    assert Backend.is_compatible(PROTO)
    assert not Backend.is_compatible(model_of([node("StringConcat", "a b", "y")], INPUTS))
