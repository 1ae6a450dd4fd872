"""A whole model in bf16, against onnxruntime in float32."""

import numpy as np
import onnxruntime

import narrowcast as nc
from benchmarks.harness import compare
from narrowcast.runtime.pool import thread_count


def minilm():
    model = nc.onnx.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    narrow = nc.narrow(model, "bf16")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(model.source.proto.SerializeToString(), options)
    for shape, mark in [((1, 16), None), ((1, 128), None), ((8, 128), 0.5)]:
        feeds = {
            "input_ids": np.random.default_rng(0).integers(1000, 20000, shape),
            "attention_mask": np.ones(shape, np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
        }
        compare(
            f"MiniLM in bf16, {shape[0]}x{shape[1]}",
            lambda feeds=feeds: narrow(feeds)["last_hidden_state"],
            {"onnxruntime float32": lambda feeds=feeds: session.run(None, feeds)[0]},
            session.run(None, feeds)[0],
            tolerance=0.05,
            mark=mark,
        )
