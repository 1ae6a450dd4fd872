"""Products, attention, norms and losses. Each is one operation, which rounds once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from narrowcast.errors import UnsupportedError
from narrowcast.formats import FLOAT32, FLOAT64, INT64, wide
from narrowcast.frontends.torch.operators.factories import dropped
from narrowcast.frontends.torch.operators.indexing import gather
from narrowcast.frontends.torch.operators.registry import Sizes, aten
from narrowcast.ir import Trait
from narrowcast.ops.core import common_shape, convert, full, positions, reshaped, stretch, widen
from narrowcast.ops.elementary import rsqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.gradients import stop_gradient
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.rearranging import repeat
from narrowcast.ops.moving.shapes import along, expand_dims, squeeze, transpose, with_rank
from narrowcast.ops.nn import attention, channel_norms, layers
from narrowcast.ops.reducing.einsum import contraction
from narrowcast.ops.reducing.products import matmul
from narrowcast.ops.reducing.reductions import mean, sum_
from narrowcast.ops.reducing.statistics import var
from narrowcast.trace import Indices, Tracer

_NO_REDUCTION, _MEAN = 0, 1


def _product(a: Tracer, b: Tracer) -> Tracer:
    return matmul(a, b, dtype=wide(a.dtype))


@aten("matmul linalg_matmul mm bmm mv dot", multiplies=True)
def product(
    x: Tracer,
    other: Tracer | None = None,
    mat2: Tracer | None = None,
    vec: Tracer | None = None,
    tensor: Tracer | None = None,
) -> Tracer:
    return _product(x, next(each for each in (other, mat2, vec, tensor) if each is not None))


@aten("linear", multiplies=True)
def linear(x: Tracer, weight: Tracer, bias: Tracer | None = None) -> Tracer:
    total = _product(x, transpose(weight))
    return total if bias is None else total + widen(bias)


@aten("addmm", multiplies=True)
def addmm(x: Tracer, mat1: Tracer, mat2: Tracer, beta: float = 1, alpha: float = 1) -> Tracer:
    total = _product(mat1, mat2)
    total = total if alpha == 1 else total * alpha
    return total if beta == 0 else total + (widen(x) if beta == 1 else widen(x) * beta)


@aten("baddbmm", multiplies=True)
def baddbmm(x: Tracer, batch1: Tracer, batch2: Tracer, beta: float = 1, alpha: float = 1) -> Tracer:
    return addmm(x, batch1, batch2, beta, alpha)


@aten("einsum", multiplies=True)
def einsum(equation: str, tensors: Sequence[Tracer], path: Sizes | None = None) -> Tracer:
    """Unlike NumPy's, it sums over an ellipsis that the result leaves out."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    is_summed = arrow and "..." in terms and "..." not in result
    equation = f"{terms}->...{result}" if is_summed else equation
    total: Tracer = contraction(tensors, equation, False, wide(tensors[0].dtype))
    return sum_(total, tuple(range(total.ndim - len(result)))) if is_summed else total


@aten("bilinear", multiplies=True)
def bilinear(input1: Tracer, input2: Tracer, weight: Tracer, bias: Tracer | None = None) -> Tracer:
    total = einsum("...i,oij,...j->...o", [input1, weight, input2])
    return total if bias is None else total + widen(bias)


@aten("_grouped_mm grouped_mm_fallback", multiplies=True)
def grouped_product(
    x: Tracer, offs: Indices, mat2: Tracer | None = None, weight: Tracer | None = None
) -> Tracer:
    """Each run of rows times a matrix of its own. Every row meets every matrix, and one counts."""
    matrices = weight if mat2 is None else mat2
    if matrices is None or (x.ndim, matrices.ndim) != (2, 3):
        raise UnsupportedError("expected rows and a stack of matrices in a grouped product")
    groups = sum_(along(positions(x.shape[0]), 0, 2) >= convert(offs, INT64), 1)
    is_own = along(groups, 1, 3) == along(positions(matrices.shape[0]), 0, 3)
    return sum_(where(is_own, _product(where(is_own, x, 0), matrices), 0), 0)


@aten("scaled_dot_product_attention", multiplies=True, traits=Trait.ABSORBS_MASKS)
def attend(
    query: Tracer,
    key: Tracer,
    value: Tracer,
    attn_mask: Tracer | Indices | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    seed: Indices | None = None,
) -> Tracer:
    """The scores stay in float32, as they do in each of PyTorch's kernels."""
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (with_rank(x, max(rank, 4)) for x in (query, key, value))
    batch = common_shape(*(x.shape[:-3] for x in (query, key, value)))
    heads = max(query.shape[-3], key.shape[-3])

    def batched(x: Tracer, count: int) -> Tracer:
        shape = (count, *x.shape[-2:])
        return reshaped(stretch(x, (*batch, *shape)), (math.prod(batch), *shape))

    bias = None
    if attn_mask is not None:
        bias = with_rank(attention.as_bias(attn_mask, query.dtype), query.ndim)
        bias = bias if bias.ndim == 4 else batched(bias, bias.shape[-3])
    if is_causal:
        visible = along(positions(query.shape[-2]), 0, 2) >= positions(key.shape[-2])
        bias = attention.hiding(bias, visible, query.dtype)
    shared = max(key.shape[-3], value.shape[-3])
    query, key, value = batched(query, heads), batched(key, shared), batched(value, shared)
    attended = attention.attend(query, key, value, bias, scale=scale)
    output = attended.output
    if seed is not None:
        weights = dropped(attended.weights, dropout_p, seed)
        output = _product(weights, repeat(widen(value), heads // shared, 1))
    return reshaped(output, (*batch, *output.shape[1:])[-rank:])


def _last(shape: Sizes) -> Sizes:
    return tuple(range(-len(shape), 0))


@aten("layer_norm")
def layer_norm(
    x: Tracer,
    normalized_shape: Sizes,
    weight: Tracer | None = None,
    bias: Tracer | None = None,
    eps: float = 1e-5,
) -> Tracer:
    return layers.layer_norm(x, weight, bias, axis=_last(normalized_shape), eps=eps)


@aten("rms_norm")
def rms_norm(
    x: Tracer, normalized_shape: Sizes, weight: Tracer | None = None, eps: float | None = None
) -> Tracer:
    own = 2.0 ** -(FLOAT64 if x.dtype == FLOAT64 else FLOAT32).mantissa_bits
    return layers.rms_norm(x, weight, axis=_last(normalized_shape), eps=own if eps is None else eps)


def _affine(x: Tracer, weight: Tracer | None, bias: Tracer | None) -> tuple[Tracer, Tracer]:
    return (
        full(x.shape[1:2], 1, x.dtype) if weight is None else weight,
        full(x.shape[1:2], 0, x.dtype) if bias is None else bias,
    )


@aten("group_norm")
def group_norm(
    x: Tracer,
    num_groups: int,
    weight: Tracer | None = None,
    bias: Tracer | None = None,
    eps: float = 1e-5,
) -> Tracer:
    return channel_norms.group_norm(x, num_groups, *_affine(x, weight, bias), eps=eps)


def _running(old: Tracer | None, new: Tracer, momentum: float) -> list[Tracer]:
    return [] if old is None else [stop_gradient(old * (1 - momentum) + new * momentum)]


@aten("batch_norm", updates=("running_mean", "running_var"))
def batch_norm(
    x: Tracer,
    weight: Tracer | None,
    bias: Tracer | None,
    running_mean: Tracer | None,
    running_var: Tracer | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tracer, ...]:
    affine = _affine(x, weight, bias)
    if not training and running_mean is not None and running_var is not None:
        return (channel_norms.batch_norm(x, running_mean, running_var, *affine, eps=eps),)
    (centre, spread), count = channel_norms.batch_statistics(x), x.size // x.shape[1]
    return (
        channel_norms.batch_norm(x, centre, spread, *affine, eps=eps),
        *_running(running_mean, centre, momentum),
        *_running(running_var, spread * count / (count - 1), momentum),
    )


@aten("instance_norm", updates=("running_mean", "running_var"))
def instance_norm(
    x: Tracer,
    weight: Tracer | None,
    bias: Tracer | None,
    running_mean: Tracer | None,
    running_var: Tracer | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> tuple[Tracer, ...]:
    if not use_input_stats:
        return batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps)
    space = tuple(range(2, x.ndim))
    centre, spread = mean(x, space, keepdims=True), var(x, space, keepdims=True)
    scale, shift = (along(each, 1, x.ndim) for each in _affine(x, weight, bias))
    return (
        (x - centre) * rsqrt(spread + eps) * scale + shift,
        *_running(running_mean, mean(x, (0, *space)), momentum),
        *_running(running_var, mean(var(x, space, ddof=1), 0), momentum),
    )


@aten("nll_loss nll_loss_nd nll_loss2d")
def negative_log_likelihood(
    x: Tracer,
    target: Indices,
    weight: Tracer | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Tracer:
    axis, counts = min(x.ndim - 1, 1), target != ignore_index
    classes = where(counts, target, 0)
    weight = full((x.shape[axis],), 1, x.dtype) if weight is None else weight
    shares = where(counts, take(weight, classes), 0)
    losses = where(counts, -squeeze(gather(x, axis, expand_dims(classes, axis)), axis), 0) * shares
    if label_smoothing:
        even = where(counts, -mean(x * along(weight, axis, x.ndim), axis), 0)
        losses = losses * (1 - label_smoothing) + even * label_smoothing
    if reduction == _NO_REDUCTION:
        return convert(losses, x.dtype)
    return sum_(losses) / sum_(shares) if reduction == _MEAN else sum_(losses)


@aten("cross_entropy_loss", traits=Trait.ABSORBS_MASKS)
def cross_entropy(
    x: Tracer,
    target: Tracer | Indices,
    weight: Tracer | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Tracer:
    axis = min(x.ndim - 1, 1)
    logarithms = layers.log_softmax(x, axis)
    if target.shape != x.shape:
        options = weight, reduction, ignore_index, label_smoothing
        return negative_log_likelihood(logarithms, target, *options)
    shares = target * (1 - label_smoothing) + label_smoothing / x.shape[axis]
    shares = shares if weight is None else shares * along(weight, axis, x.ndim)
    losses: Tracer = -sum_(logarithms * shares, axis)
    return losses if reduction == _NO_REDUCTION else (mean if reduction == _MEAN else sum_)(losses)
