"""What a device can do at best, measured by programs that ask for nothing else."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from narrowcast.analysis.run.timing import best_seconds
from narrowcast.api.arrays.creation import asarray
from narrowcast.api.arrays.functions import fma, matmul
from narrowcast.api.compiling.jit import jit
from narrowcast.formats import FLOAT32, DType
from narrowcast.ir import Shape
from narrowcast.schedule.plans import ProductPlan

_BEYOND_CACHE = 2**25
_LONG_ENOUGH = 0.004
"""Seconds, after which the cost of a call no longer shows."""
_CHAINS, _LINKS = 6, 14
_TERMS_PER_INSTRUCTION = {"float32": 1, "bf16 pairs": 2}
"""The compute types whose instruction issues as often as a float32 fused multiply-add."""


def bandwidth(device: str) -> float:
    """Bytes a second: the better of reading a large array, and of copying it."""
    x = _ones((_BEYOND_CACHE,), FLOAT32, device)
    return 4 * _BEYOND_CACHE * max(1 / _seconds(np.sum, x), 2 / _seconds(np.negative, x))


def peak(plan: ProductPlan, device: str) -> float:
    """Multiply-adds a second, in a plan's arithmetic.

    That is the better of independent chains of fused multiply-adds, and of a large product, since
    only a product can use matrix instructions.
    """

    def chains(x: Any) -> Any:
        totals = [x + start for start in range(_CHAINS)]
        for _ in range(_LINKS):
            totals = [fma(total, x, x) for total in totals]
        return sum(totals[1:], totals[0])

    def product(a: Any, b: Any) -> Any:
        return matmul(a, b, accumulate=plan.unit or plan.accumulator, dtype=plan.result)

    def chains_at(side: int) -> tuple[int, float]:
        x = _ones((side, side), plan.accumulator, device)
        return x.size * _CHAINS * (_LINKS + 2), _seconds(chains, x)

    def product_at(side: int) -> tuple[int, float]:
        types = plan.inputs if plan.unit else plan.rounded
        return side**3, _seconds(product, *(_ones((side, side), x, device) for x in types))

    terms = _TERMS_PER_INSTRUCTION.get(plan.compute)
    return max(_best_rate(product_at), terms * _best_rate(chains_at) if terms else 0)


def _best_rate(run: Callable[[int], tuple[int, float]]) -> float:
    best = 0.0
    for side in (2**power for power in range(8, 14)):
        count, seconds = run(side)
        best = max(best, count / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return best


def _ones(shape: Shape, dtype: DType, device: str) -> Any:
    return asarray(np.ones(math.prod(shape), np.int8), dtype, device=device).reshape(shape)


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    run = partial(jit(function), *arguments)
    run()
    return best_seconds(run, budget=0.1)
