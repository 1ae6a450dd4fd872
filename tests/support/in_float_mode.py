"""Use narrowcast in a floating-point mode that another library left, and print what it gives.

    python tests/support/in_float_mode.py MXCSR_BITS before|after FOLDER

The mode is set before or after `import narrowcast`. This script computes nothing in it: the inputs
are made earlier, and the results become text later.
"""

import ctypes
import importlib
import json
import pickle
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

TINY32, TINY64, THIRD = 3e-39, 3e-320, 1 / 3
SINGLES = np.array([TINY32, -1e-45, THIRD, 0], np.float32)
DOUBLES = np.array([TINY64, -5e-324, TINY32, THIRD])
SINGLE, MIXED = SINGLES[0], [SINGLES[0], THIRD, 2**60 + 1]
WIDENED, ONES = SINGLES.astype(np.float64), np.ones(4, np.float32)
MODEL = helper.make_model(
    helper.make_graph(
        [
            helper.make_node("Constant", [], ["c"], value_float=TINY32),
            helper.make_node("Add", ["c", "w"], ["sum"]),
            helper.make_node("Mul", ["x", "sum"], ["y"]),
            helper.make_node("LeakyRelu", ["y"], ["leaky"], alpha=THIRD),
            helper.make_node("Gelu", ["x"], ["gelu"], approximate="tanh"),
            helper.make_node("NonZero", ["sum"], ["places"]),
        ],
        "tiny",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [4])],
        [
            *(helper.make_tensor_value_info(x, TensorProto.FLOAT, [4]) for x in ("leaky", "gelu")),
            helper.make_tensor_value_info("places", TensorProto.INT64, [1, 4]),
        ],
        [helper.make_tensor("w", TensorProto.FLOAT, [4], SINGLES.tolist())],
    ),
    opset_imports=[helper.make_opsetid("", 20)],
)


def uses(nc, folder):
    """Each way into narrowcast, with its result."""
    deep = nc.Format(11, 7, bias=1060)  # Most of its normal values are subnormal in float64.
    yield "finfo", [astuple(nc.finfo(fmt)) for fmt in (deep, "f64", "bf16")]
    lowest = nc.Format(2, 1, bias=1070)
    yield "limits", [lowest.max, deep.smallest_normal, deep.smallest_positive]
    yield "promotion", str(np.result_type(*(nc.from_bits(1, x) for x in (lowest, "f32"))))
    for fmt in ("bf16", "f32", "f64", deep):
        yield f"text to {fmt}", nc.asarray(["3e-39", "3e-320", "0.1", "16777217"], fmt)
        x = nc.from_bits(np.array([1, 3, 77]), fmt)
        yield f"{fmt} to Python", [x.tolist(), x[0].item(), float(x[1]), bool(x[0])]
        yield f"{fmt} to text", [repr(x), str(x), str(x[0]), f"{x:.3e}"]
        yield f"{fmt} to NumPy", np.asarray(x, np.complex128)
    yield "lists", [nc.asarray(MIXED, "f32"), nc.asarray(MIXED[:2]), nc.asarray(TINY64)]
    yield "ranges", [nc.arange(0, TINY64, 1e-320), nc.linspace(0, TINY64, 3)]

    for device in ("cpu", "reference"):
        x, doubles = nc.asarray(SINGLES, device=device), nc.asarray(DOUBLES, device=device)
        yield f"eager on {device}", [x + x, x / 3, doubles.astype("bf16"), x * MIXED[:1]]

        def folded(x):
            constant = nc.asarray(SINGLES) + nc.asarray(SINGLES)
            return x * SINGLE + constant, x.astype(deep) * TINY64, x.astype("f64") / 3 * TINY64

        compiled = nc.jit(folded, device=device)
        yield f"jit on {device}", [compiled(ONES), compiled(ONES)]
    lowered = nc.jit(folded).lower(ONES)
    yield "lowered", [lowered.graph, lowered.stablehlo, lowered.llvm, lowered.object]
    yield "gradient", nc.grad(lambda x: (x * SINGLE).sum())(ONES)
    yield "blocks", nc.quantize(SINGLES[:2], "mxfp8_e4m3").dequantize()

    # The first of each pair makes the program that the second must not be mistaken for.
    doubles, zeros = nc.asarray(DOUBLES), nc.asarray(np.zeros(4))
    scaled = nc.jit(lambda x, by: x + by, static_argnames="by")
    yield "static argument", [scaled(zeros, by) for by in (0.0, TINY64)]
    yield "static option", [nc.rms_norm(doubles[:2], eps=eps) for eps in (0.0, TINY64)]
    yield "exponent", [zeros**exponent for exponent in (0.0, TINY64)]
    yield "mask", np.compress(SINGLES, doubles)
    zeros[:2] = MIXED[:2]
    yield "assignment", zeros

    nc.save(folder / "arrays", {"list": MIXED[:2], "deep": nc.asarray(DOUBLES, deep)})
    yield "saved", [(folder / "arrays").read_bytes(), nc.load(folder / "arrays")]

    model = importlib.import_module("narrowcast.onnx").load(MODEL)
    yield "model", [model({"x": ONES}), pickle.loads(pickle.dumps(model))({"x": WIDENED})]
    yield "model lowered", model.lower({"x": ONES}, "leaky").llvm
    report = nc.verify(model, {"x": ONES}, "bf16")
    yield "report", [report.error, [each.to_json() for each in report.operations], report.notes]
    converted = nc.convert(model, {"x": ONES}, "bf16", tolerance=0.5).model
    converted.save(folder / "converted.onnx")
    yield "converted", onnx.load(folder / "converted.onnx").graph.SerializeToString()


def as_text(value):
    if isinstance(value, bytes):
        return value.hex()
    codes = value.to_bits() if hasattr(value, "to_bits") else value
    return f"{value.dtype} {codes.tobytes().hex()}"


def main(bits, when, folder):
    libm = ctypes.CDLL("libm.so.6")
    usual, changed, left = ((ctypes.c_uint32 * 8)() for _ in range(3))
    libm.fegetenv(usual)
    changed[:] = [*usual[:7], usual[7] | int(bits, 16)]  # The last word is MXCSR.
    if when == "before":
        libm.fesetenv(changed)
    import narrowcast as nc

    libm.fegetenv(left)
    assert when == "after" or left[7] >> 6 == changed[7] >> 6, "the import changed the mode"
    libm.fesetenv(changed)
    results = {}
    for name, result in uses(nc, Path(folder)):
        results[name] = result
        libm.fegetenv(left)
        assert left[7] >> 6 == changed[7] >> 6, f"{name} changed the mode"
    libm.fesetenv(usual)
    print(json.dumps({name: json.dumps(x, default=as_text) for name, x in results.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
