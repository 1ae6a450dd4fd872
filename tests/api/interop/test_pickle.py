"""Formats, functions, models and errors go to another process, and work there."""

import copy
import copyreg
import os
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import onnx
import pytest
import tools
from bits import assert_same_bits
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast import errors
from narrowcast.formats.blocks import BLOCK_FORMATS

X = np.linspace(-2, 2, 600, dtype=np.float32).reshape(2, 300)

SCRIPT = """
import multiprocessing, sys
import cloudpickle, numpy as np, narrowcast as nc

@nc.jit(static_argnames="times")
def doubled(x, times=2):
    return doubled(x * 2, times - 1) if times else x

@nc.custom_vjp
def square(x):
    return x * x

square.defvjp(lambda x: (square(x), x), lambda x, g: (g * 7,))

if __name__ == "__main__":
    functions = [doubled, nc.narrow(doubled, "bf16"), nc.grad(square)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert [float(pool.apply(f, [np.float32(257)])) for f in functions] == [1028, 1024, 7]
    sys.stdout.buffer.write(cloudpickle.dumps(functions))
"""


def plain(x, power=2):
    return np.sum(x**power / 3)


@nc.jit
def decorated(x):
    return np.sum(x * x / 3)


@nc.custom_vjp
def steep(x):
    return np.sum(x)


steep.defvjp(lambda x: (np.sum(x), x), lambda x, g: (g * x,))


def again(value):
    return pickle.loads(pickle.dumps(value))


def run_python(*arguments, given=b""):
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    done = subprocess.run(
        [sys.executable, *arguments], input=given, capture_output=True, env=environment
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.mark.parametrize(
    "function",
    [
        nc.jit(plain, static_argnames="power", device="reference"),
        nc.narrow(plain, nc.Format(5, 4), keep="sum"),
        nc.narrow(decorated, "e4m3fn", accumulate="bf16"),
        nc.grad(decorated),
        nc.jit(nc.vmap(nc.grad(plain), in_axes=1)),
        nc.jacobian(steep),
    ],
)
def test_a_transformed_function_gives_the_same_bits(function):
    expected = function(X)
    for duplicate in (again(function), copy.deepcopy(function)):
        assert_same_bits(duplicate(X), expected)
        assert (duplicate(X).device, duplicate.__name__) == (expected.device, function.__name__)


def test_a_decorated_function_goes_by_name():
    assert again(decorated) is decorated and again(steep) is steep


def test_a_closure_goes_through_cloudpickle_without_its_programs():
    scale = np.float32(3)
    function = nc.jit(nc.grad(lambda x: np.sum(x * x * scale)))
    before = cloudpickle.dumps(function)
    expected = function(X)
    assert len(cloudpickle.dumps(function)) == len(before)
    assert_same_bits(pickle.loads(before)(X), expected)


def test_a_scripts_functions_reach_a_pool_and_a_process_that_lacks_the_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    reader = "import pickle, sys; print([float(f(257.0)) for f in pickle.load(sys.stdin.buffer)])"
    printed = run_python("-c", reader, given=run_python(tmp_path / "script.py"))
    assert printed.strip() == b"[1028.0, 1024.0, 7.0]"


def test_formats_are_still_keys_in_a_new_process():
    keys = [nc.Format(5, 4, specials="fn"), nc.Format(8, 7), BLOCK_FORMATS["nvfp4"]]
    reader = """
import pickle, sys, numpy as np, narrowcast as nc
from narrowcast.formats.blocks import BLOCK_FORMATS
table = pickle.load(sys.stdin.buffer)
import ml_dtypes
keys = [nc.Format(5, 4, specials="fn"), np.dtype(ml_dtypes.bfloat16), BLOCK_FORMATS["nvfp4"]]
assert [table[key] for key in keys] == [0, 1, 2]
"""
    run_python("-c", reader, given=pickle.dumps({key: at for at, key in enumerate(keys)}))
    assert again(nc.finfo("e4m3fn")).max == 448


@pytest.mark.parametrize("external", [False, True])
def test_a_model_needs_no_file(tmp_path, external):
    proto = model_of([node("Mul", "x w", "y")], {"x": ("float32", X.shape)}, weights={"w": X / 3})
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=external, location="data")
    model = nc.onnx.load(tmp_path / "model.onnx")
    models = [model, nc.narrow(model, "bf16"), nc.convert(model, {"x": X}, "f16").model]
    expected = [np.array(each({"x": X})["y"]) for each in models]
    pickled = pickle.dumps(models)
    for path in list(tmp_path.iterdir()):
        path.write_bytes(bytes(path.stat().st_size))
        path.unlink()
    for duplicate, wanted in zip(pickle.loads(pickled), expected, strict=True):
        assert_same_bits(duplicate({"x": X})["y"], wanted)
    pickle.loads(pickled)[0].save(tmp_path / "copy.onnx")
    assert_same_bits(nc.onnx.load(tmp_path / "copy.onnx")({"x": X})["y"], X / 3 * X)


@pytest.mark.parametrize("kind", [x for x in vars(errors).values() if isinstance(x, type)])
def test_an_error_keeps_its_type_and_message(kind):
    duplicate = again(kind("expected one thing; got another"))
    assert (type(duplicate), str(duplicate)) == (kind, "expected one thing; got another")


@pytest.mark.parametrize("kind", [x for x in vars(errors).values() if isinstance(x, type)])
def test_an_error_pickles_as_dask_does_it(kind, monkeypatch):
    tools.module("tblib")
    from tblib.pickling_support import pickle_exception

    monkeypatch.setitem(copyreg.dispatch_table, kind, pickle_exception)
    duplicate = again(kind("expected one thing; got another"))
    assert (type(duplicate), str(duplicate)) == (kind, "expected one thing; got another")
