"""A small model in which one weight matters far more than the others, and samples for it."""

import numpy as np
from onnx_models import model_of, node
from weight_oracle import normal

MIXING = normal(9, 8, 64) / 3


def uneven(factor=1.0):
    """`loud` gives nearly all of the output. With a large `factor`, a square overflows float16."""
    nodes = [
        node("MatMul", "x loud", "a"),
        node("MatMul", "x quiet", "b"),
        node("Mul", "b faint", "c"),
        node("Add", "a c", "d"),
        node("Mul", "d factor", "e"),
        node("Mul", "e e", "square"),
        node("ReduceMean", "square", "mean", axes=[-1]),
        node("Sqrt", "mean", "root"),
        node("Div", "e root", "y"),
    ]
    weights = {"loud": normal(0, 64, 128) / 8, "quiet": normal(1, 64, 128) / 8}
    numbers = {"faint": np.float32(0.01), "factor": np.float32(factor)}
    return model_of(nodes, {"x": ("float32", ["batch", 64])}, weights=weights | numbers, opset=13)


def samples(count=4, seed=10):
    """Their columns go together, so that one can make up for another's rounding."""
    pairs = ((normal(seed + at, 16, 8), normal(seed + at + 99, 16, 64)) for at in range(count))
    return [{"x": causes @ MIXING + noise / 20} for causes, noise in pairs]
