"""Matrix products against float32 BLAS, which is NumPy's."""

import ml_dtypes
import numpy as np

from benchmarks.elementwise import as_torch, bound, in_jax, normal
from benchmarks.harness import compare


def _against_blas(title, a, b, mark=None):
    wide_a, wide_b = a.astype(np.float32), b.astype(np.float32)
    peers = {"float32 BLAS": lambda: wide_a @ wide_b}
    compare(title, bound(np.matmul, a, b), peers, wide_a @ wide_b, tolerance=2**-8, mark=mark)


def matmul():
    a, b = (normal(seed, (1024, 1024)).astype(ml_dtypes.bfloat16) for seed in range(2))
    _against_blas("matmul in bf16, 1024^3", a, b, mark=0.7)
    _against_blas("matmul in bf16, 1024^3, right operand transposed", a, b.T)
    tensors = as_torch(a), as_torch(b)
    peers = {"PyTorch": lambda: tensors[0] @ tensors[1], "JAX": in_jax(jax_matmul, a, b)}
    expected = a.astype(np.float32) @ b.astype(np.float32)
    compare("matmul in bf16, 1024^3", bound(np.matmul, a, b), peers, expected, tolerance=2**-8)


def jax_matmul(a, b):
    return a @ b


def matrix_vector():
    x, matrix = (normal(0, shape).astype(ml_dtypes.bfloat16) for shape in (4096, (4096, 8192)))
    _against_blas("vector @ matrix in bf16, 4096x8192, row-major", x, matrix)
    _against_blas("vector @ matrix in bf16, 4096x8192, column-major", x, np.asfortranarray(matrix))
