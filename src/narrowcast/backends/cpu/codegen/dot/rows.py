"""A product of one row, or of a few. Each element of `b` goes straight to its sums, unpacked."""

from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Multiplier, Portion
from narrowcast.backends.cpu.codegen.dot.sweep import STREAMS
from narrowcast.backends.cpu.codegen.dot.tiles import Tiles
from narrowcast.backends.llvm.legalize import from_memory
from narrowcast.backends.llvm.values import Value

CHAINS = 4
"""Each sum waits for its last term. This many of them, two registers each, hide the wait."""


class SingleRow(Multiplier):
    def multiply(self, block: Portion) -> None:
        if self.b.layout == "lanes":
            self._by_strips(block)
        elif self.b.layout == "panels":
            self._by_several_panels(block)
        else:
            self.by_panels(block)

    def by_panels(self, block: Portion) -> None:
        with self.builder.loop(0, block.breadth, self.width) as left:
            partial = self.builder.variable(self.begin_sum(self.totals + left, block))
            self.sweep_panel(
                block,
                left,
                lambda step, values: partial.set(self.fma(self.rows[step], values, partial.get())),
            )
            self.end_sums([self.totals + left], [partial.get()], block)

    def _by_several_panels(self, block: Portion) -> None:
        """Past the last panel it takes that one again, into totals that nothing reads."""
        builder, width = self.builder, self.width
        with builder.loop(0, block.breadth, CHAINS * width) as left:
            lefts = [left + at * width for at in range(CHAINS)]
            panels = [self.panel_of(block, x.minimum(block.breadth - 1)) for x in lefts]
            totals = [self.totals + x for x in lefts]
            sums = [builder.variable(self.begin_sum(total, block)) for total in totals]
            upcoming = self.next_panel(block, lefts[-1])
            with builder.loop(0, block.steps) as step:
                for at, (panel, partial) in enumerate(zip(panels, sums, strict=True)):
                    values = from_memory((panel + step * width).load(width), self.b.dtype)
                    partial.set(self.fma(self.rows[step], values, partial.get()))
                    (upcoming + self.panel_stride * at + step * width).prefetch()
            self.end_sums(totals, [partial.get() for partial in sums], block)

    def _by_strips(self, block: Portion) -> None:
        """A few rows of `b` at a time, each from end to end, so that memory is read in order."""
        builder, width, sums = self.builder, self.width, self.panel
        with builder.loop(0, block.breadth, width) as left:
            (sums + left).store(self.begin_sum(self.totals + left, block))
        with (
            builder.loop(0, block.steps, STREAMS) as first,
            builder.loop(0, block.breadth, width) as left,
        ):
            partial, a_values = builder.variable((sums + left).load(width)), self.rows + first
            self.b.sweep(
                self.panel_of(block, left) + first * self.b.step_stride,
                block.breadth - left,
                (block.steps - first).minimum(STREAMS),
                lambda step, values: partial.set(self.fma(a_values[step], values, partial.get())),
            )
            (sums + left).store(partial.get())
        with builder.loop(0, block.breadth, width) as left:
            self.end_sums([self.totals + left], [(sums + left).load(width)], block)


class FewRows(Tiles):
    """As when the heads that share their keys decode a token. Packing would take half the time."""

    def multiply(self, block: Portion) -> None:
        builder = self.builder
        with (
            builder.loop(0, block.height, CHAINS) as top,
            builder.loop(0, block.breadth, self.width) as left,
        ):
            totals = [self.totals + (top + row) * TOTALS_STRIDE + left for row in range(CHAINS)]
            sums = [builder.variable(self.begin_sum(total, block)) for total in totals]
            rows = self.rows + top * self.stride

            def add_terms(step: Value, values: Value) -> None:
                for row, partial in enumerate(sums):
                    partial.set(self.fma(rows[step + row * self.stride], values, partial.get()))

            self.sweep_panel(block, left, add_terms)
            self.end_sums(totals, [partial.get() for partial in sums], block)
