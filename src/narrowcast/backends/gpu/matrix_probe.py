"""A trial of a kernel of matrix instructions against its unit's emulation, before its first use.

The instructions' layouts, and some of the units' rules, come from manuals and papers. So each form
of the kernel must give the emulation's bits on this very device, or it is not used there.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from narrowcast.backends.gpu.schedule.kernels import GpuMatrixKernel
from narrowcast.backends.gpu.schedule.matrices import lower_matrix
from narrowcast.backends.registry import backend_of
from narrowcast.formats import FLOAT32, Data, Format
from narrowcast.formats.units import MatrixUnit
from narrowcast.ir import Graph, make, placeholder
from narrowcast.schedule.methods import ProductMethod, emitted_by
from narrowcast.schedule.plans import unit_plan

Run = Callable[[Graph, Sequence[Data], ProductMethod], Data]
"""Gives a graph's one result, as the device computes it by this method."""

_KINDS = ("ordinary", "widely spread", "sparse", "subnormal", "tiny", "huge", "infinite or NaN")
"""The lines of each operand take turns at these."""
_SHORT = 8
"""The product is this much smaller than a tile, so that it has edges."""


def disagreement(kernel: GpuMatrixKernel, run: Run) -> str | None:
    """How the device's results differ from the emulation's in a kernel of this form, if at all."""
    instruction, tile, fmt = kernel.instruction, kernel.tile, kernel.instruction.operands
    depth = (tile.stages + 1) * kernel.depth + _SHORT  # Every stage is used again.
    a, b = _codes(fmt, tile.rows - _SHORT, depth), _codes(fmt, tile.columns - _SHORT, depth)[::-1]
    a = np.array(a, order="C" if kernel.a.along_depth else "F")
    b = np.array(b, order="C" if kernel.b.along_depth else "F").T
    inputs = placeholder(fmt, a.shape), placeholder(fmt, b.shape)
    product = make("dot", *inputs, accumulator=FLOAT32, unit=MatrixUnit(instruction.unit))
    graph = Graph(inputs, (product,))

    lower = emitted_by(partial(lower_matrix, instruction=instruction, tile=tile))
    actual = run(graph, (a, b), ProductMethod("probe", bool, lower, unit_plan, follows_units=True))
    (expected,) = backend_of("cpu").compile(graph, strides_of((a, b)), "cpu", None)((a, b))
    both_nan = np.isnan(actual.view(np.float32)) & np.isnan(expected.view(np.float32))
    rows, columns = np.nonzero((actual != expected) & ~both_nan)
    if not rows.size:
        return None
    kinds = rows % len(_KINDS), (b.shape[1] - 1 - columns) % len(_KINDS)
    at = np.argmin(np.maximum(*kinds))
    place = rows[at], columns[at]
    return (
        f"{rows.size} of {actual.size} results differ. The plainest, of {_KINDS[kinds[0][at]]} and "
        f"{_KINDS[kinds[1][at]]} values at [{place[0]}, {place[1]}], is {actual[place]:#010x} and "
        f"should be {expected[place]:#010x}"
    )


def strides_of(arguments: Sequence[Data]) -> list[tuple[int, ...]]:
    return [tuple(stride // x.itemsize for stride in x.strides) for x in arguments]


def _codes(fmt: Format, lines: int, depth: int) -> Data:
    """From a fixed scramble. Products of tiny values reach float32's subnormals, where the format
    has the range, and sums of huge ones overflow."""
    count = np.arange(1, lines * depth + 1, dtype=np.uint64).reshape(lines, depth)
    noise = ((count**3 * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)).astype(np.int64)
    fraction, sign, choice = noise % 2**fmt.mantissa_bits, noise >> 12 & 1, noise >> 13
    top, bias = 2**fmt.exponent_bits - 1, fmt.bias
    ordinary = bias - 2 + choice % 4
    fields = [
        ordinary,
        bias - 14 + choice % 24,
        ordinary,
        choice % 2,
        max(bias - 72, 0) + choice % 6,
        min(bias + 59, top - 4) + choice % 4,
        np.where(choice % depth == 0, top, ordinary),
    ]
    kind = np.arange(lines)[:, None] % len(_KINDS)
    field = np.choose(kind, fields)
    fraction = np.where((field == top) & (noise % 4 > 0), 0, fraction)
    is_zero = (kind == _KINDS.index("sparse")) & (noise >> 20 & 15 > 0)
    magnitude = np.where(is_zero, 0, field << fmt.mantissa_bits | fraction)
    return np.asarray(sign << fmt.magnitude_bits | magnitude, fmt.storage)
