"""What a format makes of the numbers that `narrowcast formats` is given."""

import math
from decimal import Context, Decimal
from fractions import Fraction

import narrowcast as nc
from narrowcast.cli.format_tables import Cells, code_cells, print_table, value_text
from narrowcast.formats import FLOAT64, Format, as_format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.text import parse_number
from narrowcast.trace.values import overflows


def show_rounding(name: str, texts: list[str]) -> None:
    fmt = as_format(name)
    rounded = nc.asarray(texts, fmt)
    rows = []
    for text, value, code in zip(texts, rounded.tolist(), rounded.to_bits().tolist(), strict=True):
        number = parse_number(text)
        loss = _loss(number, value, fmt)
        rows.append(
            (text, value_text(value), *code_cells(code, fmt), *_errors(number, value, loss))
        )
    print_table(("value", name.strip(), "code", "bits", "error", "relative"), rows)


def show_block_rounding(fmt: BlockFormat, texts: list[str]) -> None:
    """The values are one float64 tensor, so neighbours share a scale."""
    blocks = nc.quantize(nc.asarray(texts, FLOAT64, device="reference"), fmt)
    values, scales = blocks.dequantize(FLOAT64).tolist(), blocks.scales.tolist()
    rows = []
    for index, code in enumerate(blocks.elements.to_bits().tolist()):
        text, value = texts[index], values[index]
        bits = (
            code_cells(code, fmt.element)[1] if isinstance(fmt.element, Format) else f"{code:08b}"
        )
        scale = f"{scales[index // fmt.size]:.9g}"
        rows.append((text, f"{value:.9g}", scale, bits, *_errors(parse_number(text), value)))
    print_table(("value", fmt.name, "scale", "bits", "error", "relative"), rows)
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


def _errors(number: Fraction | float, value: float, loss: str = "") -> Cells:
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
