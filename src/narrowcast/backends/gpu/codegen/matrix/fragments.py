"""Fragments: reading them from shared memory as a record lays them out, and multiplying them.

A fragment of A or B is a vector of 32-bit words of codes. Only the instruction sees a float type.
"""

from collections.abc import Sequence

from narrowcast.backends.gpu.codegen.builder import GpuBuilder
from narrowcast.backends.gpu.codegen.matrix.staging import Strip
from narrowcast.backends.llvm.values import F32, I32, Value, type_text
from narrowcast.formats.format import TF32
from narrowcast.targets.matrices import Fragment, MatrixInstruction, Place

_WORD_BYTES = 4
_LOADED_TOGETHER, _LANES_TO_A_LOAD = 4, 8
"""`ldmatrix` fills four registers. For each, eight lanes name a row of 16 bytes."""


def lane_place(fragment: Fragment, lane: Value) -> tuple[Value, Value]:
    """How far this lane's elements are from those of lane 0."""
    outer, inner = lane // fragment.group, lane % fragment.group
    first, second = (outer * x + inner * y for x, y in zip(*fragment[2:], strict=True))
    return first, second


def run_length(places: Sequence[Place]) -> int:
    """How many of the first are neighbours in a row. The rest come in such runs too."""
    top, left = places[0]
    return next(at for at, place in enumerate(places) if place != (top, left + at))


def read_fragments(
    strip: Strip,
    stage: Value,
    fragment: Fragment,
    lane: Value,
    first_line: Value,
    corners: Sequence[Place],
) -> list[Value]:
    """The fragments that begin at `corners`, whose lines count from `first_line`."""
    places = [(line + x, step + y) for line, step in corners for x, y in fragment.elements]
    can_turn = strip.factor.along_depth or strip.panels.itemsize == 2
    if strip.builder.target.feeds_matrices and can_turn:
        words = _by_matrix(strip, stage, lane, first_line, places)
    else:
        line, step = lane_place(fragment, lane)
        words = _by_element(strip, stage, first_line + line, step, places)
    if strip.factor.dtype == TF32:  # Its codes are the leading bits of a float32.
        words = [word << 32 - TF32.bits for word in words]
    count = len(words) // len(corners)
    return [Value.joined(words[at : at + count]) for at in range(0, len(words), count)]


def _by_matrix(
    strip: Strip, stage: Value, lane: Value, first_line: Value, places: Sequence[Place]
) -> list[Value]:
    """By `ldmatrix`, which transposes 16-bit codes if their rows are steps."""
    registers = [strip.oriented(*x) for x in places[:: _WORD_BYTES // strip.panels.itemsize]]
    (top, left), second, third, _ = registers[:_LOADED_TOGETHER]
    number = lane // _LANES_TO_A_LOAD
    row, column = strip.oriented(first_line, lane.like(0))
    row += number % 2 * (second[0] - top) + number // 2 * (third[0] - top)
    column += number % 2 * (second[1] - left) + number // 2 * (third[1] - left)
    own = strip.panels.offset(row + lane % _LANES_TO_A_LOAD, column)
    transposed = "" if strip.factor.along_depth else ".trans"
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{transposed}.b16.p3"
    memory, words = strip.stage(stage), []
    for corner in registers[::_LOADED_TOGETHER]:
        address = strip.panels.find(memory, own, *corner)
        words += strip.builder.call_for_several(name, [address.typed], I32, _LOADED_TOGETHER)
    return words


def _by_element(
    strip: Strip, stage: Value, line: Value, step: Value, places: Sequence[Place]
) -> list[Value]:
    """By plain loads, each of as many codes as are neighbours."""
    memory, own = strip.stage(stage), strip.panels.offset(*strip.oriented(line, step))
    ways = [strip.oriented(*x) for x in places]
    run = run_length(ways)
    loads = [strip.panels.find(memory, own, *way).load(run) for way in ways[::run]]
    codes = Value.joined([code for load in loads for code in load.split()])
    count = codes.lanes * strip.panels.itemsize // _WORD_BYTES
    text = f"bitcast {codes.typed} to {type_text(I32, count)}"
    return strip.builder.emit(text, I32, count).split()


def multiply(
    builder: GpuBuilder, instruction: MatrixInstruction, a: Value, b: Value, total: Value
) -> Value:
    """`total + a b`. NVIDIA's intrinsics take each register by itself, and AMD's take vectors."""

    def registers(words: Sequence[Value]) -> list[str]:
        casts = (f"bitcast {x.typed} to {instruction.register}" for x in words)
        return [f"{instruction.register} {builder.named(cast)}" for cast in casts]

    if builder.target.dialect == "ptx":
        arguments: list[Value | str] = [*registers([*a.split(), *b.split()]), *total.split()]
        sums = builder.call_for_several(instruction.intrinsic, arguments, F32, total.lanes)
        return Value.joined(sums)
    no_broadcasts = ["i32 0"] * 3
    arguments = [*registers([a, b]), total, *no_broadcasts]
    return builder.call(instruction.intrinsic, arguments, F32, total.lanes)
