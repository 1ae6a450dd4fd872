"""The formats in which weights are stored, as plain data.

A weight is seen as a matrix with a row for each output channel, or for each entry of a table.
Blocks lie along the rows, which is the axis that a product sums.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast.errors import FormatError
from narrowcast.formats.blocks import BLOCK_FORMATS, BlockFormat, find_block_format
from narrowcast.formats.dtypes import Data
from narrowcast.formats.format import FLOAT16, Format
from narrowcast.formats.names import as_format

_INTEGERS = re.compile(r"(u?)int([48])(?::(.*))?")
USUAL_BLOCK = 32


@dataclass(frozen=True, repr=False)
class WeightFormat:
    """A weight is `(code - zero_point) * scale`, and the last two are those of its block."""

    bits: int
    """Of a code."""
    size: int | None
    """Of a block. None is a whole row."""
    has_zero_points: bool = False
    """If so, its codes are unsigned."""
    floats: Format | BlockFormat | None = None
    """What the codes are, unless they are integers. A block format has its own rule for scales."""
    scale: Format = FLOAT16

    @property
    def limits(self) -> tuple[float, float]:
        """The least code and the greatest."""
        if self.floats:
            return -self.floats.max, self.floats.max
        least = 0 if self.has_zero_points else -(2 ** (self.bits - 1))
        return least, least + 2**self.bits - 1

    def block(self, depth: int) -> int:
        """The length of a block, in rows of this length."""
        return min(self.size or depth, depth)

    def bits_each(self, depth: int) -> float:
        """What a weight takes, with its share of its block's scale and zero point."""
        blocks = -(-depth // self.block(depth))
        return self.bits + blocks * (self.scale.bits + self.bits * self.has_zero_points) / depth

    def __repr__(self) -> str:
        if self.floats:
            return str(self.floats)
        return f"{'u' * self.has_zero_points}int{self.bits}:{self.size or 'channel'}"


class PackedWeight(NamedTuple):
    """A matrix in a format. Each code still has a byte to itself."""

    fmt: WeightFormat
    codes: Data
    scales: Data
    """For each row, one for each block."""
    zero_points: Data | None = None
    tensor_scale: Data | None = None


def as_weight_format(like: object) -> WeightFormat:
    """Such as `int4`, `uint4:64`, `int8:channel`, `e4m3fn` or `nvfp4`."""
    if isinstance(like, WeightFormat):
        return like
    if blocks := find_block_format(like):
        bits = round(blocks.bits - blocks.scale.bits / blocks.size)
        return WeightFormat(bits, blocks.size, floats=blocks, scale=blocks.scale)
    if isinstance(like, str) and (match := _INTEGERS.fullmatch(like.strip().lower())):
        return WeightFormat(int(match[2]), _block_size(match[3], like), bool(match[1]))
    try:
        fmt = as_format(like)
    except (FormatError, TypeError):
        fmt = None
    if fmt is None or fmt.bits > 8 or not fmt.signed:
        raise FormatError(
            "expected int4, uint4, int8 or uint8, perhaps with a block size as in int4:64, a "
            f"signed float of up to 8 bits such as e4m3fn, or one of {', '.join(BLOCK_FORMATS)}, "
            f"for the weights; got {like!r}"
        )
    return WeightFormat(fmt.bits, None, floats=fmt)


def is_integer_format(name: str) -> bool:
    return bool(_INTEGERS.fullmatch(name.strip().lower()))


def _block_size(text: str | None, name: str) -> int | None:
    if text is None or text == "channel":
        return None if text else USUAL_BLOCK
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise FormatError(f"expected a block size above 0, or 'channel', after ':'; got {name!r}")
    return int(text)
