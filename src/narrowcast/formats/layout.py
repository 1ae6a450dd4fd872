"""Arrays as text, in NumPy's layout. Only the elements that are shown get decoded."""

import math
import re
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats.dtypes import Data, DType
from narrowcast.formats.format import Format
from narrowcast.formats.rounding import decode
from narrowcast.formats.text import number_text, positional, reliable_digits, shortest


def array_text(
    data: Data, dtype: DType, spec: str = "", separator: str = " ", prefix: str = ""
) -> str:
    """Stored values as text. A format `spec` applies to each; without one, they are shortest."""
    if not (spec or isinstance(dtype, Format)):
        return np.array2string(decode(data, dtype), separator=separator, prefix=prefix)
    codes = np.unique(_shown(data))
    values = decode(codes, dtype).tolist()
    if spec:
        texts = [_formatted(value, dtype, spec) for value in values]
    else:
        assert isinstance(dtype, Format)
        texts = _column(values, dtype)
    width = max(map(len, texts), default=0)
    text_of = {code: text.rjust(width) for code, text in zip(codes.tolist(), texts, strict=True)}
    formatter: Any = {"all": text_of.__getitem__}
    return np.array2string(data, separator=separator, prefix=prefix, formatter=formatter)


def scalar_text(value: Any, dtype: DType) -> str:
    return number_text(value, dtype) if isinstance(dtype, Format) else str(value)


def _shown(data: Data) -> Data:
    """The elements that NumPy does not summarise as `...`."""
    options = np.get_printoptions()
    if data.size <= options["threshold"] or not data.ndim:
        return data
    edge = options["edgeitems"]
    # NumPy shows an axis's last element even when it is asked for no edge at all.
    kept = [np.r_[:edge, n - max(edge, 1) : n] if n > 2 * edge else np.r_[:n] for n in data.shape]
    return data[np.ix_(*kept)]


def _formatted(value: Any, dtype: DType, spec: str) -> str:
    only_pads = re.fullmatch(r"(.?[<>=^])?[-+ ]?z?#?[0-9]*[,_]?", spec, re.DOTALL)
    if only_pads and isinstance(dtype, Format):
        value = float(number_text(value, dtype))
    try:
        return format(value, spec)
    except ValueError as error:
        raise ArgumentError(f"expected a format spec for {dtype}; got {spec!r}: {error}") from None


def _column(values: list[float], fmt: Format) -> list[str]:
    """The values in one notation, with their points aligned once they are right-justified."""
    options = np.get_printoptions()
    if (options["precision"], options["floatmode"]) not in [(8, "maxprec"), (8, "unique")]:
        return _with_chosen_precision(values)
    finite = {abs(value): shortest(value, fmt) for value in values if math.isfinite(value)}
    smallest = min(filter(None, finite), default=1.0)
    largest = max(finite, default=0.0)
    spread_out = not options["suppress"] and (smallest < 1e-4 or largest / smallest > 1000)
    if spread_out or largest >= 10 ** min(8, reliable_digits(fmt)):
        places = max(len(digits) for digits, _ in finite.values()) - 1
        width = max(3, *(len(f"{exponent:+}") for _, exponent in finite.values()))
        texts = {
            magnitude: f"{digits[0]}.{digits[1:]:0<{places}}e{exponent:+0{width}}"
            for magnitude, (digits, exponent) in finite.items()
        }
    else:
        parts = {magnitude: positional(*decimal) for magnitude, decimal in finite.items()}
        places = max((len(fraction) for _, fraction in parts.values()), default=0)
        texts = {key: f"{whole}.{fraction:<{places}}" for key, (whole, fraction) in parts.items()}
    plus = str(options["sign"]).strip("-")
    return [
        plus.strip() + options["nanstr"]
        if math.isnan(value)
        else ("-" if math.copysign(1, value) < 0 else plus)
        + texts.get(abs(value), options["infstr"])
        for value in values
    ]


def _with_chosen_precision(values: list[float]) -> list[str]:
    """After `np.set_printoptions(precision=...)`, NumPy rounds the exact values as it was told."""
    text = np.array2string(np.array(values), 2**62, separator="|", threshold=len(values))
    return text[1:-1].split("|") if values else []
