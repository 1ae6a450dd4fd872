"""Layers as exporters write them out. Each reads `x`, gives `out`, and is one unit."""

import numpy as np
from onnx import TensorProto
from onnx_models import model_of, node
from written_models import normal

WIDTH = 16
CONSTANTS = {
    "two": 2,
    "three": 3,
    "one": 1,
    "half": 0.5,
    "epsilon": 1e-12,
    "root_of_two": 2**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "gain": 1 + normal(WIDTH) / 9,
    "bias": normal(WIDTH) / 9,
    "w": normal(WIDTH, WIDTH) / 4,
    "mask": np.triu(np.full((WIDTH, WIDTH), -1e4), 1),
}


def nodes(text):
    """From lines such as `y = Add a b`."""
    attributes = {"ReduceMean": {"axes": [-1]}, "Cast": {"to": TensorProto.FLOAT}}
    lines = (line.split() for line in text.split(";"))
    return [node(op, " ".join(xs), y, **attributes.get(op, {})) for y, _, op, *xs in lines]


_ROOT = "variance = ReduceMean square; sum = Add variance epsilon; root = Sqrt sum;"
_CENTRED = "mean = ReduceMean x; centred = Sub x mean;"
_AFFINE = "unit = Div centred root; scaled = Mul unit gain; out = Add scaled bias"
LAYERS = {
    "layer norm": f"{_CENTRED} square = Pow centred two; {_ROOT} {_AFFINE}",
    "layer norm that centres twice": f"""
        {_CENTRED} again = Sub x mean; square = Pow again two; {_ROOT} {_AFFINE}""",
    "RMS norm": f"square = Pow x two; {_ROOT} unit = Div x root; out = Mul unit gain",
    "RMS norm with casts": f"""
        wide = Cast x; square = Pow wide two; {_ROOT} inverse = Div one root;
        unit = Mul x inverse; back = Cast unit; out = Mul gain back""",
    "RMS norm with a reciprocal": f"""
        square = Mul x x; {_ROOT} inverse = Reciprocal root; unit = Mul x inverse;
        out = Mul gain unit""",
    "GELU": """
        sum = Add x bias; z = Div sum root_of_two; erf = Erf z; gate = Add erf one;
        gated = Mul sum gate; out = Mul gated half""",
    "GELU by tanh": """
        halved = Mul x half; cube = Pow x three; term = Mul cube cubic; sum = Add x term;
        z = Mul sum slope; tanh = Tanh z; gate = Add tanh one; out = Mul halved gate""",
    "SiLU": "gate = Sigmoid x; out = Mul x gate",
    "attention": """
        scores = MatMul x x; scaled = Mul scores half; masked = Add scaled mask;
        weights = Softmax masked; same = Cast weights; out = MatMul same x""",
}


def model_from(text, opset=17, outputs=("y",)):
    shape, steps = ["batch", WIDTH, WIDTH], nodes(text)
    read = {name for step in steps for name in step.input}
    weights = {name: np.float32(x) for name, x in CONSTANTS.items() if name in read}
    return model_of(steps, {"input": (np.float32, shape)}, outputs, weights, opset)


def between_products(layer, opset=17):
    """A model in which the layer has every node but the first and the last."""
    return model_from(f"x = MatMul input w; {LAYERS[layer]}; y = MatMul out w", opset)


def splits(proto):
    """Sets of source ids to keep wide: each run of neighbours, and all but each run."""
    ids = range(len(proto.graph.node))
    runs = {frozenset(ids[start:end]) for start in ids for end in range(start, len(ids) + 1)}
    return sorted(runs | {frozenset(ids) - run for run in runs}, key=sorted)
