"""The calls that `ops.functions.calls` lacks, over the same `x` and `y`, and smooth there too."""

import numpy as np
from ops.functions.calls import CALLS, MASK

import narrowcast as nc
from narrowcast.formats.blocks import as_block_format
from narrowcast.ops.blocks import round_to_blocks
from narrowcast.ops.numpy.python_numbers import round_float

ROWS, COLUMNS = np.array([2, 0, 2, -1]), np.array([[1], [3], [1]])

UNARY = (
    "exp exp2 expm1 sin cos tan arctan sinh cosh tanh arcsinh cbrt square reciprocal negative "
    "positive absolute fabs sign rint floor ceil trunc modf frexp deg2rad rad2deg nan_to_num"
)
BINARY = (
    "add subtract multiply divide minimum maximum fmin fmax hypot arctan2 logaddexp logaddexp2 "
    "copysign fmod remainder floor_divide divmod heaviside"
)
ELEMENTWISE = [
    *(f"np.{name}(x)" for name in UNARY.split()),
    *(f"np.{name}(abs(x) + 0.125)" for name in ("sqrt", "log", "log2", "log10", "log1p")),
    *(f"np.{name}(x / 4)" for name in ("arcsin", "arccos", "arctanh")),
    *(f"np.{name}(x[:, :1], y[0])" for name in BINARY.split()),
    "np.arccosh(abs(x) + 1.5)",
    "np.heaviside(x * MASK, y)",
    "np.nextafter(x, 9)",
    "np.spacing(x)",
    "np.round(x, 1)",
    "round_float(nc.asarray(x), 1)",
    "np.ldexp(x, np.arange(5) - 2)",
    "[x**power for power in (0, 1, 2, 3, -2, 2.0)]",
    "[(abs(x) + 1) ** power for power in (0.5, 1.25, y)]",
    "[x ** np.arange(5), 2**x]",
    "np.float_power(abs(x) + 1, y)",
    "np.clip(x, -abs(y[0]), 0.75)",
    "np.where(x > y, x * x, y[0])",
    "np.select([x > 1, y > 0], [x, y], 2)",
    "np.choose((x > y) * 1, [x, y[0]])",
    "[np.conjugate(x), np.real(x), np.imag(x)]",
    "[3 * x, x / 3, 3 / x, 3 - x, x * np.arange(5), x * (y > 0)]",
    "x * np.astype(3 * y, np.int32)",
    "nc.fma(x, y[0], y[0, 0])",
    "[nc.erf(x), nc.sigmoid(x), nc.rsqrt(abs(x) + 1)]",
    "[x.astype(np.float64), nc.cast(x, 'f64', rounding='up', saturate=True)]",
]

BASICS = [
    "[np.sum(x), np.sum(x, (0, 2), keepdims=True), np.mean(x, 1), nc.sum(x, 0)]",
    "[np.prod(x, 2), np.prod(x * MASK, 1), np.prod(x[:0], 0), np.cumprod(x * MASK, 1)]",
    "[np.max(x), np.max(x, 1), np.min(x, (0, 2))]",
    "[x @ y.mT, x[0] @ y[0, 0], x[0, :, 0] @ y, x[0, 0] @ y[0, 0], x @ y[0].T]",
    "[x.reshape(6, 10), np.ravel(x), x.T, x.swapaxes(0, 1), np.moveaxis(x, 0, -1), np.copy(x)]",
    "[np.expand_dims(x, 1), np.squeeze(x[:1]), np.broadcast_to(x[:, :1], (2, 3, 4, 5))]",
    "[np.concatenate([x, y[:, :0], y, x], 1), np.stack([x, y], -1)]",
    "np.linspace(x[0, 0], y[0, 0], 7)",
]

INDEXING = [
    "[x[1], x[-1, ::2], x[::-1, 3:0:-2, 1:4], x[..., None, 4:1], x[:, 1::5]]",
    "[x[ROWS], x[:, ROWS], x[ROWS, COLUMNS], x[ROWS, :, COLUMNS], x[1, :, ROWS], x[:, MASK]]",
    "x[np.argmax(y[:, 0, 0]), np.argsort(y[0, 0, :4])]",
    "[np.take(x, COLUMNS, 2), np.take(x, ROWS * 40, mode='clip')]",
    "np.take_along_axis(x, np.argsort(y, 1)[:, :2], 1)",
]

WRITES = [
    "z[1] = y[0, 0]",
    "z[::-2, 1:3] *= y[0, :2]",
    "z[ROWS] = np.stack([y[0], y[1], y[2], x[0]])",
    "z[ROWS, COLUMNS] += y[0, 0]",
    "z[z > y] = y[0, 0, 0]",
    "z[np.argmax(y[:, 0, 0]), 1:] = 2",
    "view = z.T[1:]; view *= y.T[1:]; view[0] = z.T[0]",
    "view = z[1:]; z *= y; z[0] = view[1]",
    "z = np.empty_like(x); z[...] = y[0]",
    "np.multiply(x, y, out=z, where=MASK)",
    "np.copyto(z, y[0], where=MASK)",
    "np.put(z, ROWS, y[0, 0, :3])",
    "np.put_along_axis(z, np.argmax(y, 1, keepdims=True), y[:, :1], 1)",
    "np.putmask(z, y > 0, y[0, 0])",
    "np.fill_diagonal(z[0], y[0, 0, :4])",
    *(
        f"np.{name}.at(z, (ROWS, COLUMNS), y[:, :, :1])"
        for name in ("add", "subtract", "multiply", "minimum", "maximum", "hypot")
    ),
    "np.sin.at(z, ROWS)",
]
"""Statements that change `z`, a copy of `x`."""

FOLDS = [
    *(f"np.{name}.reduce(x, 1)" for name in ("add", "maximum", "subtract", "logaddexp")),
    *(f"np.{name}.accumulate(x, 2)" for name in ("multiply", "minimum", "maximum", "hypot")),
    "np.multiply.outer(x[0], y[0, 0])",
]

EXPRESSIONS = ELEMENTWISE + BASICS + INDEXING + FOLDS + CALLS + WRITES

STRAIGHT_THROUGH = [
    "nc.cast(x, 'e4m3fn')",
    "nc.cast(x, 'bf16', rounding='stochastic', seed=1)",
    "nc.cast(x * 1e6, 'e5m2', saturate=True).astype('f64') / 1e6",
    *(f"nc.quantize(x, '{name}').dequantize()" for name in ("mxfp8_e4m3", "mxfp4", "nvfp4")),
    "nc.quantize(x, 'mxfp6_e2m3', axis=0, rounding='stochastic', seed=1).dequantize('bf16')",
    "round_to_blocks(x, as_block_format('mxfp8_e5m2'))",
]
"""They round `x`, and their derivative is 1."""


def function_of(expression, **modules):
    names = {"np": np, "nc": nc, "MASK": MASK, "ROWS": ROWS, "COLUMNS": COLUMNS}
    names |= {"round_float": round_float}
    names |= {"round_to_blocks": round_to_blocks, "as_block_format": as_block_format} | modules
    body = (
        f"z = x.copy(); {expression}; return z" if expression in WRITES else f"return {expression}"
    )
    exec(f"def function(x, y): {body}", names)
    return names["function"]
