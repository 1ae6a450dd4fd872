"""The library's operations as public functions, which take any kind of array."""

import functools
from collections.abc import Callable
from typing import Any

from narrowcast.api.array import Array
from narrowcast.library import arithmetic, casts, elementary, layers, products, reductions
from narrowcast.trace import Operation, Tracer


def public(operation: Operation[Any]) -> Callable[..., Any]:
    @functools.wraps(operation.function)
    def function(*args: Any, **kwargs: Any) -> Any:
        form, operands = operation.bind(args, kwargs)
        leader = Tracer if any(isinstance(operand, Tracer) for operand in operands) else Array
        return leader._apply(form, operands)

    function.__name__ = function.__qualname__ = operation.name
    function.__module__ = "narrowcast"
    return function


cast = public(casts.cast)
erf = public(elementary.erf)
rsqrt = public(elementary.rsqrt)
sigmoid = public(elementary.sigmoid)
softmax = public(layers.softmax)
fma = public(arithmetic.fma)
matmul = public(products.matmul)
mean = public(reductions.mean)
sum = public(reductions.sum_)
