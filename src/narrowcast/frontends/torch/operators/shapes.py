"""Views and other rearrangements. None of them rounds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from narrowcast.errors import IndexRangeError, UnsupportedError
from narrowcast.frontends.torch.operators.registry import Axes, Number, Sizes, aten
from narrowcast.ops.core import normalize_axes, normalize_axis, positions, reshaped, stretch
from narrowcast.ops.moving import diagonals, rearranging, shapes
from narrowcast.ops.moving.indexing import fitted, take
from narrowcast.ops.moving.joining import unstack
from narrowcast.ops.moving.padding import padded, windows
from narrowcast.ops.reducing.cumulative import cumsum
from narrowcast.ops.reducing.sorting import searchsorted
from narrowcast.trace import Indices, Tracer

_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@aten("alias clone contiguous lift_fresh lift_fresh_copy resolve_conj resolve_neg", role="move")
def same(x: Tracer) -> Tracer:
    return x


@aten("copy", role="move")
def copy(like: Sizes, src: Tracer) -> Tracer:
    return fitted(src, like)


@aten("view _unsafe_view", role="move")
def view(x: Tracer, size: Sizes) -> Tracer:
    return shapes.reshape(x, size)


@aten("reshape", role="move")
def reshape(x: Tracer, shape: Sizes) -> Tracer:
    return shapes.reshape(x, shape)


@aten("view_as reshape_as", role="move")
def reshape_as(x: Tracer, other_shape: Sizes) -> Tracer:
    return reshaped(x, other_shape)


@aten("expand_as", role="move")
def expand_as(x: Tracer, other_shape: Sizes) -> Tracer:
    return stretch(x, other_shape)


@aten("flatten", role="move")
def flatten(x: Tracer, start_dim: int = 0, end_dim: int = -1) -> Tracer:
    shape = x.shape or (1,)
    start, end = normalize_axis(start_dim, len(shape)), normalize_axis(end_dim, len(shape)) + 1
    return reshaped(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


@aten("unflatten", role="move")
def unflatten(x: Tracer, dim: int, sizes: Sizes) -> Tracer:
    axis = normalize_axis(dim, x.ndim)
    return shapes.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@aten("squeeze", role="move")
def squeeze(x: Tracer, dim: Axes = None) -> Tracer:
    axes = normalize_axes(dim, x.ndim) if x.ndim else ()
    return shapes.squeeze(x, tuple(axis for axis in axes if x.shape[axis] == 1))


@aten("unsqueeze", role="move")
def unsqueeze(x: Tracer, dim: int) -> Tracer:
    return shapes.expand_dims(x, dim)


@aten("expand broadcast_to", role="move")
def expand(x: Tracer, size: Sizes) -> Tracer:
    x = shapes.with_rank(x, len(size))
    pairs = zip(x.shape, size, strict=True)
    return stretch(x, tuple(old if new == -1 else new for old, new in pairs))


@aten("broadcast_in_dim", role="move")
def broadcast_in_dim(x: Tracer, shape: Sizes, broadcast_dimensions: Sizes) -> Tracer:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return stretch(reshaped(x, tuple(sizes.get(axis, 1) for axis in range(len(shape)))), shape)


@aten("permute", role="move")
def permute(x: Tracer, dims: Sizes) -> Tracer:
    return shapes.transpose(x, dims)


@aten("transpose", role="move")
def transpose(x: Tracer, dim0: int, dim1: int) -> Tracer:
    return shapes.swapaxes(x, dim0, dim1) if x.ndim else x


@aten("t numpy_T", role="move")
def reverse_axes(x: Tracer) -> Tracer:
    return shapes.transpose(x)


@aten("slice", role="move")
def slice_(
    x: Tracer, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tracer:
    return shapes.cut(x, normalize_axis(dim, x.ndim), start, end, step)


@aten("select", role="move")
def select(x: Tracer, dim: int, index: int) -> Tracer:
    axis = normalize_axis(dim, x.ndim)
    if not -x.shape[axis] <= index < x.shape[axis]:
        raise IndexRangeError(f"index {index} is out of range for a size of {x.shape[axis]}")
    return shapes.squeeze(shapes.cut(x, axis, index, None if index == -1 else index + 1), axis)


@aten("split split_with_sizes unsafe_split", role="move")
def split(
    x: Tracer, split_size: int | Sizes = (), split_sizes: Sizes = (), dim: int = 0
) -> tuple[Tracer, ...]:
    axis = normalize_axis(dim, x.ndim)
    if isinstance(split_size, tuple):
        return shapes.cut_into(x, axis, split_size or split_sizes)
    count = -(-x.shape[axis] // split_size) if x.shape[axis] else 1
    return shapes.cut_into(x, axis, [split_size] * count)


@aten("chunk unsafe_chunk", role="move")
def chunk(x: Tracer, chunks: int, dim: int = 0) -> tuple[Tracer, ...]:
    size = -(-x.shape[dim] // chunks)
    return split(x, size if size else (0,) * chunks, dim=dim)


@aten("unbind", role="move")
def unbind(x: Tracer, dim: int = 0) -> tuple[Tracer, ...]:
    return unstack(x, axis=dim)


@aten("cat concat concatenate", role="move")
def cat(tensors: Sequence[Tracer], dim: int = 0) -> Tracer:
    """An empty vector joins anything."""
    parts = [x for x in tensors if x.shape != (0,)]
    return shapes.concatenate(parts, dim) if parts else tensors[0]


@aten("stack", role="move")
def stack(tensors: Sequence[Tracer], dim: int = 0) -> Tracer:
    return shapes.stack(tensors, dim)


@aten("repeat", role="move")
def repeat(x: Tracer, repeats: Sizes) -> Tracer:
    return rearranging.tile(x, repeats)


@aten("repeat_interleave", role="move")
def repeat_interleave(
    x: Tracer, repeats: Indices | int, dim: int | None = None, output_size: int | None = None
) -> Tracer:
    if not isinstance(repeats, Tracer):
        return rearranging.repeat(x, repeats, dim)
    if output_size is None:
        raise UnsupportedError("expected an output_size beside a tensor of repeats; got none")
    ends = cumsum(stretch(repeats, (x.size if dim is None else x.shape[dim],)))
    return take(x, searchsorted(ends, positions(output_size), "right"), dim)


@aten("flip", role="move")
def flip(x: Tracer, dims: Sizes) -> Tracer:
    return rearranging.flip(x, dims)


@aten("roll", role="move")
def roll(x: Tracer, shifts: Sizes, dims: Sizes = ()) -> Tracer:
    return rearranging.roll(x, shifts, dims or None)


@aten("pad constant_pad_nd", role="move", fills=("value",))
def pad(x: Tracer, pad: Sizes, mode: str = "constant", value: Number | None = None) -> Tracer:
    if mode not in _PADDINGS:
        raise UnsupportedError(f"expected a mode among {', '.join(_PADDINGS)}; got {mode!r}")
    widths = list(itertools.pairwise(pad))[::2]
    return padded(x, widths[::-1], _PADDINGS[mode], 0 if value is None else value)


@aten("tril", role="move")
def tril(x: Tracer, diagonal: int = 0) -> Tracer:
    return diagonals.tril(x, diagonal)


@aten("triu", role="move")
def triu(x: Tracer, diagonal: int = 0) -> Tracer:
    return diagonals.triu(x, diagonal)


@aten("diagonal", role="move")
def diagonal(x: Tracer, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tracer:
    return diagonals.diagonal(x, offset, dim1, dim2)


@aten("unfold", role="move")
def unfold(x: Tracer, dimension: int, size: int, step: int) -> Tracer:
    return windows(x, [size], [step], axes=[normalize_axis(dimension, x.ndim)])
