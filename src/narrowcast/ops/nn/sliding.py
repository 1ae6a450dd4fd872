"""Where a kernel stands along each spatial axis, and sliding it backwards: transposed convolution.

A front end turns its own words for strides and padding into one `Slide` for each axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.errors import ShapeError
from narrowcast.formats import wide
from narrowcast.ops.core import reshaped
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import moveaxis, swapaxes
from narrowcast.ops.reducing.products import matmul
from narrowcast.ops.reducing.reductions import sum_
from narrowcast.trace import Tracer


class Slide(NamedTuple):
    """A kernel's way along one axis of `length` elements, padded `before` and `after`."""

    length: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def places(self) -> int:
        return (self.before + self.length + self.after - self.span) // self.stride + 1

    def reach(self, places: int) -> int:
        """How many elements, padding included, that many places cover."""
        return (places - 1) * self.stride + self.span

    def transposed(self, spare: int = 0) -> Slide:
        """The slide that has a place for each of this one's elements, and `spare` elements more."""
        return self._replace(length=self.reach(self.length) + spare - self.before - self.after)


def transposed_convolution(x: Tracer, w: Tracer, slides: Sequence[Slide], *, groups: int) -> Tracer:
    """The wide sum, not rounded. `w` is (channels, filters / groups, *kernel).

    The slides run over the output, as `Slide.transposed` gives them. One product gives each input
    place its patch of the output, so no zero is multiplied.
    """
    batch, channels, *places = x.shape
    if groups < 1 or channels != w.shape[0] or channels % groups:
        raise ShapeError(
            f"expected filters for {channels} channels in {groups} groups; got shape {w.shape}"
        )
    filters = reshaped(w, (groups, channels // groups, math.prod(w.shape[1:])))
    columns = reshaped(x, (batch, groups, channels // groups, math.prod(places)))
    patches = matmul(swapaxes(filters, 1, 2), columns, dtype=wide(x.dtype))
    patches = reshaped(patches, (batch, groups * w.shape[1], *w.shape[2:], *places))
    return overlap_add(patches, slides)


def overlap_add(patches: Tracer, slides: Sequence[Slide]) -> Tracer:
    """From (..., *kernel, *places) to (..., *space), adding up the elements that land together."""
    for done, slide in enumerate(slides):
        # The axes that are finished gather at the end, so this one's pair is ever further left.
        place_axis = patches.ndim - len(slides)
        kernel_axis = place_axis - (len(slides) - done)
        line = _overlap_add_along(moveaxis(patches, (kernel_axis, place_axis), (-2, -1)), slide)
        patches = padded(line, [(-slide.before, slide.before + slide.length - line.shape[-1])])
    return patches


def _overlap_add_along(patches: Tracer, slide: Slide) -> Tracer:
    """Cut into pieces one stride long, the kernel's n-th pieces tile a line, n strides along."""
    *batch, kernel, places = patches.shape
    stride, pieces = slide.stride, -(-slide.span // slide.stride)
    spread = padded(patches[..., None, :], [(0, slide.dilation - 1), (0, 0)])
    spread = reshaped(spread, (*batch, kernel * slide.dilation, places))
    spread = padded(spread, [(0, pieces * stride - spread.shape[-2]), (0, 0)])
    lines = swapaxes(reshaped(spread, (*batch, pieces, stride, places)), -1, -2)
    if pieces == 1:
        return reshaped(lines, (*batch, places * stride))
    # Read back with rows one stride shorter, each line starts one stride after the one above.
    length = (places + pieces - 1) * stride
    flat = reshaped(padded(lines, [(0, pieces), (0, 0)]), (*batch, pieces * (length + stride)))
    return sum_(reshaped(flat[..., : pieces * length], (*batch, pieces, length)), -2)
