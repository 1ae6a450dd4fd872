"""Products that reach each form of the kernel of matrix instructions, simulated or on a card."""

from itertools import product
from typing import NamedTuple

import numpy as np
from backends.gpu.kernels.programs import aligned
from unit_cases import UnitCase

import narrowcast as nc

UNITS = {"sm_80": "a100", "sm_89": "ada", "sm_90": "h100", "gfx90a": "mi200", "gfx942": "mi300"}
LAYOUTS = ("nn", "nt", "tn", "tt")


def formats_of(target):
    return ("bf16", "f16", "tf32") if target.startswith("sm_") else ("bf16", "f16")


def laid_out(array, letter):
    """The same values, with rows or with columns contiguous, or with gaps and reversed."""
    codes = array.to_bits()
    if letter == "t":
        return nc.from_bits(aligned(codes.mT).mT, array.dtype)
    if letter == "s":
        return nc.from_bits(aligned(codes[..., ::-1, :].repeat(2, -1))[..., ::-1, ::2], array.dtype)
    return nc.from_bits(aligned(codes), array.dtype)


class MatrixCase(NamedTuple):
    fmt: str
    layout: str
    rows: int
    depth: int
    columns: int

    def __str__(self):
        return "-".join(map(str, self))

    def program(self, unit):
        """The sums themselves, of values so spread that every term is cut."""
        generator = np.random.default_rng(self[2:])

        def matrix(letter, *shape):
            values = generator.normal(size=shape) * 2.0 ** generator.integers(-6, 4, shape)
            return laid_out(nc.asarray(values, self.fmt), letter)

        a = matrix(self.layout[0], self.rows, self.depth)
        b = matrix(self.layout[1], self.depth, self.columns)
        return (lambda a, b: (nc.matmul(a, b, accumulate=unit, dtype="f32"),)), a, b


def every_form(formats):
    """Each tile in each layout, read in place. With `ENOUGH_BLOCKS` at 1, the size picks a tile."""
    sizes = [(136, 200), (136, 120), (56, 72)]
    return [
        MatrixCase(fmt, layout, rows, 264, columns)
        for fmt, layout, (rows, columns) in product(formats, LAYOUTS, sizes)
    ]


ODD_SIZES = [
    MatrixCase("bf16", "nn", 1, 1, 1),
    MatrixCase("bf16", "nt", 67, 131, 19),
    MatrixCase("f16", "tn", 33, 7, 65),
    MatrixCase("f16", "ss", 17, 70, 9),
    MatrixCase("bf16", "tt", 130, 17, 1),
    MatrixCase("bf16", "nn", 1, 300, 67),
    MatrixCase("bf16", "nn", 1090, 8, 40),  # More than one band of tiles, and the last is short.
]


def at_the_edges(unit, fmt):
    """Subnormals, overflow, Inf and NaN, with totals to start from."""
    case = UnitCase(unit, fmt)
    return (lambda *operands: (case.product(*operands),)), *case.operands(5, 75, 19)


def layers(unit):
    """Tails, odd weights, a shared matrix, heads, widened operands, slices and a convolution."""
    generator = np.random.default_rng(0)

    def normal(fmt, *shape):
        return laid_out(nc.asarray(generator.normal(size=shape), fmt), "n")

    weight, filters = normal("bf16", 24, 13), normal("bf16", 4, 2, 3, 3)

    def function(x, w, bias, small, totals):
        def times(a, b, **options):
            return nc.matmul(a, b, **{"accumulate": unit} | options)

        heads = x.reshape(2, 9, 3, 8).transpose(0, 2, 1, 3)
        return (
            np.maximum(times(x, w) + bias, 0),
            times(times(x, weight), weight.T),
            times(heads, heads.mT),
            times(small.astype("bf16"), w),
            times(x[0], w, dtype="f32", initial=totals),
            times(np.tile(x[0], 6), np.tile(w, (6, 1)), accumulate=f"{unit}:split=2"),
            nc.conv(x[None], filters, padding=1, accumulate=unit),
        )

    late = nc.from_bits(normal("bf16", 9 * 40 + 1).to_bits()[1:].reshape(9, 40), "bf16")
    shapes = [(2, 9, 24), (24, 40), (40,)]
    return function, *(normal("bf16", *x) for x in shapes), normal("e4m3fn", 5, 24), late
