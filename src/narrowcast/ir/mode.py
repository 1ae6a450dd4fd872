"""The math mode: how much freedom the compiler has with rounding and with the order of sums.

A mode includes its precision, so whatever is keyed by the mode is keyed by both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum

from narrowcast.errors import ArgumentError
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, DType, Format, FormatLike, as_format
from narrowcast.formats.format import TF32


class Mode(StrEnum):
    """Each is its own spelling, and so hashes as fast as a string. Every call looks one up."""

    PEDANTIC = "pedantic"
    DEFAULT = "default"
    FAST = "fast"
    FAST_TF32 = "fast:tf32"
    FAST_BF16 = "fast:bf16"
    FAST_F16 = "fast:f16"

    @property
    def is_fast(self) -> bool:
        return self is Mode.FAST or self in _PRECISIONS

    def precision(self, operand: DType, accumulator: DType) -> Format | None:
        """The format to which a product rounds an operand of this type first, if it does."""
        return _PRECISIONS.get(self) if operand == accumulator == FLOAT32 else None


_PLAIN = (Mode.PEDANTIC, Mode.DEFAULT, Mode.FAST)
_PRECISIONS = {Mode.FAST_TF32: TF32, Mode.FAST_BF16: BFLOAT16, Mode.FAST_F16: FLOAT16}

mode_variable = ContextVar("math_mode", default=Mode.DEFAULT)


def current_mode() -> Mode:
    return mode_variable.get()


@contextmanager
def math_mode(mode: str, *, precision: FormatLike | None = None) -> Iterator[None]:
    """Set the math mode of this thread or task.

    In `"pedantic"` mode, reductions and products follow the written order, so their bits are the
    same on every device. In `"default"` mode they keep their accumulator, may use matrix units
    and vendor libraries, which round in their own ways, and are the same from run to run.
    Elementwise operations round once in both. `"fast"` may also keep float32 between fused ones.

    With `precision`, which is tf32, bf16 or f16, `"fast"` rounds the float32 operands of matrix
    products and convolutions to that format. `"fast:tf32"` says the same in one word.
    """
    token = mode_variable.set(_parsed(mode, precision))
    try:
        yield
    finally:
        mode_variable.reset(token)


def _parsed(mode: str, precision: FormatLike | None) -> Mode:
    name, colon, suffix = mode.partition(":") if isinstance(mode, str) else (None, "", "")
    if name not in _PLAIN:
        raise ArgumentError(f"math mode must be one of {', '.join(_PLAIN)}; got {mode!r}")
    if precision is None and not colon:
        return Mode(mode)
    if precision is not None and colon:
        raise ArgumentError(f"expected one precision; got {mode!r} and precision={precision!r}")
    if name != "fast":
        raise ArgumentError(f"expected the math mode 'fast' with a precision; got {name!r}")
    fmt = as_format(suffix if precision is None else precision)
    for found, known in _PRECISIONS.items():
        if fmt == known:
            return found
    raise ArgumentError(f"precision must be one of tf32, bf16, f16; got {fmt}")
