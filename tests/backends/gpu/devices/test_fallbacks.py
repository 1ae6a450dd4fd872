"""What takes a product when a library is absent or refuses, or an instruction fails its probe."""

import sys
import warnings

import numpy as np
import pytest
import tools
from backends.gpu.kernels import simulator, warps
from backends.gpu.kernels.matrix_cases import MatrixCase
from bits import assert_same_bits
from fake_nvidia_libraries import in_memory_of

import narrowcast as nc
from narrowcast.backends.gpu import backend
from narrowcast.backends.gpu.cuda import cublas, cudnn, libraries
from narrowcast.backends.gpu.cuda.calls import VendorCall
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.backends.gpu.executable import GpuExecutable
from narrowcast.backends.registry import open_device

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def nothing_known():
    """What one test makes the device find out must not reach the next."""
    caches = [backend.trust_in, backend.load_function, libraries.absence, simulator._loaded]
    caches += [cublas.open_cublas, cublas.open_cublas_lt, cudnn.open_cudnn]
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


@pytest.fixture
def products(monkeypatch):
    """Runs a function on the card, checks it against the CPU, and says what took its products."""
    programs, call = [], GpuExecutable.__call__

    def noted(executable, arguments):
        results = call(executable, arguments)
        programs.append(executable.program)
        return results

    def run(function, *arguments):
        results = nc.jit(lambda *x: function(*x), device="cuda")(*arguments)
        steps = programs[-1].steps
        for actual, expected in zip(results, nc.jit(function)(*arguments), strict=True):
            assert_same_bits(actual + 0, expected + 0)
        names = (
            x.plan.engine if isinstance(x, VendorCall) else type(x.kernel).__name__ for x in steps
        )
        return [name for name in names if name != "GpuMapKernel"]

    monkeypatch.setattr(GpuExecutable, "__call__", noted)
    return run


@pytest.fixture
def stand_ins(driver, monkeypatch):
    return in_memory_of(driver, monkeypatch)


def whole(fmt, *shape):
    return nc.asarray(np.random.default_rng(shape).integers(-2, 3, shape), fmt)


def layers(x, w):
    return nc.conv(x, w), x[0, 0] @ x[0, 1]


def operands(fmt="bf16"):
    return whole(fmt, 1, 8, 8, 8), whole(fmt, 8, 8, 1, 1)


def test_without_the_libraries_our_kernels_take_their_products(products, monkeypatch, caplog):
    for module in ("cudnn", "nvmath.bindings.cublas", "nvmath.bindings.cublasLt"):
        monkeypatch.setitem(sys.modules, module, None)
    narrow = "GpuMatrixKernel" if open_device("cuda").capability >= 80 else "GpuDotKernel"
    assert products(layers, *operands()) == [narrow] * 2
    assert products(layers, *operands("f32")) == ["GpuDotKernel"] * 2
    assert sorted(x.args[0] for x in caplog.records) == ["cuBLAS", "cuDNN"]
    assert all("pip install" in x.message for x in caplog.records)


def test_a_driver_for_cuda_12_gets_no_library(driver, stand_ins, products, monkeypatch, caplog):
    monkeypatch.setattr(driver, "version", 12080)
    monkeypatch.setattr(open_device("cuda"), "driver_version", CudaDevice("cuda", 0).driver_version)
    assert products(layers, *operands()) == ["GpuMatrixKernel"] * 2
    assert "needs a driver for CUDA 13, and this one is for 12.8" in caplog.text


def test_an_old_cudnn_leaves_convolutions_to_cublas(stand_ins, products, caplog):
    stand_ins.cudnn_version = 90100
    assert products(layers, *operands()) == ["cuBLAS"] * 2
    assert "expected version 91200 or later; got 90100" in caplog.text


def test_a_plan_that_is_refused_goes_to_the_next_method(stand_ins, products):
    def biased(x, w, small):
        total = nc.conv(x, w, dtype="f32") + w[0].astype("f32")
        return total.astype("bf16"), nc.matmul(small, small, dtype="f32")

    arguments = *operands(), whole("e4m3fn", 16, 16)
    with nc.math_mode("fast"):
        assert products(biased, *arguments) == ["cuBLASLt", "cuDNN"]
        stand_ins.algorithms = 0
        assert products(biased, *arguments) == ["cuBLAS", "cuBLAS"]


@pytest.mark.parametrize("fmt", ["bf16", "f16"])
def test_an_engine_that_rounds_before_it_adds_the_bias_is_not_used(stand_ins, products, fmt):
    def biased(x, w, bias):
        return ((nc.conv(x, w, padding=1, dtype="f32") + bias.astype("f32")).astype(fmt),)

    arguments = whole(fmt, 2, 8, 5, 5), whole(fmt, 4, 8, 3, 3), whole(fmt, 4, 1, 1)
    assert products(biased, *arguments) == ["cuDNN"]
    stand_ins.rounds_twice = True
    assert products(biased, *arguments) == ["cuBLAS"]


def test_a_refusal_while_running_starts_the_run_again(stand_ins, products):
    their_error = tools.module("nvmath.bindings.cublas").cuBLASError
    stand_ins.refusal = their_error.__new__(their_error, "CUBLAS_STATUS_NOT_SUPPORTED")
    assert products(layers, *operands()) == ["GpuMatrixKernel"] * 2
    stand_ins.refusal = their_error.__new__(their_error, "CUBLAS_STATUS_EXECUTION_FAILED")
    with pytest.raises(nc.Error, match="EXECUTION_FAILED"):
        products(layers, *operands())


def on_h100(fmt, layout="nn"):
    return MatrixCase(fmt, layout, 24, 40, 16).program("h100")


def test_each_form_is_probed_once(driver, products):
    def launches(program):
        before = driver.calls["cuLaunchKernel"]
        assert products(*program) == ["GpuMatrixKernel"]
        return driver.calls["cuLaunchKernel"] - before

    first, again, other = (launches(on_h100("bf16", x)) for x in ("nn", "nn", "nt"))
    assert first == other == again + 1


OTHER_CARDS = {
    "smaller blocks": ((warps.NVIDIA, 8, 8, 25, -133), "ordinary and ordinary"),
    "one more bit": ((warps.NVIDIA, 16, 8, 26, -133), "ordinary and ordinary"),
    "another floor": ((warps.NVIDIA, 16, 8, 25, -126), "tiny"),
}


@pytest.mark.parametrize("name", OTHER_CARDS)
def test_a_card_that_adds_otherwise_gives_the_right_bits(driver, products, monkeypatch, name):
    unit, where = OTHER_CARDS[name]
    monkeypatch.setitem(warps.UNITS, "sm_90", unit)
    monkeypatch.setitem(sys.modules, "nvmath.bindings.cublas", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert products(*on_h100("bf16")) == products(*on_h100("bf16", "tt")) == ["GpuDotKernel"]
        assert products(lambda x: (x @ x,), whole("bf16", 8, 8)) == ["GpuDotKernel"]
    (warning,) = caught
    for part in ("No such card, sm_90", "m16n8k16", "tile 64x64", where, "should be 0x"):
        assert part in str(warning.message)
    if name == "another floor":  # Products of f16 never reach it.
        assert products(*on_h100("f16")) == ["GpuMatrixKernel"]


def test_a_kernel_that_the_driver_refuses_is_a_failed_probe(driver, products):
    driver.failing["cuFuncSetAttribute"] = 1
    with pytest.warns(RuntimeWarning, match="cuFuncSetAttribute failed"):
        assert products(*on_h100("bf16")) == ["GpuDotKernel"]
