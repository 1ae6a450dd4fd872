"""A convolution is one typed product, and has the bits of its written-out form."""

import numpy as np
import pytest

from narrowcast.errors import CompilerError
from narrowcast.formats import FLOAT32, as_dtype
from narrowcast.ir import Graph, Windows, make, placeholder
from narrowcast.ir.contraction import padded_first, written_out
from narrowcast.reference import interpret

PLAIN = Windows(padding=((1, 0),), strides=(1,), dilations=(1,), groups=1)


def convolution(filters, image, windows, dtype=FLOAT32):
    operands = (placeholder(dtype, shape) for shape in (filters, image))
    return make("dot", *operands, accumulator=FLOAT32, prologue=windows)


@pytest.mark.parametrize("seed", range(20))
def test_every_form_has_the_same_bits(seed):
    generator = np.random.default_rng(seed)

    def sizes(low, high, count):
        return tuple(generator.integers(low, high, count).tolist())

    rank, groups, within, each, batch = sizes(1, 4, 5)
    padding = tuple(sizes(0, 3, 2) for _ in range(rank))
    windows = Windows(padding, sizes(1, 4, rank), sizes(1, 3, rank), groups)
    filters = (groups * each, within, *sizes(1, 4, rank))
    dot = convolution(filters, (batch, groups * within, *sizes(5, 8, rank)), windows)
    arguments = [generator.normal(size=x.shape).astype("f").view("u4") for x in dot.inputs]
    (expected,) = interpret(Graph(dot.inputs, (dot,)), arguments)
    for form in (written_out(dot), padded_first(dot), padded_first(dot, [0])):
        assert np.array_equal(interpret(form, arguments)[0], expected)


@pytest.mark.parametrize(
    ("filters", "changes"),
    [
        ((2, 4, 3, 3), {}),
        ((2, 3, 3), {}),
        ((2, 4, 7), {}),
        ((2, 4, 3), {"dilations": (3,)}),
        ((2, 4, 3), {"strides": (0,)}),
        ((2, 4, 3), {"padding": ((-1, 1),)}),
        ((3, 2, 3), {"groups": 2}),
    ],
)
def test_the_type_rule_refuses_windows_that_do_not_fit(filters, changes):
    with pytest.raises(CompilerError):
        convolution(filters, (1, 4, 5), PLAIN._replace(**changes))


def test_padding_needs_a_zero():
    with pytest.raises(CompilerError):
        convolution((2, 4, 3), (1, 4, 5), PLAIN, as_dtype("e8m0fnu"))
