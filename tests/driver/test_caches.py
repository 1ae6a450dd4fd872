"""The programs that are kept, the weight store, and memory over a long life."""

import gc

import numpy as np
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.api.compiling.programs import PROGRAMS_KEPT


def test_only_recent_shapes_are_kept():
    traces = []
    negate = nc.jit(lambda x: traces.append(len(x)) or -x)  # `len` fixes the size.
    for size in [*range(PROGRAMS_KEPT + 1), PROGRAMS_KEPT, 1, 0]:
        negate(np.ones(size))
    assert traces == [*range(PROGRAMS_KEPT + 1), 0]


def test_weights_are_shared_by_shapes_and_keep_sets():
    weights = {"w": np.ones((40, 40), np.float32)}
    nodes = [node("MatMul", "x w", "h"), node("Tanh", "h", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": ("float32", ["rows", 40])}, weights=weights))
    variants = [nc.narrow(model, "bf16"), nc.narrow(model, "bf16", keep="Tanh")]
    for variant in variants:
        for rows in (3, 30):
            variant({"x": np.ones((rows, 40), np.float32)})
    arrays = model._programs.weights._arrays
    assert [array.dtype for array in arrays.values() if array.ndim == 3] == [np.uint16]
    del variants, variant
    gc.collect()
    assert not arrays
