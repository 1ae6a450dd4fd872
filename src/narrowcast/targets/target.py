"""A target is a record of facts about a machine. It holds no code."""

from dataclasses import dataclass
from typing import Literal

from narrowcast.formats import Format


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    """LLVM's feature string. LLVM ends the process on a name that it does not know."""
    vector_bytes: int
    tile_rows: int
    """The height of a product's register tile, which is two vectors wide."""
    interleave: int
    """How many vectors of a long elementwise kernel its registers can hold at once."""
    has_fma: bool
    native_formats: tuple[Format, ...]
    """Formats below float64 that the hardware rounds to with exactly our bits: float32, and those
    that it converts to and from float32. Any other format is rounded by the general methods."""
    control_register: Literal["mxcsr", "fpcr"]
    propagates_nan: bool = True
    """Whether a NaN result is an operand's NaN or the plain quiet one, and never has new bits."""
