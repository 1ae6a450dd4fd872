"""A file that is narrow already, judged as it is on a named card."""

import numpy as np
import pytest
from faulty_models import F32, normal
from onnx import TensorProto
from onnx_models import model_of, node

import narrowcast as nc

W, V = normal(256, 16).astype(np.float16), np.eye(16, dtype=np.float32) * np.float32(1 + 2**-20)
X = normal(64, 256, seed=1)


def mixed(w=W):
    nodes = [
        node("Cast", "x", "half", to=TensorProto.FLOAT16),
        node("MatMul", "half w", "h"),
        node("Cast", "h", "single", to=TensorProto.FLOAT),
        node("MatMul", "single v", "y"),
    ]
    return nc.onnx.load(model_of(nodes, {"x": (F32, [64, 256])}, ["y"], {"w": w, "v": V}))


@pytest.mark.parametrize("card", ["v100", "h100", "h100:f16", "mi300"])
def test_narrow_products_have_the_cards_bits_and_wide_ones_stay(card):
    seen = []

    def metric(narrow, wide):
        seen.append(np.asarray(narrow["y"]))
        return 0.0

    report = nc.verify(mixed(), {"x": X}, accumulate=card, metric=metric)
    product = nc.matmul(X.astype(np.float16), W, accumulate=card, dtype="f16")
    np.testing.assert_array_equal(seen[0], np.asarray(product).astype(np.float32) @ V)
    assert f"the matrix unit {card} " in report.assumptions
    assert (str(report.fmt), report.engine) == ("float16", None)


@pytest.mark.parametrize("engine", [None, "onnxruntime-cuda"])
def test_a_sum_that_overflows_only_on_one_card_is_blamed(engine):
    w = np.repeat([[300], [-299]], 128, axis=0) * np.ones(16)
    model, sample = mixed(w.astype(np.float16)), {"x": np.full_like(X, 2)}
    assert nc.verify(model, sample, accumulate="h100", engine=engine).passed
    report = nc.verify(model, sample, accumulate="h100:f16", engine=engine)
    assert not report.passed and report.findings[0].op == "MatMul"
    assert "accumulate in a wider format" in report.findings[0].message


def test_a_cards_own_outputs_are_explained():
    product = nc.matmul(X.astype(np.float16), W, accumulate="h100:f16", dtype="f16")
    observed = {"y": np.asarray(product).astype(np.float32) @ V}
    assert nc.verify(mixed(), {"x": X}, accumulate="h100:f16", observed=observed).explained
    assert not nc.verify(mixed(), {"x": X}, accumulate="h100", observed=observed).explained


def test_anything_else_needs_a_format():
    with pytest.raises(nc.Error, match="an accumulate that names no card"):
        nc.verify(mixed(), {"x": X}, accumulate="f16")
    with pytest.raises(nc.Error, match=r"narrowcast\.onnx\.load for a named card"):
        nc.verify(np.tanh, X.astype(np.float16), accumulate="h100")
