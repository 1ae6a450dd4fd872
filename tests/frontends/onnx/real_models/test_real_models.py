"""Whole models that people use, against onnxruntime."""

import json

import huggingface_hub
import numpy as np
import onnx
import pytest
import tools
from exports import exported
from onnx_models import onnxruntime_session, relative_error
from paths import ROOT

import narrowcast as nc

pytestmark = pytest.mark.slow

SENTENCES = json.loads((ROOT / "examples" / "sentences.json").read_text())
GENERATOR = np.random.default_rng(0)
# The ids are another tokeniser's, but they are in range, and the mask has real padding.
TOKENS = {name: np.array(SENTENCES[name])[1:4] for name in ("input_ids", "attention_mask")}
IMAGES = {"pixel_values": GENERATOR.standard_normal((1, 3, 224, 224), np.float32)}
FEEDS = {
    "distilgpt2": TOKENS,
    "t5-small": TOKENS,
    "flan-t5-small": TOKENS,
    "resnet-50": IMAGES,
    "dinov2-small": IMAGES,
    "whisper-tiny": {"input_features": GENERATOR.standard_normal((1, 80, 3000), np.float32)},
}


def first_output(model, feeds):
    return np.asarray(model(feeds)[model.outputs[0]])


def in_onnxruntime(path, feeds):
    return tools.module("onnxruntime").InferenceSession(path).run(None, feeds)[0]


@pytest.mark.parametrize("name", FEEDS)
def test_an_export_from_pytorch(name):
    for path in (exported(name, exporter) for exporter in ("torchscript", "dynamo")):
        model, expected = nc.onnx.load(path), in_onnxruntime(path, FEEDS[name])
        wide = relative_error(first_output(model, FEEDS[name]), expected)
        narrow = relative_error(first_output(nc.narrow(model, "bf16"), FEEDS[name]), expected)
        print(f"{path.stem}: {wide:.2g} in float32, {narrow:.2g} in bf16")
        assert wide < 1e-4
        assert 1e-4 < narrow < 0.25


def test_a_piper_voice():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = huggingface_hub.hf_hub_download("rhasspy/piper-voices", voice)
    hello = [
        1,
        0,
        20,
        0,
        59,
        0,
        24,
        0,
        120,
        0,
        27,
        0,
        100,
        0,
        3,
        0,
        35,
        0,
        120,
        0,
        62,
        0,
        24,
        0,
        17,
        0,
        2,
    ]
    feeds = {
        "input": np.array([hello]),
        "input_lengths": np.array([len(hello)]),
        "scales": np.float32([0, 1, 0]),
    }
    model, expected = nc.onnx.load(path), in_onnxruntime(path, feeds)
    error = relative_error(first_output(model, feeds), expected)
    narrow = first_output(nc.narrow(model, "bf16"), feeds)
    print(f"piper: {error:.2g} in float32; {narrow.size} samples in bf16, {expected.size} wide")
    assert error < 1e-4
    assert np.isfinite(narrow).all()
    assert narrow.size == pytest.approx(expected.size, rel=0.1)
    assert narrow.std() == pytest.approx(expected.std(), rel=0.25)


def test_kokoro():
    path = huggingface_hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    feeds = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }
    # The model takes the phase of a spectrum whose imaginary parts are zero or rounding noise, so
    # two runs agree only up to there. onnxruntime's own optimisation levels part at the same place.
    proto = onnx.load(path)
    (spectrum,) = (node.output[0] for node in proto.graph.node if node.op_type == "STFT")
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(spectrum))
    expected = onnxruntime_session(proto).run(None, feeds)
    waveform, ours = map(np.asarray, nc.onnx.load(proto)(feeds).values())
    assert waveform.shape == expected[0].shape
    assert np.isfinite(waveform).all()
    assert relative_error(ours, expected[1]) < 5e-3


@pytest.mark.headline
def test_the_gradient_of_a_whole_model_is_pytorchs():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, pixels = nc.onnx.load(exported("resnet-50", "dynamo")), IMAGES["pixel_values"]
    gradient = nc.grad(lambda x: model({"pixel_values": x})["output"][0, 7])(pixels)
    original = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    tensor = torch.tensor(pixels, requires_grad=True)
    original.eval()(tensor).logits[0, 7].backward()
    assert relative_error(gradient, tensor.grad) < 1e-2  # A few ReLUs fall on the other side of 0.
