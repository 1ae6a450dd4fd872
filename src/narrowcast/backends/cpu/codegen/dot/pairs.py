"""A product by AVX512-BF16, whose one instruction adds two bfloat16 products to each sum.

The instruction is two fused multiply-adds, the upper half of each word first. So with the earlier
term packed there, it follows the written order. It also flushes subnormals, so packing notes the
smallest magnitudes, and a panel that could meet a subnormal takes ordinary instructions instead.
"""

import numpy as np

from narrowcast.backends.cpu.codegen.dot.multiplier import Portion
from narrowcast.backends.cpu.codegen.dot.tiles import Tiles
from narrowcast.backends.llvm.builder import Variable
from narrowcast.backends.llvm.values import F32, Value
from narrowcast.formats import BFLOAT16, FLOAT32

_CODE, _WORD = np.dtype("uint16"), np.dtype("uint32")
_MAGNITUDE, _NEGATIVE_ZERO = 0x7FFF, 0x8000
_LEAST_SAFE_FIELDS = 2 * (BFLOAT16.bias + BFLOAT16.mantissa_bits) + FLOAT32.min_exponent
"""If two exponent fields add up to this, every product, and so every sum, is a multiple of the
smallest normal float32."""


class Pairs(Tiles):
    terms_per_step = 2

    def pack_rows(self, block: Portion) -> None:
        self._smallest_in_rows = self._new_smallest()
        super().pack_rows(block)
        # An odd number of terms ends in -0 * +0, which changes no sum.
        with (
            self.builder.when((block.steps & 1).differs(0)),
            self.builder.loop(0, block.height) as row,
        ):
            last = (self.rows + row * self.stride).of(_CODE) + (block.steps - 1)
            last.store(self.builder.constant(_NEGATIVE_ZERO, _CODE))
        self._field_of_rows = _lowest_field(self._smallest_in_rows)

    def pack_row(self, row: Value, start: Value, values: Value) -> None:
        codes = _noted(bfloat16_codes(values), self._smallest_in_rows)
        swapped = codes.shuffle([lane ^ 1 for lane in range(self.width)])
        ((self.rows + row * self.stride).of(_CODE) + start).store(swapped)

    def pack_step(self, step: Value, values: Value) -> None:
        (self.panel.of(_CODE) + step * self.width).store(bfloat16_codes(values))

    def multiply_panel(self, block: Portion, left: Value) -> None:
        field = self._interleave_panel(block.steps)
        is_safe = (field + self._field_of_rows >= _LEAST_SAFE_FIELDS) & (
            field.minimum(self._field_of_rows) > 0
        )
        tile_rows = self.builder.target.tile_rows
        self.builder.either(
            is_safe,
            lambda: self.run_tiles(block, left, tile_rows, _add_pairs),
            lambda: self.run_tiles(block, left, tile_rows // 2, _add_one_by_one),
        )

    def _interleave_panel(self, steps: Value) -> Value:
        """Join the panel's steps two by two, in place, and return its lowest exponent field."""
        width, smallest = self.width, self._new_smallest()
        self.pack_step(steps, self.zero)
        with self.builder.loop(0, steps, 2) as step:
            place = self.panel.of(_CODE) + step * width
            earlier, later = (_noted((place + at).load(width), smallest) for at in (0, width))
            picks = [lane + offset for lane in range(width) for offset in (0, width)]
            place.store(later.shuffle(picks, earlier))
        return _lowest_field(smallest)

    def _new_smallest(self) -> Variable:
        return self.builder.variable(self.builder.constant(_MAGNITUDE, _CODE, self.width))


def bfloat16_codes(values: Value) -> Value:
    return (values.bitcast(_WORD) >> 16).convert(_CODE)


def _noted(codes: Value, smallest: Variable) -> Value:
    """Keep `smallest` just under every magnitude but zero, which wraps around to the top."""
    smallest.set(smallest.get().minimum((codes - 1) & _MAGNITUDE))
    return codes


def _lowest_field(smallest: Variable) -> Value:
    codes = smallest.get()
    lowest = codes.builder.call(f"llvm.vector.reduce.umin.{codes.suffix}", [codes], _CODE)
    return lowest >> BFLOAT16.mantissa_bits


def _add_pairs(a: Value, b: Value, sums: Value) -> Value:
    """The tile is two registers wide. Its words travel as floats, and are never used as such."""
    builder, lanes = sums.builder, sums.lanes // 2

    def as_pairs(words: Value) -> str:
        pairs = f"<{2 * lanes} x bfloat>"
        return f"{pairs} {builder.named(f'bitcast {words.typed} to {pairs}')}"

    spread = as_pairs(a.spread(lanes))
    low, high = (
        builder.call(
            "llvm.x86.avx512bf16.dpbf16ps.512",
            [sums.shuffle(half), spread, as_pairs(b.shuffle(half))],
            F32,
            lanes,
        )
        for half in (range(lanes), range(lanes, 2 * lanes))
    )
    return low.shuffle(range(2 * lanes), high)


def _add_one_by_one(a: Value, b: Value, sums: Value) -> Value:
    a, b = a.bitcast(_WORD), b.bitcast(_WORD)
    for first, second in [(a & -(2**16), b & -(2**16)), (a << 16, b << 16)]:
        sums = first.bitcast(F32).intrinsic("fma", second.bitcast(F32), sums)
    return sums
