"""Wrote `version1.pickle`, with the source of commit 795def1 and `tests/helpers` on the path.

It is not run again: the file stands for what users stored with that release.
"""

import pickle
from pathlib import Path

import numpy as np
import onnx
import stored_functions as functions
from onnx import helper, numpy_helper

import narrowcast as nc
from narrowcast import errors

X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(2, 32)


def model(folder, **options):
    weight = np.linspace(-1, 1, 32 * 300, dtype=np.float32).reshape(32, 300)
    weight = weight[:, : 8 if options else 300]
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    ends = [[helper.make_tensor_value_info(name, 1, [2, None])] for name in "xy"]
    graph = helper.make_graph(nodes, "model", *ends, [numpy_helper.from_array(weight, "w")])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(proto, folder / "model.onnx", **options)
    return nc.onnx.load(folder / "model.onnx")


def stored(folder):
    external = model(folder, save_as_external_data=True, location="data")
    callables = {
        "jit": nc.jit(functions.plain, static_argnames="power", device="reference"),
        "decorated": functions.decorated,
        "narrow": nc.narrow(functions.plain, nc.Format(5, 4), keep="sum", saturate=True),
        "operands": nc.narrow(functions.gram, "bf16", operands="mxfp4", accumulate="f16"),
        "grad": nc.grad(functions.plain),
        "value_and_grad": nc.value_and_grad(functions.plain),
        "vmap": nc.jit(nc.vmap(nc.grad(functions.plain), in_axes=1)),
        "jacobian": nc.jacobian(functions.plain),
        "hessian": nc.vmap(nc.hessian(functions.plain), in_axes=1),
        "custom_vjp": nc.grad(functions.steep),
        "custom_vjp by value": nc.custom_vjp(functions.plain),
    }
    callables["custom_vjp by value"].defvjp(functions.forward, functions.backward)
    conversion = nc.convert(external, {"x": X}, "f16")
    models = {
        "set aside": model(folder),
        "external": external,
        "narrowed": nc.narrow(external, "bf16", keep="Tanh", operands="e4m3fn"),
        "converted": conversion.model,
    }
    with nc.math_mode("pedantic"):
        return {
            "x": X,
            "formats": [nc.Format(5, 4, specials="fn"), nc.Format(8, 7)],
            "finfo": nc.finfo("e4m3fn"),
            "arrays": [nc.asarray(X, fmt) for fmt in ("bf16", "e2m1fn", nc.Format(6, 5), "f32")],
            "blocks": [nc.quantize(X, name) for name in ("mxfp4", "nvfp4")],
            "public": {name: getattr(nc, name) for name in nc.__all__ if name != "onnx"},
            "types": external.inputs,
            "errors": [errors.ShapeError("expected a"), nc.ToleranceError("expected b")],
            "functions": {name: (f, f(X)) for name, f in callables.items()},
            "models": {name: (each, each({"x": X})) for name, each in models.items()},
            "report": nc.verify(functions.plain, X * 200, "f16"),
            "sweep": nc.sweep(functions.plain, X, ["f16", "bf16"]),
            "conversion": conversion,
        }


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        contents = {name: pickle.dumps(x) for name, x in stored(Path(folder)).items()}
    Path(__file__).with_name("version1.pickle").write_bytes(pickle.dumps(contents))
