"""A float format as plain data.

Everything that narrowcast does with a format is derived from the seven fields of `Format`.
Invariant: every value of every `Format` is a float64 value.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.errors import FormatError, UnsupportedError
from narrowcast.formats.numpy_types import ByDType, dtype_named, hash_of_dtype
from narrowcast.support.float_mode import in_default_mode

SPECIALS = ("ieee", "fn", "fnuz", "finite", "p3109_extended", "p3109_finite")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Format:
    """A binary floating-point format.

    `specials` says which codes are not numbers:

    - `"ieee"`: the top exponent holds Inf and the NaNs.
    - `"fn"`: no Inf; the top code is NaN.
    - `"fnuz"`: no Inf; the code for -0 is NaN.
    - `"finite"`: no Inf and no NaN.
    - `"p3109_extended"`, `"p3109_finite"`: one zero and one NaN, with and without Inf.

    The default bias is 2**(exponent_bits - 1) for fnuz and P3109, and one less for the others.
    With `subnormals=False`, a result that rounds to a subnormal becomes zero. With `zero=False`,
    as in e8m0, the lowest code is the smallest power of two.
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    signed: bool
    specials: str
    subnormals: bool
    zero: bool

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        bias: int | None = None,
        signed: bool = True,
        specials: str = "ieee",
        subnormals: bool = True,
        zero: bool = True,
    ) -> None:
        exponent_bits = _whole_number("exponent_bits", exponent_bits, 1, 11)
        if specials not in SPECIALS:
            raise FormatError(f"specials must be one of {', '.join(SPECIALS)}; got {specials!r}")
        if bias is None:
            bias = 2 ** (exponent_bits - 1) - (specials in ("ieee", "fn", "finite"))
        vars(self).update(
            exponent_bits=exponent_bits,
            mantissa_bits=_whole_number("mantissa_bits", mantissa_bits, 0, 52),
            bias=_whole_number("bias", bias, -1023, 1075),
            signed=bool(signed),
            specials=specials,
            subnormals=bool(subnormals and zero),
            zero=bool(zero),
        )
        self._check_possible()

    def _check_possible(self) -> None:
        if self.specials == "ieee" and self.mantissa_bits == 0:
            problem = 'it has no mantissa bit to tell NaN from Inf; add one, or use specials="fn"'
        elif self.specials == "fnuz" and not self.signed:
            problem = 'an unsigned format has no -0 to spend on NaN; use specials="fn"'
        elif not self.zero and (self.signed or self.mantissa_bits):
            problem = "zero=False is for powers of two; use mantissa_bits=0 and signed=False"
        elif not self.zero and max(self.bias, self.max_exponent) > 511:
            problem = "without a zero, its products must stay in float64; use fewer exponent bits"
        elif self.max_code < self.zero << self.mantissa_bits:
            problem = "it has no normal number; add an exponent bit"
        elif self.max_exponent > 1023:
            problem = (
                f"it reaches 2**{self.max_exponent}, past float64; "
                f"use fewer exponent bits, or a bias of {self.bias + self.max_exponent - 1023}"
            )
        elif self.quantum_exponent < -1074:
            problem = (
                f"its step of 2**{self.quantum_exponent} is finer than float64's; "
                f"use fewer mantissa bits, or a bias of {self.bias + self.quantum_exponent + 1074}"
            )
        else:
            return
        raise FormatError(f"{self._constructor()} is impossible: {problem}")

    # Layout. A code is a sign bit, if there is one, above a magnitude.

    @cached_property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @cached_property
    def bits(self) -> int:
        return self.signed + self.magnitude_bits

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """The smallest unsigned integer type that holds a code."""
        return next(np.dtype(f"uint{size}") for size in (8, 16, 32, 64) if size >= self.bits)

    @cached_property
    def inf_code(self) -> int | None:
        """The code of +Inf, if there is one."""
        has_inf = self.specials in ("ieee", "p3109_extended")
        return self.max_code + 1 if has_inf else None

    @cached_property
    def nan_code(self) -> int | None:
        """The code that narrowcast writes for NaN, if there is one."""
        if self.specials == "finite":
            return None
        if self.specials == "ieee":
            return self.max_code + 1 + (1 << self.mantissa_bits - 1)
        return (1 << self.magnitude_bits) - (not self._nan_is_negative_zero)

    @cached_property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        if self.specials == "ieee":
            reserved = 1 << self.mantissa_bits
        else:
            nan_on_top = self.specials != "finite" and not self._nan_is_negative_zero
            reserved = nan_on_top + (self.specials == "p3109_extended")
        return (1 << self.magnitude_bits) - 1 - reserved

    @property
    def _nan_is_negative_zero(self) -> bool:
        return self.signed and self.specials not in ("ieee", "fn", "finite")

    # Values.

    @property
    def has_inf(self) -> bool:
        return self.inf_code is not None

    @property
    def has_nan(self) -> bool:
        return self.nan_code is not None

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and not self._nan_is_negative_zero

    @property
    def precision(self) -> int:
        return self.mantissa_bits + 1

    @property
    def min_exponent(self) -> int:
        """The smallest normal value is 2**min_exponent."""
        return self.zero - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def quantum_exponent(self) -> int:
        """Every finite value is a multiple of 2**quantum_exponent."""
        return self.min_exponent - self.mantissa_bits

    @cached_property
    @in_default_mode
    def max(self) -> float:
        leading = 1 << self.mantissa_bits
        return math.ldexp(leading + self.max_code % leading, self.max_exponent - self.mantissa_bits)

    @property
    @in_default_mode
    def smallest_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @property
    @in_default_mode
    def smallest_positive(self) -> float:
        return math.ldexp(1, self.quantum_exponent) if self.subnormals else self.smallest_normal

    @property
    def overflow(self) -> float:
        """What a positive value becomes when it rounds past `max`."""
        if self.has_inf:
            return math.inf
        return math.nan if self.specials in ("fn", "fnuz") else self.max

    @in_default_mode
    def holds(self, other: Format) -> bool:
        """Whether every value of `other`, Inf, NaN and -0 included, is a value of this format."""
        return (
            self.mantissa_bits >= other.mantissa_bits
            and self.max >= other.max
            and self.quantum_exponent <= other.quantum_exponent
            and self.smallest_positive <= other.smallest_positive
            and self.signed >= other.signed
            and self.zero >= other.zero
            and self.has_inf >= other.has_inf
            and self.has_nan >= other.has_nan
            and self.has_negative_zero >= other.has_negative_zero
        )

    @cached_property
    def wide(self) -> Format:
        """The format that works on this one's values: float32 if it holds them, else float64."""
        return FLOAT32 if FLOAT32.holds(self) else FLOAT64

    # Libraries such as Dask ask these of any array's dtype.

    kind = "f"

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def type(self) -> Any:
        """The type of the elements of `np.asarray(x)`."""
        return self.wide.type if self.dtype is None else self.dtype.type

    if not TYPE_CHECKING:  # It would hide every misspelt attribute from the checker.

        def __getattr__(self, name: str) -> Any:
            """The rest of a dtype's attributes, such as `char`, are those of the matching one."""
            if name.startswith("_") or not hasattr(np.dtype, name):
                return object.__getattribute__(self, name)
            if self.dtype is None:
                raise MissingDTypeError(
                    f"expected a format that NumPy has a dtype for, to give .{name}; got {self}. "
                    "Write .name, .kind or .itemsize, or compare formats with =="
                )
            return getattr(self.dtype, name)

    # Identity.

    @cached_property
    def dtype(self) -> np.dtype[Any] | None:
        """The matching NumPy or ml_dtypes dtype, or None if there is none."""
        return dtype_named(self.dtype_name) if self.dtype_name else None

    @cached_property
    def dtype_name(self) -> str | None:
        return _DTYPE_NAME_OF_FIELDS.get(self._fields)

    @cached_property
    def name(self) -> str:
        """The usual name, or the call that builds the format."""
        return self.dtype_name or ("tf32" if self._fields == TF32._fields else self._constructor())

    @cached_property
    def _fields(self) -> tuple[Any, ...]:
        return tuple(vars(self)[field] for field in self.__dataclass_fields__)

    @cached_property
    def _hash(self) -> int:
        """A format is equal to its dtype, so it has the same hash."""
        name = self.dtype_name
        return hash_of_dtype(name, self.storage.itemsize) if name else hash(self._fields)

    def _constructor(self) -> str:
        usual_bias = 2 ** (self.exponent_bits - 1) - (self.specials in ("ieee", "fn", "finite"))
        defaults = {"bias": usual_bias, "signed": True, "specials": "ieee"}
        defaults |= {"subnormals": self.zero, "zero": True}
        options = "".join(
            f", {field}={vars(self)[field]!r}"
            for field, default in defaults.items()
            if vars(self)[field] != default
        )
        return f"Format({self.exponent_bits}, {self.mantissa_bits}{options})"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Format):
            return self is other or self._fields == other._fields
        if isinstance(other, np.dtype):
            return other.type.__name__ == self.dtype_name and other.isnative
        if isinstance(other, type):
            return self.dtype is not None and bool(self.dtype == other)
        if isinstance(other, str):
            from narrowcast.formats.names import names_format  # That module is built on this one.

            return names_format(other, self)
        return NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        # The cached hash belongs to one process.
        return dict(zip(self.__dataclass_fields__, self._fields, strict=True))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name


class MissingDTypeError(UnsupportedError, AttributeError):
    """An attribute of NumPy's dtypes, asked of a format that has no dtype."""


def _whole_number(field: str, value: Any, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise FormatError(f"{field} must be an integer; got {value!r}")
    if not lowest <= int(value) <= highest:
        raise FormatError(
            f"{field} must be from {lowest} to {highest}, so that every value is a float64 value; "
            f"got {value}"
        )
    return int(value)


FLOAT64 = Format(11, 52)
FLOAT32 = Format(8, 23)
FLOAT16 = Format(5, 10)
BFLOAT16 = Format(8, 7)
TF32 = Format(8, 10)

FORMAT_OF_DTYPE_NAME = {
    "float64": FLOAT64,
    "float32": FLOAT32,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "float8_e3m4": Format(3, 4),
    "float8_e4m3": Format(4, 3),
    "float8_e4m3fn": Format(4, 3, specials="fn"),
    "float8_e4m3fnuz": Format(4, 3, specials="fnuz"),
    "float8_e4m3b11fnuz": Format(4, 3, bias=11, specials="fnuz"),
    "float8_e5m2": Format(5, 2),
    "float8_e5m2fnuz": Format(5, 2, specials="fnuz"),
    "float8_e5m3fnu": Format(5, 3, signed=False, specials="fn"),
    "float8_e8m0fnu": Format(8, 0, signed=False, specials="fn", zero=False),
    "float6_e2m3fn": Format(2, 3, specials="finite"),
    "float6_e3m2fn": Format(3, 2, specials="finite"),
    "float4_e2m1fn": Format(2, 1, specials="finite"),
}
FORMAT_OF_DTYPE = ByDType(FORMAT_OF_DTYPE_NAME)
_DTYPE_NAME_OF_FIELDS = {fmt._fields: name for name, fmt in FORMAT_OF_DTYPE_NAME.items()}
