"""Whole models in bf16, against onnxruntime in float32."""

import huggingface_hub
import numpy as np
import onnxruntime

import narrowcast as nc
from benchmarks.elementwise import normal
from benchmarks.harness import compare
from narrowcast.support.threads import thread_count
from tests.helpers.exports import exported


def _against_onnxruntime(name, path, cases, tolerance):
    """Each case is a model's feeds and its mark."""
    narrow = nc.narrow(nc.onnx.load(path), "bf16")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options)
    for feeds, mark in cases:
        compare(
            f"{name} in bf16, {'x'.join(map(str, next(iter(feeds.values())).shape))}",
            lambda feeds=feeds: narrow(feeds)[narrow.outputs[0]],
            {"onnxruntime float32": lambda feeds=feeds: session.run(None, feeds)[0]},
            session.run(None, feeds)[0],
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
    cases = [(tokens(1, 16), 1), (tokens(1, 128), 0.85), (tokens(8, 128), 0.85)]
    _against_onnxruntime("MiniLM", path, cases, tolerance=0.05)


def larger_models():
    image = {"pixel_values": normal(0, (1, 3, 224, 224))}
    sound = {"input_features": normal(0, (1, 80, 3000))}
    for name, feeds in [("resnet-50", image), ("whisper-tiny", sound), ("dinov2-small", image)]:
        for exporter in ("dynamo", "torchscript"):
            path = exported(name, exporter)
            _against_onnxruntime(f"{name} ({exporter})", path, [(feeds, 0.75)], tolerance=0.25)
