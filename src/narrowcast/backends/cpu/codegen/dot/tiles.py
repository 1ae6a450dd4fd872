"""A matrix times a matrix, one register tile at a time, by fused multiply-add."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Multiplier, Portion
from narrowcast.backends.cpu.codegen.worker import CACHE_LINE
from narrowcast.backends.cpu.schedule.kernels import BLOCK_ROWS, SHORT_TILE
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.codes import extension_of
from narrowcast.backends.llvm.legalize import from_memory
from narrowcast.backends.llvm.values import BYTE, Like, Value
from narrowcast.formats import Format

Update = Callable[[Value, Value, Value], Value]
"""From a packed element of `a`, a packed vector of `b` and a vector of sums, the new sums."""
Factors = Callable[[Value], Iterator[Value]]
"""From a step, what each row of a tile multiplies `b` by."""


class _Band(NamedTuple):
    """Rows that take tiles of one kind."""

    first: Like
    last: Like
    tile_rows: int
    read: Callable[[Value], Value]
    """From a step, its vector of `b`."""
    unrolled: int = 1
    packs: bool = False
    """Whether it leaves what it read in the packed panel, for the other rows."""


class _Lookahead(NamedTuple):
    """How the tiles of one panel ask for the next."""

    start: Pointer
    pace: Value
    """How far each step moves on."""
    turns: int
    """After this many tiles, they start again."""
    every: int
    """How many unrolled steps may share one request, or 0 for no requests."""


class Tiles(Multiplier):
    """Each panel of `b` is packed, and then every tile of rows passes over it."""

    terms_per_step = 1
    """How many terms of a sum one packed element holds."""

    def pack_rows(self, block: Portion) -> None:
        super().pack_rows(block)
        tile_rows = self.builder.target.tile_rows
        whole_tiles = (block.height + (tile_rows - 1)) // tile_rows * tile_rows
        # The last tile's spare rows are never read back, but stale subnormals would slow it.
        with (
            self.builder.loop(block.height, whole_tiles) as row,
            self.builder.loop(0, block.steps, self.width) as start,
        ):
            self.pack_row(row, start, self.zero)

    @property
    def rows_read(self) -> tuple[Value | Pointer, ...]:
        """All that `factors` reads."""
        return (self.rows,)

    def factors(self, top: Value, height: int) -> Factors:
        rows = self.rows + top * self.stride
        return lambda step: ((rows + step)[row * self.stride] for row in range(height))

    def multiply(self, block: Portion) -> None:
        with self.builder.loop(0, block.breadth, self.width) as left:
            self.sweep_panel(block, left, self.pack_step)
            self.multiply_panel(block, left)

    def pack_step(self, step: Value, values: Value) -> None:
        (self.panel + step * self.width).store(values.convert(self.work))

    def multiply_panel(self, block: Portion, left: Value) -> None:
        self.run_tiles(block, left, self.builder.target.tile_rows, self.fma)

    def run_tiles(
        self,
        block: Portion,
        left: Value,
        tile_rows: int,
        update: Update,
        unpacked: Pointer | None = None,
    ) -> None:
        """With `unpacked`, a panel of the weight store, nothing has been packed yet."""
        builder = self.builder
        steps = (block.steps + (self.terms_per_step - 1)) // self.terms_per_step
        ahead = self._lookahead(block, left, tile_rows)
        used = *self.rows_read, self.panel, unpacked or self.panel, self.totals, left, steps
        # In the midst of the whole kernel, LLVM sometimes spills the sums.
        with builder.subroutine(*used, ahead.start, ahead.pace, block.height, block.is_first):
            for band in self._bands(block.height, tile_rows, unpacked):
                with builder.loop(band.first, band.last, band.tile_rows) as top:
                    corner = self.totals + top * TOTALS_STRIDE + left
                    totals = [corner + row * TOTALS_STRIDE for row in range(band.tile_rows)]
                    sums = [builder.variable(self.begin_sum(total, block)) for total in totals]
                    factors = self.factors(top, band.tile_rows)
                    turn = (top + (tile_rows - 1)) // tile_rows % ahead.turns
                    share = ahead.start + turn * steps * ahead.pace
                    for step, index in builder.unrolled_loop(steps, band.unrolled):
                        b_values = band.read(step)
                        for factor, partial in zip(factors(step), sums, strict=True):
                            partial.set(update(factor, b_values, partial.get()))
                        if band.packs:
                            self.pack_step(step, b_values)
                        if ahead.every and index % ahead.every == 0:
                            (share + step * ahead.pace).prefetch()
                    self.end_sums(totals, [partial.get() for partial in sums], block)

    def _lookahead(self, block: Portion, left: Value, tile_rows: int) -> _Lookahead:
        """The tiles share a panel of weights evenly, so that none asks more than memory gives."""
        start, terms = self.next_panel(block, left), self.terms_per_step
        if self.b.layout != "panels":
            return _Lookahead(start, self.b.step_stride, terms, every=self.b.layout == "lanes")
        tiles = (block.height + (tile_rows - 1)) // tile_rows
        step_bytes = self.b.step_stride * (self.b.code_bytes * terms)
        every = max(2 * CACHE_LINE // (self.width * self.b.code_bytes * terms), 1)
        return _Lookahead(start.of(BYTE), (step_bytes + tiles - 1) // tiles, BLOCK_ROWS, every)

    def _bands(self, height: Value, tile_rows: int, unpacked: Pointer | None) -> list[_Band]:
        """Narrow codes are decoded by the first tile, which has time for that between its terms."""
        panel, bands, done = self.panel, [], 0

        def decoded(step: Value) -> Value:
            assert unpacked is not None
            values = from_memory((unpacked + step * self.width).load(self.width), self.b.dtype)
            return values.convert(self.work)

        def packed(step: Value) -> Value:
            return (panel + step * self.width).load(self.width)

        if unpacked and self.b.dtype == self.kernel.work:
            panel = unpacked.of(self.work)
        elif unpacked:
            bands, done = [_Band(0, tile_rows, tile_rows, decoded, packs=True)], tile_rows
        unrolled = 1 if self.sequential else self.builder.target.unrolled_steps
        if tile_rows <= SHORT_TILE:
            return [*bands, _Band(done, height, tile_rows, packed, unrolled)]
        tall = _rows_in_tall_tiles(height, tile_rows).maximum(done)
        short = _Band(tall, height, SHORT_TILE, packed)
        return [*bands, _Band(done, tall, tile_rows, packed, unrolled), short]


class FloatTiles(Tiles):
    """Most panels of the weight store need no pass of their own."""

    @property
    def nan_bits(self) -> int:
        factors = self.a.dtype, self.b.dtype
        return max(x.mantissa_bits if isinstance(x, Format) else 0 for x in factors)

    def multiply(self, block: Portion) -> None:
        if self.b.layout != "panels" or not self._decodes_quickly():
            super().multiply(block)
            return
        tile_rows = self.builder.target.tile_rows
        with self.builder.loop(0, block.breadth, self.width) as left:
            self.run_tiles(block, left, tile_rows, self.fma, self.panel_of(block, left))

    def _decodes_quickly(self) -> bool:
        """Any other decoding would need the registers that hold a tile's sums."""
        fmt = self.b.dtype
        return not isinstance(fmt, Format) or extension_of(fmt, self.builder.target) is not None


def _rows_in_tall_tiles(height: Value, tile_rows: int) -> Value:
    """Short tiles take the others: eight rows are two of them, rather than two tall ones."""
    rest = height % tile_rows
    splits = (rest > 0) & (rest <= 2 * SHORT_TILE - tile_rows) & (height > tile_rows)
    in_short_tiles = splits.select(rest + tile_rows, rest)
    return (rest > SHORT_TILE).select(height, height - in_short_tiles)
