"""A vector times a matrix. Each element of `b` is used once, so it is never packed."""

from narrowcast.backends.cpu.codegen.dot.product import Block, Product
from narrowcast.backends.cpu.codegen.dot.sweep import STREAMS
from narrowcast.ir import order


class SingleRowProduct(Product):
    def multiply(self, block: Block) -> None:
        builder, width, sums = self.builder, self.width, self.panel
        with builder.loop(0, block.breadth, width) as left:
            (sums + left).store(self.begin_sum(self.totals + left, block))
        group = STREAMS if self.b.layout == "lanes" else order.PRODUCT_BLOCK
        with (
            builder.loop(0, block.steps, group) as first,
            builder.loop(0, block.breadth, width) as left,
        ):
            partial, a_values = builder.variable((sums + left).load(width)), self.rows + first
            self.b.sweep(
                self.panel_of(block, left) + first * self.b.step_stride,
                block.breadth - left,
                (block.steps - first).minimum(group),
                lambda step, values: partial.set(self.fma(a_values[step], values, partial.get())),
            )
            (sums + left).store(partial.get())
        with builder.loop(0, block.breadth, width) as left:
            self.end_sums([self.totals + left], [(sums + left).load(width)], block)
