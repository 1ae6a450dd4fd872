"""Casts that the user writes. A written cast always happens, and rounds once."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import UINT32, UINT64, Format, FormatLike, as_dtype, kind, widens
from narrowcast.formats.rounding import ROUNDINGS
from narrowcast.ir import Graph, Shape, Trait, subgraphs
from narrowcast.ops.core import bitcast, convert, positions, primitive, require_kind, reshaped
from narrowcast.ops.elementwise.logic import where
from narrowcast.trace import Indices, Tracer, lift, operation
from narrowcast.trace.tracer import tracer_hooks


@operation(np.astype, role="cast")
def astype(x: Tracer, dtype: FormatLike, *, copy: bool = True) -> Tracer:
    return convert(x, as_dtype(dtype))


@operation(role="cast")
def cast(
    x: Tracer,
    fmt: FormatLike,
    *,
    rounding: str = "nearest_even",
    saturate: bool = False,
    seed: Indices | None = None,
) -> Tracer:
    """Round `x` to `fmt`, once.

    `rounding` is `"nearest_even"`, `"nearest_away"`, `"toward_zero"`, `"up"`, `"down"`, `"odd"` or
    `"stochastic"`, whose noise depends only on `seed` and on the element's row-major index.
    Overflow gives Inf, or NaN in a format that has only NaN; with `saturate`, overflow and Inf
    give the largest finite value. NaN stays NaN, or becomes the largest value if there is no NaN.
    """
    if rounding not in ROUNDINGS:
        raise ArgumentError(f"rounding must be one of {', '.join(ROUNDINGS)}; got {rounding!r}")
    if rounding == "stochastic" and seed is None:
        raise ArgumentError("stochastic rounding needs a seed; write seed=0, or any integer")
    dtype = as_dtype(fmt)
    if not isinstance(dtype, Format):
        if rounding not in ("nearest_even", "toward_zero") or (saturate and kind(x.dtype) != "f"):
            raise ArgumentError(
                f"rounding and saturate are for float formats; a cast to {dtype} truncates floats "
                "and wraps integers. Round or clip first"
            )
        return convert(x, dtype)
    draws = [noise(seed, x.shape)] if seed is not None and rounding == "stochastic" else []
    return primitive("cast", x, *draws, dtype=dtype, rounding=rounding, saturate=bool(saturate))


def idle_roundings(graph: Graph) -> Iterator[str]:
    """A warning for each cast that asks for a mode of rounding, and has nothing left to round."""
    for node in graph.nodes:
        if node.op in ("cond", "loop"):
            yield from chain.from_iterable(map(idle_roundings, subgraphs(node)))
        elif node.op == "call" and node["composite"].name == "cast":
            (result,) = node["composite"].body.outputs
            rounding, given = result.attributes.get("rounding"), node.inputs[0].dtype
            if rounding not in (None, "nearest_even") and widens(given, result.dtype):
                yield (
                    f"{node.source}: rounding={rounding!r} has no effect. Expected values that "
                    f"{result.dtype} lacks; got {given}, which is rounded already. Compute them "
                    "wide, as in w.astype('f32') - step, and outside narrow"
                )


def noise(seed: Tracer, shape: Shape) -> Tracer:
    """A uniform uint32 for each element, by its position."""
    return noise_at(seed, reshaped(positions(int(np.prod(shape)), start=1), shape))


def noise_at(seed: Tracer, places: Tracer) -> Tracer:
    """SplitMix64, keyed by the seed, at these places of its stream."""
    require_kind(seed.dtype, "iu")
    if seed.size != 1:
        raise ArgumentError(f"expected one integer as the seed; got shape {seed.shape}")
    counter = convert(places, UINT64)
    # Mixing the seed first keeps the streams of neighbouring seeds from overlapping.
    key = _mix(convert(reshaped(seed, ()), UINT64) + _GOLDEN_GAMMA)
    return convert(_mix(key + counter * _GOLDEN_GAMMA) >> 32, UINT32)


_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def _mix(state: Tracer) -> Tracer:
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@operation(traits=Trait.READS_FORMAT)
def to_bits(x: Tracer) -> Tracer:
    """The codes of `x`. Every NaN has the same one."""
    require_kind(x.dtype, "f")
    assert isinstance(x.dtype, Format)
    codes = bitcast(x, x.dtype.storage)
    return where(x == x, codes, lift(x.dtype.nan_code)) if x.dtype.has_nan else codes


tracer_hooks.to_bits = to_bits
