"""Matrix products against float32 BLAS, which is NumPy's."""

from functools import partial

import ml_dtypes
import numpy as np

import narrowcast as nc
from benchmarks.elementwise import as_torch, bound, in_jax, normal
from benchmarks.harness import compare


def _against_blas(title, a, b, mark=None):
    wide_a, wide_b = a.astype(np.float32), b.astype(np.float32)
    peers = {"float32 BLAS": lambda: wide_a @ wide_b}
    tolerance = float(nc.finfo(a.dtype).eps) / 2
    compare(title, bound(np.matmul, a, b), peers, wide_a @ wide_b, tolerance=tolerance, mark=mark)


def matmul():
    for dtype in map(np.dtype, (np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16)):
        a, b = (normal(seed, (1024, 1024)).astype(dtype) for seed in range(2))
        for layout, operands in [("", (a, b)), (", a.T", (a.T, b)), (", b.T", (a, b.T))]:
            _against_blas(f"matmul in {dtype}, 1024^3{layout}", *operands, mark=0.9)
    with nc.math_mode("pedantic"):
        _against_blas("matmul in bfloat16, 1024^3, pedantic", a, b, mark=0.9)
    tensors = as_torch(a), as_torch(b)
    peers = {"PyTorch": lambda: tensors[0] @ tensors[1], "JAX": in_jax(jax_matmul, a, b)}
    expected = a.astype(np.float32) @ b.astype(np.float32)
    compare("matmul in bf16, 1024^3", bound(np.matmul, a, b), peers, expected, tolerance=2**-8)


def matrix_units():
    """Emulating a card may take six times as long as BLAS. Its last rows are checked exactly."""
    cases = "h100 f16, h100 bf16, a100 f16, v100 f16, h100 e4m3fn, mi200 f16, mi300 f16, arm bf16"
    for unit, fmt in map(str.split, cases.split(",")):
        a, b = (nc.asarray(normal(seed, (1024, 1024)), fmt) for seed in range(2))
        wide_a, wide_b = (np.asarray(x, np.float32) for x in (a, b))
        product = partial(nc.matmul, accumulate=unit, dtype="f32")
        if not np.array_equal(product(a, b)[-2:], nc.jit(product, device="reference")(a[-2:], b)):
            raise SystemExit(f"{unit}: narrowcast's result is not the interpreter's")
        peers = {"float32 BLAS": partial(np.matmul, wide_a, wide_b)}
        mark = 0.167 if (unit, fmt) == ("h100", "f16") else None
        title = f"matmul in {fmt} as {unit}, 1024^3"
        compare(title, partial(product, a, b), peers, wide_a @ wide_b, tolerance=1e-3, mark=mark)


def jax_matmul(a, b):
    return a @ b


def matrix_vector():
    x, matrix = (normal(0, shape).astype(ml_dtypes.bfloat16) for shape in (4096, (4096, 8192)))
    for layout, each in {"row-major": matrix, "column-major": np.asfortranarray(matrix)}.items():
        _against_blas(f"vector @ matrix in bf16, 4096x8192, {layout}", x, each, mark=1.5)
    x = normal(1, 8192).astype(ml_dtypes.bfloat16)
    for layout, each in {"row-major": matrix, "column-major": np.asfortranarray(matrix)}.items():
        _against_blas(f"matrix @ vector in bf16, 4096x8192, {layout}", each, x, mark=1.5)
