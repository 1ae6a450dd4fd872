"""NVIDIA's rows of the table of methods: each is one way to use one of its libraries.

A routine is taken only if its formats hold the product's operands, and never in `pedantic` mode.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from narrowcast.backends.gpu.cuda.calls import INDEX_LIMIT, lower_vendor
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, DType, Format, widens
from narrowcast.formats.format import TF32
from narrowcast.ir import Graph, Mode, Node
from narrowcast.ir.contraction import padded_first
from narrowcast.schedule.methods import ProductMethod, emitted_by
from narrowcast.schedule.plans import OperandTypes, Product, ProductPlan, kernel_plan


class Routine(NamedTuple):
    """What a library can do, and what it needs for that."""

    engine: str
    inputs: OperandTypes
    accumulator: DType
    results: tuple[DType, ...]
    compute: str
    capability: int = 75
    precision: Format | None = None
    """The precision that the routine itself rounds to, which the mode must ask for."""
    multiple: int = 1
    """What must divide the depth and the columns, so that every row starts aligned."""
    deepest: int = INDEX_LIMIT
    only_fast: bool = False

    def as_method(self) -> ProductMethod:
        lower = emitted_by(partial(lower_vendor, multiple=self.multiple))
        method = ProductMethod(self.engine, self._fits, lower, self._plan)
        is_cudnn = self.engine == "cuDNN"
        return method._replace(convolution=_evenly_padded, adds_bias=True) if is_cudnn else method

    def _fits(self, product: Product) -> bool:
        mode, target = product.dot.mode, product.target
        return (
            target.dialect == "ptx"
            and self.capability <= target.capability
            and (mode.is_fast if self.only_fast else mode is not Mode.PEDANTIC)
            and not product.is_constant
            and self._takes_types(product)
            and self._takes_sizes(product)
        )

    def _takes_types(self, product: Product) -> bool:
        writes = product.result in self.results or product.accumulator in self.results
        if self.accumulator != product.accumulator or not writes:
            return False
        if self.precision:  # Operands that are narrow already have a cheaper row.
            return product.stored == self.inputs and product.precisions == [self.precision] * 2
        pairs = zip(product.rounded, self.inputs, strict=True)
        return all(x == y or widens(x, y) for x, y in pairs)

    def _takes_sizes(self, product: Product) -> bool:
        (batch, rows, depth, columns), windows = product.sizes, product.windows
        counts = [math.prod(batch), rows, depth, columns]
        if windows:
            counts += [x.size for x in (product.dot, *product.dot.inputs)]
        return (
            (self.engine != "cuDNN" or (windows is not None and len(windows.strides) <= 3))
            and max(counts) < INDEX_LIMIT
            and depth <= self.deepest
            and depth % self.multiple == columns % self.multiple == 0
        )

    def _plan(self, product: Product) -> ProductPlan:
        return kernel_plan(product)._replace(
            engine=self.engine,
            rounded=product.stored if self.precision else product.rounded,
            inputs=self.inputs,
            compute=self.compute,
            result=product.result if product.result in self.results else self.accumulator,
        )


def _evenly_padded(dot: Node) -> Graph:
    """cuDNN puts as many zeros after an axis as before it."""
    padding = enumerate(dot["prologue"].padding)
    return padded_first(dot, [axis for axis, (before, after) in padding if before != after])


_INT8 = np.dtype(np.int8)
_E4M3, _E5M2 = Format(4, 3, specials="fn"), Format(5, 2)
_BF16, _F16, _F32, _F64 = ((fmt, fmt) for fmt in (BFLOAT16, FLOAT16, FLOAT32, FLOAT64))
_FROM_FP8 = (BFLOAT16, FLOAT16, FLOAT32)

ROUTINES = (
    Routine("cuDNN", _F32, FLOAT32, (FLOAT32,), "TF32", 80, TF32),
    Routine("cuDNN", _F16, FLOAT32, (FLOAT16,), "32F"),
    Routine("cuDNN", _BF16, FLOAT32, (BFLOAT16,), "32F", 80),
    Routine("cuDNN", _F32, FLOAT32, (FLOAT32,), "32F"),
    Routine("cuDNN", _F64, FLOAT64, (FLOAT64,), "64F"),
    Routine("cuBLAS", _F32, FLOAT32, (FLOAT32,), "32F_FAST_TF32", 80, TF32),
    Routine("cuBLAS", _F32, FLOAT32, (FLOAT32,), "32F_FAST_16BF", 80, BFLOAT16),
    Routine("cuBLAS", _F32, FLOAT32, (FLOAT32,), "32F_FAST_16F", 75, FLOAT16),
    # Within a run of terms, the fp8 units keep about 13 bits, where `default` promises 23.
    Routine("cuBLASLt", (_E4M3, _E4M3), FLOAT32, _FROM_FP8, "32F", 89, multiple=16, only_fast=True),
    Routine("cuBLASLt", (_E4M3, _E5M2), FLOAT32, _FROM_FP8, "32F", 89, multiple=16, only_fast=True),
    Routine("cuBLASLt", (_E5M2, _E4M3), FLOAT32, _FROM_FP8, "32F", 89, multiple=16, only_fast=True),
    Routine("cuBLAS", _BF16, FLOAT32, (BFLOAT16, FLOAT32), "32F", 80),
    Routine("cuBLAS", _F16, FLOAT32, (FLOAT16, FLOAT32), "32F"),
    # A narrow accumulator promises to round at every step, which matrix units do not.
    Routine("cuBLAS", _F16, FLOAT16, (FLOAT16,), "16F", only_fast=True),
    Routine("cuBLAS", _F32, FLOAT32, (FLOAT32,), "32F"),
    Routine("cuBLAS", _F64, FLOAT64, (FLOAT64,), "64F"),
    # Our integers wrap, and cuBLAS does not say what its own do. At this depth none overflows.
    Routine("cuBLAS", (_INT8, _INT8), INT32, (INT32,), "32I", multiple=4, deepest=2**17 - 1),
)
"""In order of preference. A convolution that cuDNN cannot take is a matmul of its windows."""

NVIDIA_METHODS = tuple(routine.as_method() for routine in ROUTINES)
