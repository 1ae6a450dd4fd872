"""Matrix products through cuBLAS and cuBLASLt, by nvmath-python's bindings.

Both are column-major, and a row-major matrix is the column-major form of its transpose. So they
are asked for the transposed product: their A is our `b`, their B is our `a`, and their m counts
our columns. Partial sums are only ever combined in the compute type.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from narrowcast.backends.device import Launcher, import_extra
from narrowcast.backends.gpu.cuda.calls import ALIGNMENT, Gemm, VendorCall
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.formats import DType

WORKSPACE_BYTES = 32 * 2**20
"""The most that cuBLASLt may ask for, which is what NVIDIA recommends from Hopper on."""

_TYPES = {
    "float8_e4m3fn": "CUDA_R_8F_E4M3",
    "float8_e5m2": "CUDA_R_8F_E5M2",
    "bfloat16": "CUDA_R_16BF",
    "float16": "CUDA_R_16F",
    "float32": "CUDA_R_32F",
    "float64": "CUDA_R_64F",
    "int8": "CUDA_R_8I",
    "int32": "CUDA_R_32I",
}


def prepare_cublas(device: CudaDevice, call: VendorCall) -> Launcher:
    cublas, handle, plan, gemm = _bindings("cublas"), open_cublas(device), call.plan, call.problem
    assert isinstance(gemm, Gemm)
    a_type, b_type, result_type = map(_data_type, (*plan.inputs, plan.result))
    compute = cublas.ComputeType[f"COMPUTE_{plan.compute}"]
    transposes, (one, zero) = _transposes(gemm), _scalars(plan.accumulator)

    def launch(addresses: Sequence[int]) -> None:
        a, b, result = addresses
        cublas.gemm_strided_batched_ex(
            handle,
            *transposes,
            *(gemm.columns, gemm.rows, gemm.depth),
            one,
            *(b, b_type, gemm.b.leading, gemm.b.step),
            *(a, a_type, gemm.a.leading, gemm.a.step),
            zero,
            *(result, result_type, gemm.columns, gemm.rows * gemm.columns),
            gemm.batch,
            compute,
            cublas.GemmAlgo.DEFAULT,
        )

    return launch


def prepare_cublas_lt(device: CudaDevice, call: VendorCall) -> Launcher:
    """For fp8. Scales default to 1, and the fast, less precise way of adding up is off."""
    lt, handle, plan, gemm = _bindings("cublasLt"), open_cublas_lt(device), call.plan, call.problem
    assert isinstance(gemm, Gemm)
    with ExitStack() as cleanup:
        compute = _bindings("cublas").ComputeType[f"COMPUTE_{plan.compute}"]
        product = lt.matmul_desc_create(compute, _data_type(plan.accumulator))
        cleanup.callback(lt.matmul_desc_destroy, product)
        first, second = _transposes(gemm)
        _configure("matmul_desc", lt.MatmulDescAttribute, product, TRANSA=first, TRANSB=second)

        def layout(dtype: DType, rows: int, columns: int, leading: int, step: int) -> int:
            made: int = lt.matrix_layout_create(_data_type(dtype), rows, columns, leading)
            cleanup.callback(lt.matrix_layout_destroy, made)
            batch = {"BATCH_COUNT": gemm.batch, "STRIDED_BATCH_OFFSET": step}
            _configure("matrix_layout", lt.MatrixLayoutAttribute, made, **batch)
            return made

        a = layout(plan.inputs[0], gemm.depth, gemm.rows, gemm.a.leading, gemm.a.step)
        b = layout(plan.inputs[1], gemm.depth, gemm.columns, gemm.b.leading, gemm.b.step)
        c = layout(plan.result, gemm.columns, gemm.rows, gemm.columns, gemm.rows * gemm.columns)
        choice = _choose_algorithm(handle, product, b, a, c)
        workspace_bytes, (one, zero) = int(choice["workspace_size"][0]), _scalars(plan.accumulator)

        def launch(addresses: Sequence[int]) -> None:
            a_address, b_address, result = addresses
            workspace = device.allocate(workspace_bytes)
            lt.matmul(
                *(handle, product),
                *(one, b_address, b, a_address, a),
                *(zero, result, c, result, c),
                choice["algo"].ctypes.data,
                *(workspace.address, workspace_bytes, device.stream),
            )

        weakref.finalize(launch, cleanup.pop_all().close)
    return launch


def _choose_algorithm(handle: int, product: int, first: int, second: int, result: int) -> Any:
    """The heuristic's first choice. It times nothing, so it is the same from run to run."""
    lt = _bindings("cublasLt")
    choice, found = np.zeros(1, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
    preference = lt.matmul_preference_create()
    try:
        _configure(
            "matmul_preference",
            lt.MatmulPreferenceAttribute,
            preference,
            MAX_WORKSPACE_BYTES=WORKSPACE_BYTES,
            REDUCTION_SCHEME_MASK=lt.ReductionScheme.COMPUTE_TYPE,
            **{f"MIN_ALIGNMENT_{matrix}_BYTES": ALIGNMENT for matrix in "ABCD"},
        )
        layouts, answers = (first, second, result, result), (choice.ctypes.data, found.ctypes.data)
        lt.matmul_algo_get_heuristic(handle, product, *layouts, preference, 1, *answers)
    finally:
        lt.matmul_preference_destroy(preference)
    if not found[0] or choice["state"][0]:
        raise LookupError("it has no algorithm for this product")
    return choice


def _configure(kind: str, attributes: Any, descriptor: int, **values: int) -> None:
    lt = _bindings("cublasLt")
    type_of: Callable[[int], Any] = getattr(lt, f"get_{kind}_attribute_dtype")
    for name, value in values.items():
        stored = np.array(value, type_of(attributes[name]))
        set_attribute = getattr(lt, f"{kind}_set_attribute")
        set_attribute(descriptor, attributes[name], stored.ctypes.data, stored.nbytes)


def _transposes(gemm: Gemm) -> tuple[int, int]:
    """Their A is [columns, depth] and their B is [depth, rows], with the first axis adjacent."""
    operation = _bindings("cublas").Operation
    return (
        operation.T if gemm.b.along_depth else operation.N,
        operation.N if gemm.a.along_depth else operation.T,
    )


def _data_type(dtype: DType) -> int:
    return int(import_extra("nvmath", "cuda").CudaDataType[_TYPES[dtype.name]])


def _scalars(accumulator: DType) -> tuple[int, int]:
    """The host addresses of alpha and beta, which have the accumulator's type."""
    values = _one_and_zero(accumulator.name)
    return values.ctypes.data, values.ctypes.data + values.itemsize


@cache
def _one_and_zero(name: str) -> Any:
    return np.array([1, 0], name)


def _bindings(library: str) -> Any:
    return import_extra(f"nvmath.bindings.{library}", "cuda")


@cache
def open_cublas(device: CudaDevice) -> int:
    """With this math mode, float32 is never taken for TF32 unless the compute type says so."""
    cublas = _bindings("cublas")
    handle: int = cublas.create()
    cublas.set_stream(handle, device.stream)
    cublas.set_math_mode(handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle


@cache
def open_cublas_lt(device: CudaDevice) -> int:
    return int(_bindings("cublasLt").create())
