"""A real model, against onnxruntime."""

import json

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import MINILM, model_of, onnxruntime_session, relative_error
from paths import ROOT

import narrowcast as nc

SENTENCES = json.loads((ROOT / "examples" / "sentences.json").read_text())


@pytest.fixture(scope="module")
def model():
    return nc.onnx.load(MINILM)


@pytest.fixture(scope="module")
def session(model):
    return onnxruntime_session(model.source.whole_proto())


def sentences(batch, length):
    """The first sentences, cut or padded to `length`."""
    arrays = {
        name: np.array(rows)[:batch, :length] for name, rows in SENTENCES.items() if "_" in name
    }
    return {name: np.pad(x, [(0, 0), (0, length - x.shape[1])]) for name, x in arrays.items()}


def hidden(model, feeds):
    return model(feeds)["last_hidden_state"]


@pytest.mark.parametrize("shape", [(1, 1), (1, 16), (3, 7), (8, 20), (5, 37), (8, 128), (1, 512)])
def test_float32(model, session, shape):
    feeds = sentences(*shape)
    assert relative_error(hidden(model, feeds), session.run(None, feeds)[0]) < 1e-5


def rounded_after_each_node(proto, feeds, dtype):
    """`narrow`, from parts that we do not share: onnx's evaluator, rounded by ml_dtypes."""
    largest = float(ml_dtypes.finfo(dtype).max)

    def rounded(x):
        return x.clip(-largest, largest).astype(dtype).astype("f4") if x.dtype == "f4" else x

    values = {x.name: numpy_helper.to_array(x) for x in proto.graph.initializer} | feeds
    for node in proto.graph.node:
        operands = {name: rounded(values[name]) for name in node.input}
        alone = model_of([node], {}, node.output, opset=11)
        (result,) = ReferenceEvaluator(alone).run(None, operands)
        values[node.output[0]] = rounded(np.asarray(result))
    return values["last_hidden_state"]


@pytest.mark.parametrize(("dtype", "typical"), [(ml_dtypes.bfloat16, 0.017), (np.float16, 0.002)])
@pytest.mark.parametrize("shape", [(8, 20), (2, 64)])
@pytest.mark.thorough
def test_narrow_error_is_that_of_an_independent_simulation(model, session, dtype, typical, shape):
    feeds = sentences(*shape)
    (wide,) = session.run(None, feeds)
    error = relative_error(hidden(nc.narrow(model, dtype), feeds), wide)
    simulated = relative_error(
        rounded_after_each_node(model.source.whole_proto(), feeds, dtype), wide
    )
    assert error == pytest.approx(simulated, rel=0.15)
    assert error == pytest.approx(typical, rel=0.25)


def test_pedantic_bits_do_not_depend_on_the_batch(model):
    narrow = nc.narrow(model, "bf16")
    with nc.math_mode("pedantic"):
        assert_same_bits(hidden(narrow, sentences(1, 20)), hidden(narrow, sentences(8, 20))[:1])


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["bf16", "f16", "f32"])
def test_pedantic_bits_are_the_interpreters(model, fmt):
    narrow, feeds = nc.narrow(model, fmt), sentences(2, 4)
    interpreted = {name: nc.asarray(value, device="reference") for name, value in feeds.items()}
    with nc.math_mode("pedantic"):
        assert_same_bits(hidden(narrow, feeds), hidden(narrow, interpreted))


def test_a_token_outside_the_vocabulary(model):
    feeds = sentences(2, 9)
    feeds["input_ids"][1, 3] = 40_000
    with pytest.raises(IndexError, match=r"40000 .*word_embeddings/Gather.*-30522 to 30521"):
        model(feeds)


def test_a_sentence_past_the_last_position(model):
    with pytest.raises(ValueError, match=r"/embeddings/Add_1.*\(1, 513, 384\), \(1, 512, 384\)"):
        model(sentences(1, 513))
