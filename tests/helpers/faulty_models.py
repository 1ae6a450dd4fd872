"""Small models that each break in their own way."""

import numpy as np
from onnx_models import model_of, node

F32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, F32)


def with_head(nodes, inputs, weights=None, width=8):
    """`nodes` give h, and a layer that has no fault takes that to y."""
    head = [node("MatMul", "h head_weight", "head"), node("Tanh", "head", "y")]
    weights = {**(weights or {}), "head_weight": normal(width, 16, seed=9) / F32(width)}
    return model_of([*nodes, *head], inputs, weights=weights)


def rms_norm():
    nodes = [
        node("Mul", "x x", "square"),
        node("ReduceMean", "square axes", "mean"),
        node("Sqrt", "mean", "root"),
        node("Div", "x root", "h"),
    ]
    return with_head(nodes, {"x": (F32, ["rows", 8])}, {"axes": [-1]})


def masked_softmax(mask):
    nodes = [
        node("Mul", "hidden mask_value", "mask"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "h"),
    ]
    inputs = {"scores": (F32, [1, 2]), "hidden": (F32, [1, 2])}
    return with_head(nodes, inputs, {"mask_value": F32(mask)}, width=2)


def tiny_constant():
    nodes = [node("Add", "x epsilon", "sum"), node("Div", "x sum", "h")]
    return with_head(nodes, {"x": (F32, [1, 8])}, {"epsilon": F32(1e-8)})


def coarse_angle(before=()):
    """`before` may define x from the input, which is then called given."""
    nodes = [*before, node("Mul", "x frequencies", "angle"), node("Cos", "angle", "h")]
    frequencies = (10000 ** (-np.arange(32) / 32)).astype(F32)
    inputs = {"given" if before else "x": (F32, ["length", 1])}
    return with_head(nodes, inputs, {"frequencies": frequencies}, width=32)


POSITIONS = np.arange(2000, dtype=F32)[:, None]


def layers(count=3, width=32):
    nodes, weights = [], {}
    for at in range(count):
        nodes += [node("MatMul", f"x{at} w{at}", f"p{at}"), node("Tanh", f"p{at}", f"x{at + 1}")]
        weights[f"w{at}"] = normal(width, width, seed=at + 1) / F32(width**0.5)
    return model_of(nodes, {"x0": (F32, ["rows", width])}, [f"x{count}"], weights)
