"""`quantize` and `BlockArray`: arrays in a block format, inside or outside `jit`."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from narrowcast.api.arrays.creation import asarray
from narrowcast.errors import OperandTypeError
from narrowcast.formats import FormatLike, as_format
from narrowcast.formats.blocks import BlockFormat, as_block_format
from narrowcast.ir import Shape
from narrowcast.ops import blocks
from narrowcast.ops.core import normalize_axis
from narrowcast.trace import Tracer, lift
from narrowcast.trace.operand import implementation, wraps_calls_of
from narrowcast.trace.tree import Record


@dataclass(frozen=True, eq=False, repr=False)
class BlockArray(Record):
    """An array in a block format. Make one with `quantize`."""

    elements: Any
    """In the array's shape. The int8 elements of mxint8 count 64ths."""
    scales: Any
    """One for each block along `axis`."""
    tensor_scale: Any
    """A float32 scalar in nvfp4, and None in the MX formats."""
    format: BlockFormat
    axis: int

    static_fields = ("format", "axis")

    @property
    def shape(self) -> Shape:
        return tuple(self.elements.shape)

    def dequantize(self, dtype: FormatLike = "f32") -> Any:
        """Each element times its scales, rounded once to `dtype`. A NaN scale gives NaN."""
        parts = self.elements, self.scales, self.tensor_scale
        return blocks.dequantize(*parts, fmt=self.format, axis=self.axis, dtype=as_format(dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        """Without this, NumPy would make an array of one object, and fail far from the cause."""
        raise OperandTypeError(f"expected an array; got a {self!r}. Write x.dequantize()")

    def __repr__(self) -> str:
        return f"BlockArray(shape={self.shape}, format={self.format}, axis={self.axis})"


@wraps_calls_of(np.matmul)
def _matmul(function: Any, *operands: Any, **options: Any) -> Any:
    """`x @ blocks`. The decoding is traced even if `blocks` is a constant, so it stays packed."""
    if len(operands) == 2 and isinstance(blocks := operands[1], BlockArray):
        if isinstance(operands[0], Tracer):
            blocks = replace(blocks, elements=lift(blocks.elements))
        operands = operands[0], blocks.dequantize()
    return implementation(function)(*operands, **options)


def quantize(
    x: Any,
    block_format: str | BlockFormat,
    *,
    axis: int = -1,
    scale_rounding: str | None = None,
    rounding: str = "nearest_even",
    seed: Any = None,
) -> BlockArray:
    """`x` in a block format, with blocks along `axis`. The last block may be short.

    The formats are `"mxfp8_e4m3"`, `"mxfp8_e5m2"`, `"mxfp6_e2m3"`, `"mxfp6_e3m2"`, `"mxfp4"`,
    `"mxint8"` and `"nvfp4"`. `scale_rounding="down"` is each format's standard rule, under which a
    block's largest elements may be clamped; `"up"` rounds scales up, so that none is. The default
    is `"down"`, unless the name says otherwise, as `"mxfp4:up"` does. `rounding` and `seed` are for
    the elements, as in `cast`. A block of zeros gets the smallest scale, and one with NaN or Inf
    gets a NaN scale.
    """
    fmt, x = as_block_format(block_format), asarray(x)
    axis = normalize_axis(axis, x.ndim)
    scale_rounding = fmt.scale_rounding if scale_rounding is None else scale_rounding
    elements, scales, *outer = blocks.quantize(x, fmt, axis, scale_rounding, rounding, seed)
    return BlockArray(elements, scales, outer[0] if outer else None, fmt, axis)
