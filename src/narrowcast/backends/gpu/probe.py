"""A trial of a device's arithmetic, since an OpenCL driver can claim more than it does."""

from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.errors import DeviceError
from narrowcast.formats import FLOAT32, FLOAT64, Data, Format
from narrowcast.formats.dtypes import UINT8
from narrowcast.ir import Graph, constant, make, math_mode, placeholder
from narrowcast.reference import interpret

_FAULTS = (
    "flushes subnormals",
    "approximates division",
    "approximates sqrt",
    "fuses products with sums",
    "rounds twice in fma",
)
_SAMPLES = 1024
_SHAPE = (len(_FAULTS) * _SAMPLES,)


def require_exact_arithmetic(name: str, run: Callable[[Graph, Sequence[Data]], Data]) -> None:
    """`run` gives a graph's one result, as the device computes it."""
    faults = []
    for fmt in (FLOAT32, FLOAT64):
        graph, arguments = _trial(fmt), _arguments(fmt)
        wrong = run(graph, arguments) != interpret(graph, arguments)[0]
        faults += [f"{_FAULTS[number]} in {fmt}" for number in np.unique(arguments[0][wrong])]
    if faults:
        raise DeviceError(f"{name} cannot give the same bits as the CPU: it {', '.join(faults)}")


def _trial(fmt: Format) -> Graph:
    """One kernel, whose first argument says which fault each element looks for."""
    with math_mode("pedantic"):
        choice, x, y, z = (placeholder(dtype, _SHAPE) for dtype in (UINT8, fmt, fmt, fmt))
        result = product = make("multiply", x, y)
        others = (
            make("divide", x, y),
            make("sqrt", x),
            make("add", product, z),
            make("fma", x, y, z),
        )
        for number, other in enumerate(others, start=1):
            wanted = make("broadcast", constant(np.array(number, UINT8), UINT8), shape=_SHAPE)
            result = make("select", make("equal", choice, wanted), other, result)
    return Graph((choice, x, y, z), (result,))


def _arguments(fmt: Format) -> list[Data]:
    """Codes from a fixed scramble: subnormals for the first fault, and else values in [1, 2)."""
    choice = np.repeat(np.arange(len(_FAULTS), dtype=UINT8), _SAMPLES)
    noise = np.arange(1, 3 * choice.size + 1, dtype=np.uint64) ** 3 * np.uint64(0x9E3779B97F4A7C15)
    codes = (noise >> (64 - fmt.mantissa_bits)).astype(fmt.storage).reshape(3, -1)
    one = fmt.storage.type(fmt.bias << fmt.mantissa_bits)
    return [choice, codes[0] | one * (choice > 0), *(codes[1:] | one)]
