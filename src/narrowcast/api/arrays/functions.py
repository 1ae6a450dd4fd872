"""The library's operations as public functions, which take any kind of array."""

import functools
from collections.abc import Callable
from typing import Any

import narrowcast.api.arrays.constructors  # noqa: F401  (registers NumPy's constructors, for `like=`)
from narrowcast.api.arrays.array import Array
from narrowcast.ops import casts, elementary
from narrowcast.ops.elementwise import arithmetic
from narrowcast.ops.nn import activations, convolution, layers
from narrowcast.ops.reducing import cumulative, products, reductions
from narrowcast.trace import Operation, Tracer


def public(operation: Operation[Any]) -> Callable[..., Any]:
    @functools.wraps(operation.function)
    def function(*args: Any, **kwargs: Any) -> Any:
        form, operands = operation.bind(args, kwargs)
        if any(type(operand) is Tracer for operand in operands):
            return form.apply(None, operands)
        return Array._apply(form, operands)

    function.__name__ = function.__qualname__ = operation.name
    function.__module__ = "narrowcast"
    return function


cast = public(casts.cast)
conv = public(convolution.conv)
cumsum = public(cumulative.cumsum)
erf = public(elementary.erf)
fma = public(arithmetic.fma)
gelu = public(activations.gelu)
layer_norm = public(layers.layer_norm)
log_softmax = public(layers.log_softmax)
logsumexp = public(layers.logsumexp)
matmul = public(products.matmul)
mean = public(reductions.mean)
rms_norm = public(layers.rms_norm)
rsqrt = public(elementary.rsqrt)
sigmoid = public(elementary.sigmoid)
softmax = public(layers.softmax)
sum = public(reductions.sum_)
