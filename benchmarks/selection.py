"""Selection and sorting, in float32."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import narrowcast as nc
from benchmarks.elementwise import bound, normal
from benchmarks.harness import compare
from benchmarks.models import session_for

_TOP_K = """<ir_version: 9, opset_import: ["": 17]>
top (float[rows, length] x) => (float[rows, k] values, int64[rows, k] indices)
<int64[1] count = {%d}> { values, indices = TopK(x, count) }"""


def _top_k(count, shape):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(_TOP_K % count), path := Path(folder, "top.onnx"))
        model, session, feeds = nc.onnx.load(path), session_for(path), {"x": normal(0, shape)}
        peers = {"onnxruntime": lambda: session.run(None, feeds)[1]}
        title, expected = f"TopK, {count} of {shape}", session.run(None, feeds)[1]
        compare(title, lambda: model(feeds)["indices"], peers, expected, mark=0.8)


def selection():
    for count, shape in [(5, (1, 1000)), (40, (1, 50_000)), (40, (64, 50_000))]:
        _top_k(count, shape)
    for x in (normal(0, 50_000), normal(0, 1_000_000), normal(0, 50_000).astype(np.float64)):
        peers, title = {"NumPy, which is not stable": x.argsort}, f"argsort, {x.size} {x.dtype}"
        compare(title, bound(np.argsort, x), peers, np.argsort(x, kind="stable"))
