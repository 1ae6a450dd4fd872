"""A whole language model on a card's matrix unit."""

import re

import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from exports import exported
from real_samples import prompt, prose

import narrowcast as nc


@pytest.mark.slow
def test_smollm2_on_an_h100():
    path, feeds = exported("smollm2", "fused"), prompt(prose(24))
    wide = nc.onnx.load(path)
    model = nc.narrow(wide, "bf16", accumulate="h100")
    report = nc.verify(model, feeds, metric="kl")
    assert report.passed and 1e-4 < report.error < 0.01

    # A product from the middle of the model has the interpreter's bits for its own operands.
    products = [x for x in onnx.load(path).graph.node if x.op_type == "MatMul"]
    names = [*products[len(products) // 2].input, *products[len(products) // 2].output]
    a, b, result = (nc.asarray(x, "bf16") for x in model(feeds, names).values())
    product = nc.jit(lambda a, b: nc.matmul(a, b, accumulate="h100"), device="reference")
    assert_same_bits(result, product(a, b))

    plans = re.findall(r"plan=\[(.*?)\]", model.lower(feeds).graph)
    assert len(plans) == len(products) + 2 * 30 and all("as h100" in x for x in plans)
    outputs = model(feeds)
    step = model(prompt([7], outputs))
    assert np.isfinite(step["logits"]).all() and step["present.0.key"].shape[2] == 25
