"""The elementary functions, written over the primitives, so every target gives the same bits.

Those of one argument are correctly rounded in every format of up to 16 bits. The rest, and wider
formats, are within 2 ulp, or 4 above 24 bits of precision.
"""

from narrowcast.ops.elementary.angles import arccos, arcsin, arctan, arctan2
from narrowcast.ops.elementary.error_function import erf
from narrowcast.ops.elementary.exponentials import exp, exp2, expm1, sigmoid
from narrowcast.ops.elementary.hyperbolic import arccosh, arcsinh, arctanh, cosh, sinh, tanh
from narrowcast.ops.elementary.log_sums import logaddexp, logaddexp2
from narrowcast.ops.elementary.logarithms import log, log1p, log2, log10
from narrowcast.ops.elementary.powers import float_power, power
from narrowcast.ops.elementary.roots import cbrt, hypot, rsqrt
from narrowcast.ops.elementary.trigonometric import cos, sin, tan

__all__ = [
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "cbrt",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "float_power",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logaddexp2",
    "power",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "tan",
    "tanh",
]
