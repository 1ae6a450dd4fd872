"""`narrowcast formats`: what each format holds, and what it makes of given numbers."""

import math
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from typing import Annotated

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import narrowcast as nc
from narrowcast.formats import FLOAT64, Format, as_format
from narrowcast.formats.blocks import BLOCK_FORMATS, BlockFormat, find_block_format
from narrowcast.formats.format import FORMAT_OF_DTYPE, TF32
from narrowcast.formats.rounding import decode
from narrowcast.formats.text import number_text, parse_number
from narrowcast.support.text import printable
from narrowcast.trace.values import overflows

_Cells = Sequence[str]

_SHORT_NAMES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_AMBIGUOUS_WHEN_SHORT = ("float8_e4m3",)


def formats(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Such as bf16, e5m4 or mxfp4.")
    ] = None,
    values: Annotated[
        list[str] | None, typer.Argument(metavar="[VALUE]...", help="Decimal numbers to round.")
    ] = None,
) -> None:
    """List the formats, describe one, or show how it rounds values."""
    block = find_block_format(name)
    if name is None:
        _list_formats()
    elif block and values:
        _show_block_rounding(block, values)
    elif block:
        _describe_block(block)
    elif values:
        _show_rounding(name, values)
    else:
        _describe(as_format(name))


def _list_formats() -> None:
    named = sorted([*FORMAT_OF_DTYPE.values(), TF32], key=lambda fmt: -fmt.bits)
    rows = [
        (
            _name(fmt),
            str(fmt.bits),
            f"e{fmt.exponent_bits}m{fmt.mantissa_bits}",
            f"{fmt.max:.6g}",
            f"{fmt.smallest_normal:.3g}",
            f"{fmt.smallest_positive:.3g}",
            " ".join(word for word, present in _specials(fmt).items() if present),
        )
        for fmt in named
    ]
    _print_table(("format", "bits", "layout", "largest", "normal", "smallest", "has"), rows)
    print("\nAny IEEE-style eXmY (e5m4) or P3109 name (binary8p4se) works too.\n")
    blocks = [
        (fmt.name, f"{fmt.bits:g}", _element_name(fmt), str(fmt.size), _scale_names(fmt))
        for fmt in BLOCK_FORMATS.values()
    ]
    _print_table(("block format", "bits", "element", "block", "scale"), blocks)


def _describe(fmt: Format) -> None:
    sign = "1 sign" if fmt.signed else "no sign"
    print(
        f"{fmt}: {fmt.bits} bits ({sign}, {fmt.exponent_bits} exponent, "
        f"{fmt.mantissa_bits} mantissa), bias {fmt.bias}"
    )
    print(f"eps is {2.0**-fmt.mantissa_bits!r}; overflow gives {_value_text(fmt.overflow)}")
    if lacks := [word for word, present in _specials(fmt).items() if not present]:
        print(f"it has no {', no '.join(lacks)}")
    lowest_normal = fmt.zero << fmt.mantissa_bits
    has_subnormals = fmt.subnormals and fmt.mantissa_bits > 0
    has_one = fmt.min_exponent <= 0 <= fmt.max_exponent
    codes = {
        "zero": 0 if fmt.zero else None,
        "negative zero": 1 << fmt.magnitude_bits if fmt.has_negative_zero else None,
        "smallest subnormal": 1 if has_subnormals else None,
        "largest subnormal": lowest_normal - 1 if has_subnormals else None,
        "smallest normal": lowest_normal,
        "one": fmt.bias << fmt.mantissa_bits if has_one else None,
        "largest": fmt.max_code,
        "Inf": fmt.inf_code,
        "NaN": fmt.nan_code,
    }
    rows = [
        (
            label,
            _value_text(decode(np.array(code, fmt.storage), fmt).item()),
            *_code_cells(code, fmt),
        )
        for label, code in codes.items()
        if code is not None
    ]
    print()
    _print_table(("", "value", "code", "bits"), rows)


def _describe_block(fmt: BlockFormat) -> None:
    print(f"{fmt}: blocks of {fmt.size} values, {fmt.bits:g} bits a value")
    print(f"element: {_element_name(fmt)}, up to {_value_text(fmt.max)}")
    print(f"scale: {_scale_names(fmt)}")
    print("a block of zeros gets the smallest scale, and one with NaN or Inf a NaN scale")
    for part in (fmt.element, fmt.scale):
        if isinstance(part, Format):
            print()
            _describe(part)


def _specials(fmt: Format) -> dict[str, bool]:
    return {"Inf": fmt.has_inf, "NaN": fmt.has_nan, "-0": fmt.has_negative_zero}


def _name(fmt: Format) -> str:
    if fmt.dtype is None or fmt.name in _AMBIGUOUS_WHEN_SHORT:
        return fmt.name
    return _SHORT_NAMES.get(fmt.name, fmt.name.rpartition("_")[2])


def _element_name(fmt: BlockFormat) -> str:
    return _name(fmt.element) if isinstance(fmt.element, Format) else f"int8 / {1 / fmt.unit:g}"


def _scale_names(fmt: BlockFormat) -> str:
    outer = f", under one {_name(fmt.tensor_scale)}" if fmt.tensor_scale else ""
    return _name(fmt.scale) + outer


def _show_rounding(name: str, texts: list[str]) -> None:
    fmt = as_format(name)
    rounded = nc.asarray(texts, fmt)
    rows = []
    for text, value, code in zip(texts, rounded.tolist(), rounded.to_bits().tolist(), strict=True):
        number = parse_number(text)
        loss = _loss(number, value, fmt)
        rows.append(
            (text, _value_text(value), *_code_cells(code, fmt), *_errors(number, value, loss))
        )
    _print_table(("value", name.strip(), "code", "bits", "error", "relative"), rows)


def _show_block_rounding(fmt: BlockFormat, texts: list[str]) -> None:
    """The values are one float64 tensor, so neighbours share a scale."""
    blocks = nc.quantize(nc.asarray(texts, FLOAT64, device="reference"), fmt)
    values, scales = blocks.dequantize(FLOAT64).tolist(), blocks.scales.tolist()
    rows = []
    for index, code in enumerate(blocks.elements.to_bits().tolist()):
        text, value = texts[index], values[index]
        bits = (
            _code_cells(code, fmt.element)[1] if isinstance(fmt.element, Format) else f"{code:08b}"
        )
        scale = f"{scales[index // fmt.size]:.9g}"
        rows.append((text, f"{value:.9g}", scale, bits, *_errors(parse_number(text), value)))
    _print_table(("value", fmt.name, "scale", "bits", "error", "relative"), rows)
    if fmt.tensor_scale:
        print(f"\nthe tensor's scale is {blocks.tensor_scale}")


def _loss(number: Fraction | float, value: float, fmt: Format) -> str:
    """What befell a number that is outside the format's range."""
    if number < 0 and not fmt.signed:
        return "negative"
    magnitude = -number if number < 0 else number
    if magnitude > FLOAT64.max:
        return "" if abs(value) in (magnitude, FLOAT64.max) else "overflow"
    if overflows(float(magnitude), fmt):
        return "overflow"
    return "underflow" if 0 < 2 * magnitude <= fmt.smallest_positive else ""


def _errors(number: Fraction | float, value: float, loss: str = "") -> _Cells:
    """The rounded value minus the number, and that relative to the number."""
    if number == value or (number != number and math.isnan(value)):
        return "exact", ""
    if loss or isinstance(number, float) or not math.isfinite(value):
        return loss or "not held", ""
    if value == 0:
        return "underflow", ""
    error = Fraction(value) - number
    return _three_digits(error, "+"), _three_digits(abs(error / number))


def _three_digits(number: Fraction, sign: str = "") -> str:
    """An error may be far below the range of a float."""
    rounded = Context(prec=3).divide(Decimal(number.numerator), Decimal(number.denominator))
    return f"{float(rounded):{sign}.3g}" if 1e-300 < abs(number) < 1e300 else f"{rounded:{sign}e}"


def _print_table(headers: _Cells, rows: Iterable[_Cells]) -> None:
    columns = [Column(Text(header), overflow="fold") for header in headers]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # A file or a pipe has no width to fit, and a folded number cannot be searched for.
    Console(width=None if Console().is_terminal else 2**16).print(table)


def _value_text(value: float) -> str:
    """With all the digits that float64 needs: a narrow format's shortest text would hide them."""
    return number_text(value, FLOAT64).removesuffix(".0")


def _code_cells(code: int, fmt: Format) -> _Cells:
    bits = f"{code:0{fmt.bits}b}"
    split = fmt.signed + fmt.exponent_bits
    fields = bits[: fmt.signed], bits[fmt.signed : split], bits[split:]
    return f"0x{code:0{-(-fmt.bits // 4)}x}", " ".join(filter(None, fields))
