"""Layers. Each works in float32, or float64 if it must, and rounds once at the end."""

from __future__ import annotations

from narrowcast.errors import ShapeError
from narrowcast.formats import DType, Format
from narrowcast.ir import Trait
from narrowcast.ops.core import Axes, common_float, common_shape, convert, normalize_axes, widen
from narrowcast.ops.elementary import exp, log, log1p, rsqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isfinite
from narrowcast.ops.gradients import stop_gradient
from narrowcast.ops.moving.shapes import along, moveaxis, squeeze, with_rank
from narrowcast.ops.reducing.reductions import max_, mean, sum_
from narrowcast.trace import Tracer, lift, operation


@operation(traits=Trait.EXPONENTIAL | Trait.ABSORBS_MASKS | Trait.CONTINUOUS)
def softmax(x: Tracer, axis: Axes = -1) -> Tracer:
    """`exp(x)`, divided by its sum along `axis`. A row that is all -Inf, or has +Inf, is NaN."""
    fmt = common_float(x)
    wide = convert(x, fmt.wide)
    weights = exp(wide - _peak(wide, axis))
    return convert(weights * (1 / sum_(weights, axis, keepdims=True)), fmt)


@operation(traits=Trait.EXPONENTIAL | Trait.ABSORBS_MASKS | Trait.CONTINUOUS)
def log_softmax(x: Tracer, axis: Axes = -1) -> Tracer:
    """The logarithm of `softmax`, which is finite even where that underflows."""
    fmt = common_float(x)
    wide = convert(x, fmt.wide)
    shifted = wide - _peak(wide, axis)
    # The peak's own 1 stays out of the sum, where it would swallow a log-probability near 0.
    peaks = convert(shifted == 0, fmt.wide)
    rest = sum_(exp(shifted) - peaks, axis, keepdims=True) + (sum_(peaks, axis, keepdims=True) - 1)
    return convert(shifted - log1p(rest), fmt)


@operation(traits=Trait.ABSORBS_MASKS | Trait.CONTINUOUS)
def logsumexp(x: Tracer, axis: Axes = -1, *, keepdims: bool = False) -> Tracer:
    """`log(sum(exp(x)))` along `axis`, without overflow. An empty or all -Inf row gives -Inf."""
    fmt = common_float(x)
    wide = convert(x, fmt.wide)
    peak = _peak(wide, axis)
    shift = where(isfinite(peak), peak, 0)
    result = convert(shift + log(sum_(exp(wide - shift), axis, keepdims=True)), fmt)
    return result if keepdims else squeeze(result, normalize_axes(axis, x.ndim))


def _peak(x: Tracer, axis: Axes) -> Tracer:
    """A shift that keeps `exp` in range. It cancels, so its derivative would only add noise."""
    return max_(stop_gradient(x), axis, keepdims=True, initial=None if x.size else 0)


@operation(traits=Trait.CONTINUOUS)
def layer_norm(
    x: Tracer,
    weight: Tracer | None = None,
    bias: Tracer | None = None,
    *,
    axis: Axes = -1,
    eps: Tracer | float = 1e-5,
) -> Tracer:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over one axis or a tuple of them.

    `weight` and `bias` lie along those axes; with more axes than that, they broadcast as usual.
    `eps` is not rounded to a narrow format.
    """
    fmt = common_float(*(each for each in (x, weight, bias) if each is not None))
    wide = convert(x, fmt.wide)
    centred = wide - mean(wide, axis, keepdims=True)
    return _affine(centred * inverse_rms(centred, axis, eps), weight, bias, axis, fmt)


@operation(traits=Trait.CONTINUOUS)
def rms_norm(
    x: Tracer, weight: Tracer | None = None, *, axis: Axes = -1, eps: Tracer | float = 1e-5
) -> Tracer:
    """`x / sqrt(mean(x**2) + eps) * weight`. The arguments are as in `layer_norm`."""
    fmt = common_float(*(each for each in (x, weight) if each is not None))
    wide = convert(x, fmt.wide)
    return _affine(wide * inverse_rms(wide, axis, eps), weight, None, axis, fmt)


def inverse_rms(wide: Tracer, axis: Axes, eps: Tracer | float) -> Tracer:
    """`1 / sqrt(mean(wide**2) + eps)`, with its axes kept."""
    eps = lift(eps)
    if eps.ndim:
        raise ShapeError(f"expected one number as eps; got shape {eps.shape}")
    return rsqrt(mean(wide * wide, axis, keepdims=True) + convert(eps, wide.dtype))


def _affine(
    wide: Tracer, weight: Tracer | None, bias: Tracer | None, axis: Axes, fmt: Format
) -> Tracer:
    axes = sorted(normalize_axes(axis, wide.ndim))

    def placed(parameter: Tracer) -> Tracer:
        moved = convert(convert(parameter, fmt), fmt.wide)
        if parameter.ndim <= len(axes):
            moved = moveaxis(with_rank(moved, wide.ndim), range(-len(axes), 0), axes)
        if common_shape(moved.shape, wide.shape) != wide.shape:
            raise ShapeError(
                f"expected a weight or bias for axis {axis} of {wide.shape}; got {parameter.shape}"
            )
        return moved

    scaled = wide if weight is None else wide * placed(weight)
    return convert(scaled if bias is None else scaled + placed(bias), fmt)


def with_bias(total: Tracer, bias: Tracer | None, dtype: DType) -> Tracer:
    """A wide result plus a number for each channel, rounded to `dtype`."""
    if bias is None:
        return convert(total, dtype)
    if bias.shape != total.shape[1:2]:
        raise ShapeError(f"expected a bias for {total.shape[1]} channels; got shape {bias.shape}")
    return convert(total + along(widen(bias), 1, total.ndim), dtype)
