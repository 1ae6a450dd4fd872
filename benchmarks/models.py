"""Whole models in bf16, against the faster of onnxruntime and OpenVINO in float32."""

import sys
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import torch

import narrowcast as nc
from benchmarks.elementwise import normal
from benchmarks.harness import compare
from narrowcast.support.threads import thread_count
from tests.helpers.exports import exported


def session_for(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    return onnxruntime.InferenceSession(path, options)


def _request_for(path, feeds):
    """Fixed shapes are OpenVINO's fastest. Left alone, it would take bf16 where a CPU has it."""
    sys.modules["openvino_telemetry"] = None  # It then reports to nobody.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(value.shape) for name, value in feeds.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count()}
    return core.compile_model(model, "CPU", settings).create_infer_request()


def _against_engines(name, path, feeds, mark, tolerance):
    narrow = nc.narrow(nc.onnx.load(path), "bf16")
    session, request = session_for(path), _request_for(path, feeds)
    peers = {
        "onnxruntime float32": lambda: session.run(None, feeds)[0],
        "OpenVINO float32": lambda: request.infer(feeds, share_outputs=True)[0],
    }
    title = f"{name} in bf16, {'x'.join(map(str, next(iter(feeds.values())).shape))}"
    expected = session.run(None, feeds)[0]
    compare(
        title,
        lambda: narrow(feeds)[narrow.outputs[0]],
        peers,
        expected,
        tolerance=tolerance,
        mark=mark,
    )


def minilm():
    def tokens(*shape):
        return {
            "input_ids": np.random.default_rng(0).integers(1000, 20000, shape),
            "attention_mask": np.ones(shape, np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
        }

    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for shape, mark in [((1, 16), 1.3), ((1, 128), 1), ((8, 120), 1)]:
        _against_engines("MiniLM", path, tokens(*shape), mark, tolerance=0.05)


def larger_models():
    image = {"pixel_values": normal(0, (1, 3, 224, 224))}
    sound = {"input_features": normal(0, (1, 80, 3000))}
    for name, feeds in [("resnet-50", image), ("whisper-tiny", sound), ("dinov2-small", image)]:
        for exporter in ("dynamo", "torchscript"):
            path = exported(name, exporter)
            _against_engines(f"{name} ({exporter})", path, feeds, mark=1, tolerance=0.25)


def mobilenet():
    """Its weights are random, and its batch norms have seen one batch."""
    import transformers

    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model, image = (
        transformers.MobileNetV2ForImageClassification(config),
        torch.randn(4, 3, 224, 224),
    )
    for layer in model.modules():
        layer.momentum = 1
    model(image)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mobilenet.onnx")
        torch.onnx.export(model.eval(), (image[:1],), path, input_names=["image"], verbose=False)
        _against_engines("MobileNetV2", path, {"image": image[:1].numpy()}, None, tolerance=0.5)
