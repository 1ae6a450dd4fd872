"""The product kernel for matrix instructions, whichever of them the kernel's record describes.

A block takes a tile, and each of its warps a part. A result has one accumulator, which goes through
the instructions in ascending order of depth, so the bits are those of the instruction's unit.

Three things overlap: a stage of both operands is on its way to shared memory, the next step's
fragments are on their way from there, and the present ones are multiplied. At the end the totals
pass through shared memory too, so that the tail is one loop over whole rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from narrowcast.backends.gpu.codegen.builder import AlignedPointer
from narrowcast.backends.gpu.codegen.matrix.fragments import (
    lane_place,
    multiply,
    read_fragments,
    run_length,
)
from narrowcast.backends.gpu.codegen.matrix.staging import Panels, Strip
from narrowcast.backends.gpu.codegen.thread import Thread
from narrowcast.backends.gpu.schedule.kernels import BANK_BYTES, GpuMatrixKernel
from narrowcast.backends.llvm.builder import Variable
from narrowcast.backends.llvm.entry import unravel
from narrowcast.backends.llvm.legalize import from_memory
from narrowcast.backends.llvm.rows import RowEmitter
from narrowcast.backends.llvm.values import BYTE, F32, I32, Value

BAND = 16
"""Blocks go down this many tiles before they go across, so that those which run at one time share
their operands in the card's cache."""


def emit_matrix(thread: Thread, kernel: GpuMatrixKernel) -> None:
    builder, tile = thread.builder, kernel.tile
    (*batch, rows, columns), (depth,) = thread.shape, thread.numbers(1)
    a, b = thread.operand(kernel.a.dtype), thread.operand(kernel.b.dtype)
    tail = thread.operands(kernel.body)
    counts = (rows - 1) // tile.rows + 1, (columns - 1) // tile.columns + 1
    *matrix, number = unravel(thread.block, [*batch, counts[0] * counts[1]])
    down, across = _in_bands(number, *counts)
    top, left = down * tile.rows, across * tile.columns

    memory = builder.large_shared(tile.shared_bytes, BYTE)
    a, b = a.at([*matrix, top]), b.at([*matrix, left])
    strips = (
        Strip(thread, kernel, kernel.a, a, memory, tile.rows, rows - top),
        Strip(
            thread,
            kernel,
            kernel.b,
            b,
            memory + tile.rows * BANK_BYTES,
            tile.columns,
            columns - left,
        ),
    )
    totals, panels = memory.of(F32), Panels(tile.rows, F32.itemsize)
    warp = _Warp(thread, kernel, *strips)

    @contextmanager
    def results(lanes: int) -> Iterator[tuple[Value, Value, AlignedPointer]]:
        """Loop over this thread's share of the tile: a row, a column, and its total's place."""
        with builder.loop(
            thread.index * lanes, tile.rows * tile.columns, kernel.threads * lanes
        ) as at:
            row, column = at // tile.columns, at % tile.columns
            yield top + row, left + column, totals + panels.offset(row, column)

    if kernel.initial is not None:
        initial = thread.operand(kernel.initial)
        with results(1) as (row, column, place):
            inside = [*matrix, row.minimum(rows - 1), column.minimum(columns - 1)]
            place.store(from_memory(initial.at(inside).pointer.load(), kernel.initial))
        builder.barrier()
        warp.take_totals(totals, panels)
    warp.add_terms(depth)
    warp.share_totals(totals, panels)
    with (
        results(kernel.lanes) as (row, column, place),
        builder.when((row < rows) & (column < columns)),
    ):
        moved, total = [x.at([*matrix, row]) for x in tail], place.load(kernel.lanes)
        line = RowEmitter(thread, kernel.body, moved, lanes=kernel.lanes, total=lambda _: total)
        line.evaluate(column, None)


def _in_bands(number: Value, height: Value, breadth: Value) -> tuple[Value, Value]:
    """The row and the column of a tile, among so many rows and columns of them."""
    first, within = number // (breadth * BAND) * BAND, number % (breadth * BAND)
    band = (height - first).minimum(BAND)
    return first + within % band, within // band


class _Warp:
    """One warp's part of a tile, with its totals in registers."""

    def __init__(self, thread: Thread, kernel: GpuMatrixKernel, a: Strip, b: Strip) -> None:
        self.builder, self.kernel, self.strips = thread.builder, kernel, (a, b)
        tile, instruction, index = kernel.tile, kernel.instruction, thread.index.convert(I32)
        self.lane, number = index % instruction.lanes, index // instruction.lanes
        sizes = tile.rows // tile.warps[0], tile.columns // tile.warps[1]
        self.corner = number // tile.warps[1] * sizes[0], number % tile.warps[1] * sizes[1]
        self.lines = [range(0, x, step) for x, step in zip(sizes, instruction.shape, strict=False)]
        """Where its fragments begin, down and across from `corner`."""
        zeros = self.builder.constant(0, F32, len(instruction.c.elements))
        self.totals = [[self.builder.variable(zeros) for _ in self.lines[1]] for _ in self.lines[0]]

    def add_terms(self, depth: Value) -> None:
        builder, kernel = self.builder, self.kernel
        stages, ahead = kernel.tile.stages, kernel.tile.stages - 1
        _, *later_steps = range(0, kernel.depth, kernel.instruction.shape[2])
        stage = builder.variable(builder.constant(0, I32))
        for number in range(ahead):
            self._fetch(depth.like(number * kernel.depth), depth, stage.get() + number)
            self._land()
        self._wait(ahead - 1)
        held = [[builder.variable(x) for x in side] for side in self._read(stage.get(), 0)]
        with builder.loop(0, depth, kernel.depth) as first:
            # This stage was last read before the barrier of the trip before.
            spare = stage.get().equals(0).select(ahead, stage.get() - 1)
            self._fetch(first + ahead * kernel.depth, depth, spare)
            for step in later_steps:
                self._multiply(held, self._read(stage.get(), step))
            self._land()
            self._wait(ahead - 1)
            stage.set((stage.get() < stages - 1).select(stage.get() + 1, 0))
            self._multiply(held, self._read(stage.get(), 0))
        self._wait(0)

    def take_totals(self, memory: AlignedPointer, panels: Panels) -> None:
        for total, run, places in self._places(memory, panels):
            total.set(Value.joined([x for place in places for x in place.load(run).split()]))
        self.builder.barrier()

    def share_totals(self, memory: AlignedPointer, panels: Panels) -> None:
        for total, run, places in self._places(memory, panels):
            for place, values in zip(places, total.get().split(run), strict=True):
                place.store(values)
        self.builder.barrier()

    def _places(
        self, memory: AlignedPointer, panels: Panels
    ) -> Iterator[tuple[Variable, int, list[AlignedPointer]]]:
        """Each fragment of totals, how many of them are neighbours, and each such run's place."""
        fragment = self.kernel.instruction.c
        row, column = lane_place(fragment, self.lane)
        own = panels.offset(self.corner[0] + row, self.corner[1] + column)
        run = run_length(fragment.elements)
        for down, totals in zip(self.lines[0], self.totals, strict=True):
            for across, total in zip(self.lines[1], totals, strict=True):
                ways = ((down + x, across + y) for x, y in fragment.elements[::run])
                yield total, run, [panels.find(memory, own, *way) for way in ways]

    def _fetch(self, first: Value, depth: Value, stage: Value) -> None:
        for strip in self.strips:
            strip.fetch(first, depth, stage)

    def _land(self) -> None:
        for strip in self.strips:
            strip.land()
        if self.builder.target.feeds_matrices:
            self.builder.perform("llvm.nvvm.cp.async.commit.group")

    def _wait(self, in_flight: int) -> None:
        """Until the whole block can read all but the latest `in_flight` stages."""
        if self.builder.target.feeds_matrices:
            self.builder.perform("llvm.nvvm.cp.async.wait.group", f"i32 {in_flight}")
        self.builder.barrier()

    def _read(self, stage: Value, step: int) -> list[list[Value]]:
        fragments = self.kernel.instruction.a, self.kernel.instruction.b
        return [
            read_fragments(strip, stage, fragment, self.lane, corner, [(x, step) for x in lines])
            for strip, fragment, corner, lines in zip(
                self.strips, fragments, self.corner, self.lines, strict=True
            )
        ]

    def _multiply(self, held: list[list[Variable]], following: list[list[Value]]) -> None:
        """Add the products of the fragments that are held, and then hold those that follow."""
        a, b = ([variable.get() for variable in side] for side in held)
        for x, totals in zip(a, self.totals, strict=True):
            for y, total in zip(b, totals, strict=True):
                total.set(multiply(self.builder, self.kernel.instruction, x, y, total.get()))
        for variables, values in zip(held, following, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)
