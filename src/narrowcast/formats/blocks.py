"""Block formats as plain data: small elements that share a scale with their neighbours."""

from dataclasses import dataclass, replace

import numpy as np

from narrowcast.errors import FormatError
from narrowcast.formats.dtypes import DType
from narrowcast.formats.format import FLOAT32, Format
from narrowcast.formats.names import as_format


@dataclass(frozen=True, repr=False)
class BlockFormat:
    """A value is `element * unit * scale * tensor_scale`, and `size` neighbours share a scale."""

    name: str
    element: DType
    scale: Format = as_format("e8m0fnu")  # noqa: RUF009 (a Format is immutable)
    size: int = 32
    tensor_scale: Format | None = None
    """The format of a second scale, which the whole tensor shares."""
    unit: float = 1.0
    """What an element of 1 stands for. Integer elements are fixed-point numbers."""
    scale_rounding: str = "down"
    """How values enter it: "down" is the format's standard rule, and "up" clamps no element."""

    @property
    def max(self) -> float:
        """The largest value under a scale of 1."""
        if isinstance(self.element, Format):
            return self.element.max * self.unit
        return np.iinfo(self.element).max * self.unit

    @property
    def bits(self) -> float:
        """The bits that a value takes, with its share of the block's scale."""
        element = self.element
        own = element.bits if isinstance(element, Format) else 8 * element.itemsize
        return own + self.scale.bits / self.size

    def __repr__(self) -> str:
        return self.name


BLOCK_FORMATS = {
    fmt.name: fmt
    for fmt in [
        BlockFormat("mxfp8_e4m3", as_format("e4m3fn")),
        BlockFormat("mxfp8_e5m2", as_format("e5m2")),
        BlockFormat("mxfp6_e2m3", as_format("e2m3fn")),
        BlockFormat("mxfp6_e3m2", as_format("e3m2fn")),
        BlockFormat("mxfp4", as_format("e2m1fn")),
        BlockFormat("mxint8", np.dtype(np.int8), unit=2.0**-6),
        BlockFormat("nvfp4", as_format("e2m1fn"), as_format("e4m3fn"), 16, FLOAT32),
    ]
}


def find_block_format(like: object) -> BlockFormat | None:
    """The block format that `like` is or names, if there is one. `mxfp4:up` rounds scales up."""
    if not isinstance(like, str):
        return like if isinstance(like, BlockFormat) else None
    name, colon, rounding = like.strip().lower().partition(":")
    fmt = BLOCK_FORMATS.get(name)
    if fmt is None or not colon or rounding == "down":
        return fmt
    if rounding != "up":
        raise FormatError(f"expected {name}:up or {name}:down, to round its scales; got {like!r}")
    return replace(fmt, name=f"{name}:up", scale_rounding=rounding)


def as_block_format(like: object) -> BlockFormat:
    if fmt := find_block_format(like):
        return fmt
    raise FormatError(
        f"expected a block format, one of {', '.join(BLOCK_FORMATS)}; got {like!r}. "
        "For a format without scales, write nc.cast"
    )
