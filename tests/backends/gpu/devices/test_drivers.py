"""Machines that lack something, and the CUDA tests on a stand-in for the driver."""

import ctypes.util
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tools
from paths import ROOT

import narrowcast as nc
from narrowcast.backends.gpu import opencl
from narrowcast.backends.gpu.backend import KINDS
from narrowcast.backends.gpu.cuda.device import target_for
from narrowcast.backends.gpu.probe import require_exact_arithmetic
from narrowcast.formats.rounding import decode
from narrowcast.reference import interpret
from narrowcast.targets import GPUS


@pytest.mark.thorough
def test_the_cuda_tests_pass_on_a_stand_in_for_the_driver():
    tools.program("gcc")
    tools.module("cuda.bindings")
    names = ("cuda", "runtime", "programs", "fallbacks")
    files = [f"tests/backends/gpu/devices/test_{name}.py" for name in names]
    options = ["-q", "-p", "fake_cuda", "-m", "gpu and not slow"]
    options += ["-k", "not (test_programs or commands or perf or verify) or loop or branch"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed, \d+ deselected", done.stdout), done.stdout


@pytest.mark.slow
def test_the_matrix_tests_pass_on_the_stand_in():
    """MiniLM too. The simulator's own tests have every form of the kernel."""
    tools.module("cuda.bindings")
    options = ["-q", "-p", "fake_cuda", "-m", "gpu", "-k", "not (every_tile or mode or cpu[f16)"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        *options,
        "tests/backends/gpu/devices/test_matrices.py",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert re.search(r"^\d+ passed, \d+ deselected", done.stdout, re.MULTILINE), done.stdout


def test_no_nvidia_driver():
    tools.module("cuda.bindings")
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has the driver")
    with pytest.raises(nc.Error, match="cuda needs NVIDIA's driver"):
        nc.jit(np.negative, device="cuda")(np.ones(3))
    assert not nc.onnx.Backend.supports_device("CUDA")


def test_no_opencl_driver(tmp_path):
    tools.module("pyopencl")
    code = "import narrowcast as nc; nc.asarray(1, device='opencl')"
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"DeviceError: opencl needs an OpenCL driver" in done.stderr


@pytest.mark.parametrize(
    ("kind", "module"), [("cuda", "cuda.bindings.driver"), ("opencl", "pyopencl")]
)
def test_no_extra(kind, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(nc.Error, match=rf"pip install '\.\[{kind}\]'"):
        KINDS[kind](kind, 0)


def test_a_card_gets_the_newest_target_that_it_runs():
    chosen = {x: target_for(x, "card").capability for x in (75, 90, 101, 990)}
    assert chosen == {75: 75, 90: 90, 101: 100, 990: max(x.capability for x in GPUS)}
    with pytest.raises(nc.Error, match=r"7\.5 or more; V100 has 7\.0"):
        target_for(70, "V100")


def test_an_opencl_device_that_admits_to_less_is_passed_over_or_refused(monkeypatch):
    cl = tools.module("pyopencl")
    able = {
        "name": "able",
        "type": cl.device_type.CPU,
        "il_version": "SPIR-V_1.2 SPIR-V_1.4",
        "single_fp_config": 191,
        "double_fp_config": 63,
        "address_bits": 64,
        "endian_little": True,
        "max_work_group_size": 256,
        "local_mem_size": 2**15,
    }
    weak = {"name": "weak", "type": cl.device_type.GPU, "single_fp_config": 62}
    weak["il_version"] = "SPIR-V_1.0 SPIR-V_1.2"
    devices = [SimpleNamespace(**able | weak | {"double_fp_config": 0}), SimpleNamespace(**able)]
    monkeypatch.setattr(cl, "get_platforms", lambda: [SimpleNamespace(get_devices=lambda: devices)])
    assert opencl._choose(cl, "opencl", 0).name == "able"
    lacks = "SPIR-V 1.4, float32 subnormals, correctly rounded division and sqrt, float64$"
    with pytest.raises(nc.Error, match=rf"\(weak\) cannot give the same bits .* lacks {lacks}"):
        opencl.OpenCLDevice("opencl:1", 1)


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).smallest_normal, 0, x)


FAULTS = {
    "flushes subnormals": lambda x, y, z: flushed(x * y),
    "approximates division": lambda x, y, z: x * (1 / y),
    "approximates sqrt": lambda x, y, z: x * (1 / np.sqrt(x)),
    "fuses products with sums": lambda x, y, z: np.asarray(nc.fma(x, y, z)),
    "rounds twice in fma": lambda x, y, z: x * y + z,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_device_that_claims_too_much_is_found_out(fault):
    def run(graph, arguments):
        (result,), (choice, *codes) = interpret(graph, arguments), arguments
        chosen, fmt = choice == list(FAULTS).index(fault), graph.outputs[0].dtype
        operands = (decode(x[chosen], fmt).astype(fmt.dtype) for x in codes)
        result[chosen] = FAULTS[fault](*operands).view(fmt.storage)
        return result

    with pytest.raises(nc.Error, match=f"it {fault} in float32, {fault} in float64$"):
        require_exact_arithmetic("device", run)
