"""narrowcast compiles NumPy functions and ONNX models to exact bfloat16, or any other format."""

import importlib
from typing import TYPE_CHECKING, Any

from narrowcast.analysis.verify import verify
from narrowcast.api.array import Array
from narrowcast.api.blocks import BlockArray, quantize
from narrowcast.api.creation import asarray, from_bits
from narrowcast.api.functions import cast, erf, fma, matmul, mean, rsqrt, sigmoid, softmax, sum
from narrowcast.api.jit import jit
from narrowcast.api.narrow import narrow
from narrowcast.api.ranges import arange, linspace
from narrowcast.errors import Error
from narrowcast.formats import Format, finfo
from narrowcast.ir import math_mode
from narrowcast.runtime.pool import set_num_threads

if TYPE_CHECKING:
    from narrowcast import onnx

__all__ = [
    "Array",
    "BlockArray",
    "Error",
    "Format",
    "arange",
    "asarray",
    "cast",
    "erf",
    "finfo",
    "fma",
    "from_bits",
    "jit",
    "linspace",
    "math_mode",
    "matmul",
    "mean",
    "narrow",
    "onnx",
    "quantize",
    "rsqrt",
    "set_num_threads",
    "sigmoid",
    "softmax",
    "sum",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "onnx":  # The onnx package takes longer to import than all the rest.
        return importlib.import_module("narrowcast.onnx")
    raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
