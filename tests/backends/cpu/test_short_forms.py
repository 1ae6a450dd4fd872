"""The short forms of rounding hold for every pair of values in their range, and end there."""

import operator
from functools import cache

import numpy as np
import pytest
from bits import assert_same_bits, run_on, runnable_targets

import narrowcast as nc
from narrowcast.backends.cpu import build
from narrowcast.backends.cpu.codegen import kernel as codegen
from narrowcast.backends.cpu.runtime.loader import Library
from narrowcast.backends.cpu.schedule import calls
from narrowcast.backends.llvm.builder import module_text
from narrowcast.backends.llvm.machine_code import to_object
from narrowcast.formats import BFLOAT16
from narrowcast.formats.rounding import decode

FORMATS = [
    BFLOAT16,
    nc.Format(6, 9),
    nc.Format(5, 4),
    nc.Format(9, 6),
    nc.Format(8, 7, bias=120),
    nc.Format(7, 8, bias=40, specials="fn"),
    nc.Format(5, 10, bias=12, specials="finite"),
    nc.Format(4, 10),
    nc.Format(8, 1),
]
OPERATIONS = [operator.add, operator.sub, operator.mul]
CHAINS = [
    lambda a, b, c: ((a * b + c) * (a - b) + a) * b,
    lambda a, b, c: a * b + b * c,
    lambda a, b, c: -(a - b) - abs(c * 0.5),
    lambda a, b, c: c - a * b,
    lambda a, b, c: (a * b - c) * 3,
]


@nc.jit
def same(a, b):
    return ((a == b) & (np.signbit(a) == np.signbit(b))).all()


@pytest.fixture(autouse=True)
def short_streams(monkeypatch):
    monkeypatch.setattr(calls, "LONG_STREAM", 256)


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("fmt", [*FORMATS, nc.Format(4, 11)], ids=str)
def test_chains_on_values_in_and_out_of_range(chain, fmt):
    """Each stretch has zeros and cancellations, and every second one a value at an edge."""
    generator, info = np.random.default_rng(0), nc.finfo(fmt)
    least = info.smallest_normal
    edges = [-0.0, np.inf, np.nan, info.max, -info.max / 8, least, -least / 4]
    edges += [x * 2.0**power for power in (-100, -41, -27, -13, 6, 14, 27, 60) for x in (1, -1)]
    numbers = generator.normal(size=(3, 2 * len(edges), 1536))
    numbers[..., ::3] = numbers[..., ::3].round() + 0.0
    numbers[:, ::2, 700] = numbers[0, ::2, 9] = edges
    arrays = [nc.asarray(x.ravel()[:-5], fmt) for x in numbers]
    expected = nc.jit(chain, device="reference")(*arrays)
    assert_same_bits(nc.jit(chain)(*arrays), expected)


@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.name)
@pytest.mark.parametrize("fmt", FORMATS[:2], ids=str)
def test_on_every_vector_width(fmt, target):
    arrays = [nc.asarray(x, fmt) for x in np.random.default_rng(0).normal(size=(3, 4000))]
    expected = nc.jit(CHAINS[0], device="reference")(*arrays)
    assert_same_bits(run_on(target, CHAINS[0], *arrays), expected)


@pytest.fixture
def without_a_second_try(monkeypatch):
    """Short forms alone: a stretch that strays is zeroed. Gives the ranges of such kernels."""
    ranges, usual = [], build.load_kernel

    def zeroed(row, first, last):
        destination = list(row.operands.values())[-1].pointer
        with row.builder.loop(first, last) as index:
            destination[index] = row.builder.constant(0, destination.dtype)

    @cache
    def load(kernel, target):
        if not getattr(kernel, "safe_range", None):
            return usual(kernel, target)
        with monkeypatch.context() as patched:
            patched.setattr(codegen, "_stream", zeroed)
            text = module_text(codegen.emit_kernel(kernel, target))
        ranges.append(kernel.safe_range)
        return Library(to_object(text, target), "kernel")

    monkeypatch.setattr(build, "load_kernel", load)
    return ranges


@pytest.mark.parametrize("every", [13, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_last", [True, False])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_all_pairs_in_range(fmt, operation, is_last, every, without_a_second_try):
    """The last step keeps the sign of a zero. One before a sum does not, and is shorter."""

    def short(x, y, zero):
        return operation(x, y) if is_last else operation(x, y) + zero

    # No short form has a maximum, so this takes the ordinary ones, which have checks of their own.
    ordinary = nc.jit(lambda *operands: np.maximum(short(*operands), -fmt.max))
    alone, zero = nc.jit(short), nc.asarray(0, fmt)
    alone(nc.asarray(np.ones((2, 1)), fmt), nc.asarray(np.ones(384), fmt), zero)
    [(_, high, low, _)] = without_a_second_try
    values = np.unique(decode(np.arange(2**fmt.bits, dtype=np.uint16), fmt).astype(float)) + 0.0
    is_large_enough = (values == 0) | (abs(values) >= (2.0**low if low else 0))
    values = values[is_large_enough & (abs(values) < 2.0**high)]
    exponents = np.frexp(values)[1]
    for exponent in np.unique(exponents)[::every]:
        x, y = values[exponents == exponent][::every], values
        if operation is operator.mul and not low:  # Products are checked too.
            y = y[abs(y) * abs(x).max() < 2.0**high]
        x, y = nc.asarray(x[:, None], fmt), nc.asarray(np.resize(y, y.size + -y.size % 384), fmt)
        assert same(alone(x, y, zero), ordinary(x, y, zero)), exponent
