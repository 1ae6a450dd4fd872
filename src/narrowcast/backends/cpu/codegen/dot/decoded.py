"""A product whose weights are packed codes. Each is decoded in a register, as its panel is swept.

The values are those that decoding first would give, and they are added in the written order.
"""

import numpy as np

from narrowcast.backends.cpu.codegen.dot.multiplier import Multiplier, Portion
from narrowcast.backends.cpu.codegen.dot.rows import SingleRow
from narrowcast.backends.cpu.codegen.dot.sweep import Matrix, Visit
from narrowcast.backends.cpu.codegen.dot.tiles import Tiles
from narrowcast.backends.cpu.codegen.worker import Worker
from narrowcast.backends.cpu.schedule.kernels import DotKernel
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.legalize import Element, from_memory, legalize, memory_type
from narrowcast.backends.llvm.values import F32, I32, Value
from narrowcast.formats import Format, kind
from narrowcast.schedule.codes import WORD_BITS

WORD = np.dtype("uint32")
_PARAMETERS_AHEAD = 8
"""Blocks. The parameters are a stream of their own, and too thin for the hardware to follow."""


class Decoder(Multiplier):
    """Reads the codes of `b`, laid out as `Panels.bits` says, and their parameters."""

    def __init__(
        self, entry: Worker, kernel: DotKernel, a: Matrix, b: Matrix, panel_stride: Value
    ) -> None:
        super().__init__(entry, kernel, a, b, panel_stride)
        assert kernel.codes is not None
        self.codes, self.b_type = kernel.codes, kernel.codes.rule[-1].dtype
        self.row_scales = entry.operand(F32) if self.codes.affine else None
        self.parameters = [entry.operand(dtype) for dtype in self.codes.parameters]

    def parameters_at(self, block: Portion, left: Value, step: Value) -> list[Pointer]:
        place = [step.like(0), (block.first + step) // self.codes.size, block.left + left]
        return [parameter.at(place).pointer for parameter in self.parameters]

    def shared_values(self, parameters: list[Pointer]) -> dict[int, Value]:
        """The values in the rule that a block's codes have in common, by their positions."""
        values = {}
        for at, pointer in enumerate(parameters, start=1):
            values[at] = from_memory(pointer.load(self.width), self.codes.rule[at].dtype)
            (pointer + _PARAMETERS_AHEAD * self.width).prefetch()
        return self._evaluated(values)

    def words_at(self, panel: Pointer, step: Value) -> Value:
        """For each column, the word that starts at this step."""
        return (panel.of(WORD) + step // self.codes.per_word * self.width).load(self.width)

    def sweep_panel(self, block: Portion, left: Value, visit: Visit) -> None:
        builder, codes, panel = self.builder, self.codes, self.panel_of(block, left)
        upcoming = self.next_panel(block, left)
        with builder.loop(0, block.steps, codes.run) as start:
            shared = self.shared_values(self.parameters_at(block, left, start))
            end = (start + codes.run).minimum(block.steps)
            with builder.loop(start, end, codes.per_word) as step:
                words = self.words_at(panel, step)
                (upcoming + step * self.b.step_stride).prefetch()
                for index in range(codes.per_word):
                    values = self._evaluated(shared | {0: self._code(words, index)})
                    visit(step + index, values[len(codes.rule) - 1])

    def _code(self, words: Value, index: int) -> Value:
        """An integer keeps the width of its word: only casts read it, and they take any width."""
        dtype, bits = self.codes.dtype, self.codes.bits
        lowest = index % 4 * 8 + index // 4 * bits
        if kind(dtype) == "i":
            return (words.bitcast(I32) << (WORD_BITS - bits - lowest)) >> (WORD_BITS - bits)
        code = (words >> lowest) & ((1 << bits) - 1)
        if isinstance(dtype, Format):
            return from_memory(code.convert(memory_type(dtype)), dtype)
        return code.bitcast(I32)

    def _evaluated(self, values: dict[int, Value]) -> dict[int, Value]:
        """These values of the rule, and all that follow from them."""
        rule = self.codes.rule
        for at, (op, dtype, reads, attributes, _) in enumerate(rule):
            if reads and at not in values and all(read in values for read in reads):
                operands = [Element(values[read], rule[read].dtype) for read in reads]
                values[at] = legalize(op, operands, dtype, **dict(attributes))
        return values


class DecodedRow(Decoder, SingleRow):
    def multiply(self, block: Portion) -> None:
        self.by_panels(block)  # Decoding fills the time that each sum waits.


class DecodedTiles(Decoder, Tiles):
    pass
