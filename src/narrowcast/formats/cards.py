"""How each card's matrix instructions add, as records of facts. They hold no code.

`docs/matrix-units.md` gives every rule in words, with its sources, and says which have been checked
against hardware. A zero result is +0 under all of them, so a block of zeros changes no total.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from narrowcast.formats.format import BFLOAT16, FLOAT16, FLOAT32, TF32, Format

E4M3, E5M2 = Format(4, 3, specials="fn"), Format(5, 2)
E4M3_FNUZ, E5M2_FNUZ = Format(4, 3, specials="fnuz"), Format(5, 2, specials="fnuz")


@dataclass(frozen=True)
class UnitRule:
    """How a total takes in one block of products. Equal rules give equal bits.

    Blocks follow each other in ascending order, and zeros fill the last one.
    """

    style: Literal["aligned", "halves", "staged", "tree"]
    """`aligned`: the products and the total are cut to the largest one's grid, and added exactly.
    `halves`: each group is such a block, in a chain from zero, and the total is added last.
    `staged`: each group is aligned alone, and then meets the others and the total, rounding down.
    `tree`: float32 additions of neighbours, then of the total, with subnormals flushed."""
    block: int
    grid_bits: int = 0
    """How many bits an aligned term keeps below the largest exponent."""
    result_bits: int = FLOAT32.mantissa_bits
    """The fraction bits that a block's float32 result keeps."""
    rounding: str = "toward_zero"
    """Of a block's result."""
    lowest_exponent: int = -1000
    """A floor under the largest exponent."""
    run: int = 0
    """If set, a block has two groups, which take turns at this many neighbouring terms."""
    promotion: int = 0
    """If set, it starts from zero after this many terms, and adds up those sums in float32."""
    accumulator: Format = FLOAT32
    counted_in: tuple[Format, ...] = ()
    """For each operand, the format whose smallest normal exponent its subnormals count at."""

    @property
    def groups(self) -> list[list[int]]:
        """The positions in a block that are aligned together."""
        if not self.run:
            return [list(range(self.block))]
        return [[at for at in range(self.block) if at // self.run % 2 == x] for x in (0, 1)]

    @property
    def transposed(self) -> "UnitRule":
        return replace(self, counted_in=self.counted_in[::-1])


Rules = Mapping[Format, UnitRule]
"""By the operands' format. Two 8-bit formats of one table may also meet each other."""


@dataclass(frozen=True)
class Card:
    names: tuple[str, ...]
    """Its own, and then those of the cards that have the same unit."""
    instructions: Mapping[str, Rules] = field(repr=False)
    """The first is the one that libraries use."""
    lowest_in_f16: int | None = None
    """The `lowest_exponent` with an f16 accumulator, if it has one."""
    to_tf32: str = "nearest_away"
    """How float32 operands become tf32."""


def _aligned(block: int, grid_bits: int, lowest_exponent: int) -> UnitRule:
    result_bits = min(grid_bits, FLOAT32.mantissa_bits)
    return UnitRule("aligned", block, grid_bits, result_bits, lowest_exponent=lowest_exponent)


def _for_16_bits(rule: UnitRule) -> Rules:
    return {FLOAT16: rule, BFLOAT16: rule}


def _for_fp8(rule: UnitRule) -> Rules:
    return {E4M3: rule, E5M2: rule}


_VOLTA = {FLOAT16: _aligned(4, 23, -132)}
_AMPERE = {**_for_16_bits(_aligned(8, 24, -132)), TF32: _aligned(4, 24, -132)}
_ADA = {**_AMPERE, **_for_fp8(_aligned(16, 13, -132))}
_HOPPER = {**_for_16_bits(_aligned(16, 25, -133)), TF32: _aligned(8, 25, -133)}
_WGMMA = {**_HOPPER, **_for_fp8(replace(_aligned(32, 13, -133), promotion=128))}
_TCGEN05 = {**_HOPPER, **_for_fp8(_aligned(32, 25, -133))}
_ON_THE_F16_UNIT = replace(
    _HOPPER[FLOAT16], style="halves", block=32, run=2, counted_in=(FLOAT16, FLOAT16)
)
_OLDER_ROUTES = {
    "mma_sync": {**_HOPPER, **_for_fp8(_ON_THE_F16_UNIT)},
    "wmma": {**_HOPPER, TF32: _aligned(4, 25, -133)},
}

_CDNA2 = _for_16_bits(UnitRule("tree", 4, rounding="nearest_even"))
_CDNA2_OLDER = {**_CDNA2, BFLOAT16: replace(_CDNA2[BFLOAT16], block=2)}
_STAGED = UnitRule("staged", 8, 24, rounding="nearest_even")
_CDNA3 = {
    **_for_16_bits(_STAGED),
    TF32: replace(_STAGED, block=4),
    **dict.fromkeys((E4M3_FNUZ, E5M2_FNUZ), replace(_STAGED, block=16, run=1)),
}

CARDS = (
    Card(("v100",), {"mma_sync": _VOLTA, "wmma": _VOLTA}, -19),
    Card(("a100", "a2", "a10", "a30", "a40"), {"mma_sync": _AMPERE, "wmma": _AMPERE}, -20),
    Card(("ada", "l4", "l40", "l40s", "rtx4090"), {"mma_sync": _ADA, "wmma": _AMPERE}, -20),
    Card(("h100", "h200", "gh200"), {"wgmma": _WGMMA, **_OLDER_ROUTES}, -21),
    Card(("b200", "gb200"), {"tcgen05": _TCGEN05, **_OLDER_ROUTES}, -21),
    Card(("mi200", "mi210", "mi250", "mi250x"), {"mfma": _CDNA2, "older_mfma": _CDNA2_OLDER}),
    Card(("mi300", "mi300a", "mi300x"), {"mfma": _CDNA3}, to_tf32="toward_zero"),
    Card(("arm",), {"bfmmla": {BFLOAT16: UnitRule("tree", 2, rounding="odd")}}),
)
