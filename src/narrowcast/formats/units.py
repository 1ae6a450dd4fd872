"""A matrix unit: a card, and the options with which a product uses it. Also its names.

It names arithmetic, not a target. Invariant: `MatrixUnit` of `str(unit)` is that unit.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral
from typing import Any

from narrowcast.errors import ArgumentError, FormatError, OperandTypeError
from narrowcast.formats.cards import CARDS, Card, Rules, UnitRule
from narrowcast.formats.dtypes import DType, as_dtype
from narrowcast.formats.format import BFLOAT16, FLOAT16, FLOAT32, TF32, Format
from narrowcast.formats.names import FormatLike, as_format

_CARD_OF_NAME = {name: card for card in CARDS for name in card.names}
_OWN_NAMES = ", ".join(card.names[0] for card in CARDS)


@dataclass(frozen=True, init=False, repr=False)
class MatrixUnit:
    """How a card adds the terms of a product. It gives those bits on every device, in every mode.

    `name` is "v100", "a100", "ada", "h100", "b200", "mi200", "mi300" or "arm", or a card that has
    the same unit. `accumulator` is f32, or f16 on NVIDIA's cards. `instruction` is another route
    than the card's usual one, such as "mma_sync". With `fast`, an H100 keeps a sum of fp8 products
    in its unit to the end, rather than add it to a float32 total every 128 terms. `split` cuts each
    sum into that many slices, which are added in float32.

    A name can carry the options too, as in "h100:f16", "h100:fast" or "h100:mma_sync:split=4".
    """

    name: str
    accumulator: Format
    instruction: str | None
    fast: bool
    split: int

    def __init__(
        self,
        name: str,
        *,
        accumulator: FormatLike = "f32",
        instruction: str | None = None,
        fast: bool = False,
        split: int = 1,
    ) -> None:
        if not isinstance(name, str) or not names_unit(name):
            raise ArgumentError(f"expected a matrix unit's name ({_OWN_NAMES}); got {name!r}")
        card, *words = name.strip().lower().split(":")
        fields = {"accumulator": accumulator, "instruction": instruction, "fast": bool(fast)}
        vars(self).update(fields, name=card, split=split)
        vars(self).update(map(self._option, words))
        vars(self).update(accumulator=as_format(self.accumulator))
        self._check()
        is_usual = self.instruction == next(iter(self.card.instructions))
        vars(self).update(split=int(self.split), instruction=None if is_usual else self.instruction)

    def _option(self, word: str) -> tuple[str, Any]:
        count = word.removeprefix("split=")
        if count != word and count.isdecimal():
            return "split", int(count)
        if word in self.card.instructions:
            return "instruction", word
        if word in ("f16", "f32", "fast"):
            return ("fast", True) if word == "fast" else ("accumulator", word)
        options = ", ".join(["f16", "fast", "split=N", *self.card.instructions])
        raise ArgumentError(f"expected an option of {self.name} ({options}); got {word!r}")

    def _check(self) -> None:
        accumulators = (FLOAT32,) if self.card.lowest_in_f16 is None else (FLOAT32, FLOAT16)
        if self.accumulator not in accumulators:
            raise FormatError(
                f"expected an accumulator that {self.name} has ({_listed(accumulators)}); "
                f"got {self.accumulator}"
            )
        if self.instruction not in (None, *self.card.instructions):
            raise ArgumentError(
                f"expected an instruction that {self.name} has "
                f"({_listed(self.card.instructions)}); got {self.instruction!r}"
            )
        if isinstance(self.split, bool) or not isinstance(self.split, Integral) or self.split < 1:
            raise ArgumentError(f"expected a whole number from 1 up as split; got {self.split!r}")

    @property
    def card(self) -> Card:
        return _CARD_OF_NAME[self.name]

    @property
    def _rules(self) -> Rules:
        instructions = self.card.instructions
        return instructions[self.instruction or next(iter(instructions))]

    @property
    def formats(self) -> tuple[Format, ...]:
        """The formats that it multiplies. Where tf32 is one, float32 operands are rounded to it."""
        return tuple(
            x for x in self._rules if self.accumulator == FLOAT32 or x not in _FAR_REACHING
        )

    def takes(self, a: DType, b: DType) -> bool:
        """Whether one instruction multiplies these two types, as they are."""
        if not (isinstance(a, Format) and isinstance(b, Format)):
            return False
        return a in self.formats and b in self.formats and (a == b or a.bits == b.bits == 8)

    def operand_format(self, dtype: DType) -> Format:
        """The format in which it reads operands of this type."""
        if not isinstance(dtype, Format):
            raise OperandTypeError(f"expected float operands for {self}; got {dtype}")
        fmt = TF32 if dtype == FLOAT32 else dtype
        if fmt not in self.formats:
            raise FormatError(
                f"expected a format that {self} multiplies ({_listed(self.formats)}); got {dtype}"
            )
        return fmt

    def rule(self, a: DType, b: DType) -> UnitRule:
        """How it adds the products of two formats that it `takes`, within one slice."""
        return _rule(self, a, b)

    def slice_length(self, depth: int, operand: Format) -> int:
        """How many terms each slice of a sum has, but the last. This is how cuBLAS cuts them."""
        granule = 128 if operand.bits == 8 else 64
        return -(-depth // (granule * self.split)) * granule

    @property
    def unsplit(self) -> "MatrixUnit":
        return replace(self, split=1)

    def __str__(self) -> str:
        accumulator = "f16" if self.accumulator == FLOAT16 else None
        split = f"split={self.split}" if self.split > 1 else None
        words = self.name, accumulator, self.instruction, "fast" if self.fast else None, split
        return ":".join(filter(None, words))

    def __repr__(self) -> str:
        return f"MatrixUnit({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return MatrixUnit, (str(self),)


AccumulatorLike = FormatLike | MatrixUnit
_FAR_REACHING = (BFLOAT16, TF32)
"""No card adds their products in f16."""


@lru_cache(maxsize=256)
def _rule(unit: MatrixUnit, a: DType, b: DType) -> UnitRule:
    assert isinstance(a, Format) and isinstance(b, Format) and unit.takes(a, b), (unit, a, b)
    rule = unit._rules[a]
    rule = replace(rule, counted_in=rule.counted_in or (a, b))
    if unit.accumulator == FLOAT16:
        assert unit.card.lowest_in_f16 is not None
        rule = replace(rule, accumulator=FLOAT16, lowest_exponent=unit.card.lowest_in_f16)
        return replace(rule, rounding="nearest_even", promotion=0)
    return replace(rule, promotion=0) if unit.fast else rule


def _listed(things: Any) -> str:
    return ", ".join(map(str, things))


def names_unit(text: str) -> bool:
    return text.strip().lower().partition(":")[0] in _CARD_OF_NAME


def find_unit(like: object) -> MatrixUnit | None:
    """The unit that `accumulate=` stands for, unless that is a format or a type."""
    if isinstance(like, MatrixUnit):
        return like
    if not isinstance(like, str):
        return None
    if names_unit(like):
        return MatrixUnit(like)
    try:
        as_dtype(like)
    except FormatError as error:
        raise FormatError(f"{error}. Products also take a matrix unit: {_OWN_NAMES}") from None
    return None
