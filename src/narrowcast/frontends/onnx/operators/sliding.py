"""The geometry that convolutions and pools share: where a kernel stands along each spatial axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.frontends.onnx.operators.arguments import Integers
from narrowcast.ops.core import reshaped
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import moveaxis, swapaxes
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

    def sharing(self, padding: int, auto_pad: str) -> Slide:
        """With `padding` split between the ends. Only SAME_UPPER puts an odd element after."""
        before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        return self._replace(before=before, after=padding - before)


def slides_of(
    space: Sequence[int],
    kernel: Sequence[int],
    strides: Integers = (),
    dilations: Integers = (),
    pads: Integers = (),
    auto_pad: str = "NOTSET",
) -> list[Slide]:
    """What a node's attributes say about each axis of `space`."""
    rank = len(space)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * 2 * rank
    if not rank or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(
            f"expected a kernel size, a stride, a dilation and two pads for each axis of {space}; "
            f"got {kernel}, {strides}, {dilations} and {pads}"
        )
    if min(*kernel, *strides, *dilations) < 1:
        raise ArgumentError(
            f"expected a kernel, strides and dilations above 0; "
            f"got {kernel}, {strides} and {dilations}"
        )
    columns = zip(space, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [_padded_automatically(Slide(*column), auto_pad) for column in columns]


def _padded_automatically(slide: Slide, auto_pad: str) -> Slide:
    match auto_pad:
        case "NOTSET" | "":
            return slide
        case "VALID":
            return slide.sharing(0, auto_pad)
        case "SAME_UPPER" | "SAME_LOWER":
            places = -(-slide.length // slide.stride)
            return slide.sharing(max(slide.reach(places) - slide.length, 0), auto_pad)
    raise ArgumentError(
        f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER; got {auto_pad!r}"
    )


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
