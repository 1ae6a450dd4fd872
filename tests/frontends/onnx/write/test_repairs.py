"""Tables that are narrow under wide readers."""

import numpy as np
import pytest
from onnx_models import model_of, node, onnxruntime_session
from written_models import (
    changed,
    file_of,
    narrowing_for,
    normal,
    weight_types,
    writer_for,
)

import narrowcast as nc
from narrowcast.formats import FLOAT16


@pytest.mark.parametrize(
    ("size", "other_reader", "dtype"),
    [
        (1, "Shape", "float16"),
        (1, "Transpose", "float32"),
        (1e6, "Shape", "float32"),
        (1e-6, "Shape", "float32"),
    ],
)
def test_a_table_under_a_wide_reader(size, other_reader, dtype):
    nodes = [node("Gather", "table ids", "rows"), node("Neg", "rows", "y")]
    table = normal(9, 16) * np.float32(size)
    nodes.append(node(other_reader, "table", "z"))
    model = nc.onnx.load(model_of(nodes, {"ids": (np.int64, [2])}, ("y", "z"), {"table": table}))
    exact, lookups = narrowing_for(model, "f16", keep=["y"]), writer_for(model, "f16").tables
    assert weight_types(file_of(model, exact)) == {"table": "float32"}
    narrowing = changed(exact, lookups.get("table", ()), weights=FLOAT16)
    written = file_of(model, narrowing)
    assert weight_types(written) == {"table": dtype}
    feeds = {"ids": np.array([7, 2])}
    for each in (nc.onnx.load(written), model.narrowed(narrowing)):
        np.testing.assert_array_equal(each(feeds)["y"], -table[[7, 2]].astype(dtype))
    assert onnxruntime_session(written).run(None, feeds)[0].dtype == np.float32
