"""narrowcast compiles NumPy functions and ONNX models to exact bfloat16, or any other format."""

import importlib
from typing import TYPE_CHECKING, Any

from narrowcast.cli import guard_start as _guard_start
from narrowcast.support.float_mode import default_mode, in_default_mode
from narrowcast.support.migrations import install as _install_migrations

_guard_start()
_install_migrations()

with default_mode():  # Modules compute constants as they load.
    from narrowcast.api.arrays.array import Array
    from narrowcast.api.arrays.blocks import BlockArray, quantize
    from narrowcast.api.arrays.creation import asarray, from_bits
    from narrowcast.api.arrays.functions import (
        cast,
        conv,
        cumsum,
        erf,
        fma,
        gelu,
        layer_norm,
        log_softmax,
        logsumexp,
        matmul,
        mean,
        rms_norm,
        rsqrt,
        sigmoid,
        softmax,
        sum,
    )
    from narrowcast.api.arrays.ranges import arange, linspace
    from narrowcast.api.compiling.jit import jit
    from narrowcast.api.interop.exchange import load, save
    from narrowcast.api.transformations.control import cond, fori_loop, scan, while_loop
    from narrowcast.api.transformations.custom import custom_vjp
    from narrowcast.api.transformations.derivatives import (
        grad,
        hessian,
        jacobian,
        jvp,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from narrowcast.api.transformations.narrow import narrow
    from narrowcast.api.transformations.vmap import vmap
    from narrowcast.errors import Error, ToleranceError
    from narrowcast.formats import Format, finfo
    from narrowcast.formats.units import MatrixUnit
    from narrowcast.ir import math_mode
    from narrowcast.support.threads import set_num_threads

if TYPE_CHECKING:
    from narrowcast import onnx
    from narrowcast.analysis.compress import compress
    from narrowcast.analysis.convert import convert
    from narrowcast.analysis.sweep import sweep
    from narrowcast.analysis.verify import verify

__version__ = "0.1.0"

__all__ = [
    "Array",
    "BlockArray",
    "Error",
    "Format",
    "MatrixUnit",
    "ToleranceError",
    "arange",
    "asarray",
    "cast",
    "compress",
    "cond",
    "conv",
    "convert",
    "cumsum",
    "custom_vjp",
    "erf",
    "finfo",
    "fma",
    "fori_loop",
    "from_bits",
    "gelu",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "layer_norm",
    "linspace",
    "load",
    "log_softmax",
    "logsumexp",
    "math_mode",
    "matmul",
    "mean",
    "narrow",
    "onnx",
    "quantize",
    "rms_norm",
    "rsqrt",
    "save",
    "scan",
    "set_num_threads",
    "sigmoid",
    "softmax",
    "stop_gradient",
    "sum",
    "sweep",
    "value_and_grad",
    "verify",
    "vjp",
    "vmap",
    "while_loop",
]


@in_default_mode
def _imported_late(name: str) -> Any:
    """What only some programs need is imported when it is first used."""
    if name == "onnx":
        return importlib.import_module("narrowcast.onnx")
    if name in ("compress", "convert", "sweep", "verify"):
        return getattr(importlib.import_module(f"narrowcast.analysis.{name}"), name)
    raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
    __getattr__ = _imported_late


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
