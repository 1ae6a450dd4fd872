"""Write the factors of a product in a block format, with the bits of `ops.blocks.quantize`.

A weight is stored as codes and scales. Any other factor has its scales computed in the graph, for
any shape. All of that is in float32, where no step rounds but those that the format asks for.
"""

import math
from dataclasses import replace

import numpy as np

from narrowcast.api.arrays.blocks import quantize
from narrowcast.formats import FLOAT32, Format, as_format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.frontends.onnx.write.builder import Initializers, Nodes
from narrowcast.frontends.onnx.write.element_types import type_code
from narrowcast.frontends.onnx.write.proto_graph import ProtoNode
from narrowcast.frontends.onnx.write.weights import Elements

BLOCKS_OPSET = 24
"""The first that has e8m0, and a cast to it that rounds down or up."""

_POWERS_OF_TWO = as_format("e8m0fnu")


def is_writable(fmt: BlockFormat) -> bool:
    """That opset has no 6-bit types, and rounds in a chosen direction only to a power of two."""
    has_type = not isinstance(fmt.element, Format) or fmt.element.bits in (4, 8)
    return has_type and not (fmt.tensor_scale and fmt.scale_rounding == "up")


def as_written(fmt: BlockFormat) -> BlockFormat:
    """A tensor's scale is a power of two. With any other, QuantizeLinear would divide by a rounded
    product of the two scales. The blocks' scales are floats, so they lose no digits by it."""
    return replace(fmt, tensor_scale=_POWERS_OF_TWO) if fmt.tensor_scale else fmt


def summed_axes(operation: ProtoNode) -> tuple[int, int] | None:
    """Of a matrix product's two factors. A convolution sums over windows, which are no axis."""
    attributes = operation.node.attributes
    if operation.domain or operation.proto.op_type not in ("MatMul", "Gemm"):
        return None
    return -2 if attributes.get("transA") else -1, -1 if attributes.get("transB") else -2


class BlockWriter:
    """Each method gives the name of a float32 value that has been through the format."""

    def __init__(self, fmt: BlockFormat, nodes: Nodes, initializers: Initializers) -> None:
        self._fmt, self._nodes, self._initializers = fmt, nodes, initializers

    def weight(self, values: Elements, axis: int, name: str) -> str:
        blocks = quantize(values, self._fmt, axis=axis)
        codes = self._stored(np.asarray(blocks.elements), f"{name}_codes")
        scales = self._stored(np.asarray(blocks.scales), f"{name}_scales")
        outer = None
        if blocks.tensor_scale is not None:
            outer = self._stored(
                np.asarray(blocks.tensor_scale).astype(np.float32), f"{name}_scale"
            )
        return self._dequantized(codes, self._steps(scales, outer), axis)

    def activation(self, x: str, axis: int) -> str:
        """`x` is in float32."""
        fmt, add, peaks = self._fmt, self._nodes.add, self._peaks(x, axis)
        if fmt.tensor_scale:
            finite = add("Where", [add("IsNaN", [peaks]), self._number(0), peaks])
            highest = add("ReduceMax", [finite], keepdims=0)
            outer = self._wide(self._power_of_two(highest, fmt.max * fmt.scale.max, "up"))
            ideal = add("Div", [peaks, add("Mul", [outer, self._number(fmt.max)])])
            least = self._number(fmt.scale.smallest_positive)
            scales = add("Cast", [add("Max", [ideal, least])], to=type_code(fmt.scale))
            steps = self._steps(scales, outer)
        else:
            top_binade = 2.0 ** math.floor(math.log2(fmt.max))
            top = fmt.max if fmt.scale_rounding == "up" else top_binade
            steps = self._steps(self._power_of_two(peaks, top, fmt.scale_rounding), None)
        element = type_code(fmt.element)
        codes = add(
            "QuantizeLinear", [x, steps], axis=axis, block_size=fmt.size, output_dtype=element
        )
        return self._dequantized(codes, steps, axis)

    def _peaks(self, x: str, axis: int) -> str:
        """Each block's largest magnitude, or NaN if that is not finite: an overflow must show."""
        add, size = self._nodes.add, self._integers(self._fmt.size)
        after = [add("Shape", [x], start=axis + 1)] if axis < -1 else []
        length = add("Gather", [add("Shape", [x]), self._integers(axis)])
        count = add("Div", [add("Add", [length, self._integers(self._fmt.size - 1)]), size])
        missing = add("Sub", [add("Mul", [count, size]), length])
        pads = add("Concat", [self._integers(0), missing], axis=0)
        padded = add("Pad", [add("Abs", [x]), pads, "", self._integers(axis)])
        shape = add("Concat", [add("Shape", [x], end=axis), count, size, *after], axis=0)
        blocks = add("Reshape", [padded, shape], allowzero=1)
        peaks = add("ReduceMax", [blocks, self._integers(axis)], keepdims=0)
        return add("Add", [peaks, add("Sub", [peaks, peaks])])

    def _power_of_two(self, peaks: str, top: float, rounding: str) -> str:
        ideal = self._nodes.add("Div", [peaks, self._number(top)])
        return self._nodes.add("Cast", [ideal], to=type_code(_POWERS_OF_TWO), round_mode=rounding)

    def _steps(self, scales: str, outer: str | None) -> str:
        """What a code of 1 stands for in each block. onnxruntime takes e8m0 only in a cast."""
        if outer:
            return self._nodes.add("DequantizeLinear", [scales, outer])
        wide, unit = self._wide(scales), self._fmt.unit
        return wide if unit == 1 else self._nodes.add("Mul", [wide, self._number(unit)])

    def _dequantized(self, codes: str, steps: str, axis: int) -> str:
        size = self._fmt.size
        return self._nodes.add("DequantizeLinear", [codes, steps], axis=axis, block_size=size)

    def _wide(self, x: str) -> str:
        return self._nodes.add("Cast", [x], to=type_code(FLOAT32))

    def _number(self, value: float) -> str:
        return self._stored(np.array(value, np.float32), "block_number")

    def _integers(self, value: int) -> str:
        return self._stored(np.array([value], np.int64), "block_size")

    def _stored(self, values: Elements, hint: str) -> str:
        return self._initializers.add(values, self._nodes.names.fresh(hint))
