"""`narrow`: the same function or model, with every operation rounded to a format."""

from collections.abc import Iterable
from typing import Any

from narrowcast.api.program import program_of
from narrowcast.errors import ArgumentError, FormatError, OperandTypeError
from narrowcast.formats import FLOAT32, Format, FormatLike, as_format
from narrowcast.formats.blocks import BLOCK_FORMATS, BlockFormat, find_block_format
from narrowcast.formats.units import AccumulatorLike, MatrixUnit, find_unit
from narrowcast.formats.weights import as_weight_format, is_integer_format
from narrowcast.transforms.precision.narrowing import Narrowing


def narrow(
    f_or_model: Any,
    fmt: FormatLike | None = None,
    *,
    keep: str | Iterable[str] = (),
    weights: FormatLike | None = None,
    operands: FormatLike | None = None,
    accumulate: AccumulatorLike | None = None,
    saturate: bool = False,
    autocast: bool = False,
) -> Any:
    """The same program in `fmt`. Its inputs and outputs keep their types.

    Each NumPy call or ONNX node has its float operands cast to `fmt`, and its results rounded
    once. Moving data never rounds. Constants are folded wide, then rounded, and clamped if they
    would overflow. Floats that only feed sizes stay wide.

    `keep` lists what stays wide: operator types, or globs over node names or `file:line`.
    `operands` is an 8-bit or block format, to which the operands of matrix products and
    convolutions are scaled and rounded; `"mxfp4:up"` rounds a block's scale up. `accumulate` is the
    format in which sums and products add up, or a `MatrixUnit` or its name, such as "h100", for the
    products. With `saturate`, a result that overflows becomes the largest finite value. A block
    format as `fmt` stands for float32 with those operands.

    `weights` is the format in which the weights of products and the tables of lookups are stored,
    such as "int4", "uint4:64", "int8:channel", "e4m3fn" or "nvfp4". It needs no `fmt`.

    A `torch.nn.Module` rounds where `module.to(dtype)` would, or with `autocast` where CUDA's
    autocast would. The result is a module that shares its parameters, and can be trained.
    """
    narrowing = narrowing_of(fmt, keep, accumulate, saturate, operands, autocast, weights)
    return program_of(f_or_model).typed_for(narrowing).narrowed(narrowing).original


def narrowing_of(
    fmt: FormatLike | None,
    keep: str | Iterable[str],
    accumulate: AccumulatorLike | None,
    saturate: bool,
    operands: FormatLike | None = None,
    autocast: bool = False,
    weights: FormatLike | None = None,
) -> Narrowing:
    if fmt is None:
        if weights is None:
            raise ArgumentError("expected a format, or one for the weights; got neither")
        fmt = FLOAT32
    if isinstance(fmt, str) and is_integer_format(fmt):
        raise FormatError(
            f"expected a float format to compute in; got {fmt}, which only stores weights. "
            f"Pass it as weights={fmt!r} or --weights {fmt}"
        )
    if find_block_format(fmt):
        if operands is not None:
            raise ArgumentError(f"expected a float format beside operands={operands!r}; got {fmt}")
        fmt, operands = FLOAT32, fmt
    patterns = (keep,) if isinstance(keep, str) else tuple(keep)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise OperandTypeError(f"expected operator types or name patterns to keep; got {keep!r}")
    fmt, factors = as_format(fmt), _operand_format(operands)
    return Narrowing(
        fmt,
        patterns,
        _accumulator(accumulate, factors or fmt),
        bool(saturate),
        factors,
        autocast=bool(autocast),
        weights=None if weights is None else as_weight_format(weights),
    )


def _accumulator(
    accumulate: AccumulatorLike | None, factors: Format | BlockFormat
) -> Format | MatrixUnit | None:
    unit = find_unit(accumulate)
    if unit is None:
        return None if accumulate is None else as_format(accumulate)
    if isinstance(factors, BlockFormat):
        raise FormatError(
            f"expected operands with one scale each for {unit}, such as e4m3fn; got {factors}. "
            "How cards add scaled blocks is not described"
        )
    unit.operand_format(factors)
    return unit


def _operand_format(name: FormatLike | None) -> Format | BlockFormat | None:
    if name is None:
        return None
    if blocks := find_block_format(name):
        return blocks
    fmt = as_format(name)
    if fmt.bits > 8 or not fmt.signed:
        raise ArgumentError(
            "expected a signed format of up to 8 bits, or one of "
            f"{', '.join(BLOCK_FORMATS)}, for the operands; got {fmt}"
        )
    return fmt
