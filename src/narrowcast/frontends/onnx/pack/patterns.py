"""The nodes by which an engine reads a packed weight. Each pattern is one that it runs fast.

Where an engine has no kernel for the codes, plain arithmetic on constants unpacks them, which it
folds as it loads the model. The file is then as small, and the weight takes its full memory.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from onnx import NodeProto, helper

from narrowcast.api.program import Offer
from narrowcast.formats import BFLOAT16, FLOAT32, DType
from narrowcast.formats.weights import PackedWeight, WeightFormat, as_weight_format
from narrowcast.frontends.onnx.operators.fused_layers import MICROSOFT
from narrowcast.frontends.onnx.pack.finding import Found, Reader
from narrowcast.frontends.onnx.write.builder import Initializers, Nodes
from narrowcast.frontends.onnx.write.element_types import type_code
from narrowcast.frontends.onnx.write.upgrades import add_upgraded
from narrowcast.frontends.onnx.write.weights import Elements, numpy_type
from narrowcast.transforms.precision.engines import KERNEL_BLOCKS, Engine

_BLOCKS = (32, 64, 128)
_FAST_BLOCKS = (64, 128)
"""For a product. With zero points, smaller blocks take a quarter longer or more for one row."""

_INT8_ACTIVATIONS = 4
"""The `accuracy_level` without which onnxruntime's CPU provider is 5 to 200 times slower."""

_FP8, _NVFP4 = as_weight_format("e4m3fn"), as_weight_format("nvfp4")


class Unpacked:
    """The pattern that suits any engine. An instance writes one weight, into one model."""

    opset = 0
    """The oldest that has its nodes."""

    def __init__(
        self, name: str, packed: PackedWeight, nodes: Nodes, initializers: Initializers, opset: int
    ) -> None:
        """`nodes` come first in the main graph, and take whatever reads only constants."""
        self.name, self.packed, self.nodes, self._initializers = name, packed, nodes, initializers
        self._opset, self.fmt = opset, packed.fmt
        self.rows, self.depth = packed.codes.shape
        self.block, self.blocks = self.fmt.block(self.depth), packed.scales.shape[1]
        self._made: dict[object, str] = {}

    @classmethod
    def offer(cls, found: Found, fmt: WeightFormat) -> Offer:
        rows, depth = found.weight.shape
        block, blocks = fmt.block(depth), -(-depth // fmt.block(depth))
        zero_points = -(-blocks * fmt.bits // 8) * fmt.has_zero_points
        codes = -(-blocks * block * fmt.bits // 8)
        size = rows * (codes + blocks * fmt.scale.bits // 8 + zero_points)
        return Offer(fmt, size, is_unpacked=True)

    def read_by(self, reader: Reader, node: NodeProto, dtype: DType) -> list[NodeProto]:
        """What stands in the place of `node`, whose operands are in `dtype`."""
        key = (reader.shape, reader.is_transposed, dtype)
        node.input[reader.at] = self.once(key, lambda: self.operand(reader, dtype))
        return [node]

    def operand(self, reader: Reader, dtype: DType) -> str:
        if reader.is_transposed:
            return self.in_type(self.nodes.add("Transpose", [self._matrix], perm=[1, 0]), dtype)
        return self.in_type(self.reshaped(self._matrix, *reader.shape), dtype)

    def once(self, key: object, make: Callable[[], str]) -> str:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def stored(self, values: Elements, part: str) -> str:
        name = self.nodes.names.fresh(f"{self.name}_{part}")
        return self._initializers.add(np.ascontiguousarray(values), name)

    def constant(self, values: Elements) -> str:
        return self.stored(values, "constant")

    def reshaped(self, x: str, *shape: int) -> str:
        return self.nodes.add("Reshape", [x, self.constant(np.array(shape, np.int64))])

    def in_type(self, x: str, dtype: DType, own: DType = FLOAT32) -> str:
        return x if dtype == own else self.nodes.add("Cast", [x], to=type_code(dtype))

    @cached_property
    def codes(self) -> str:
        """Unsigned, as bytes, in whole blocks: as `MatMulNBits` has them, if a block allows."""
        offset = np.uint8(0 if self.fmt.has_zero_points else 2 ** (self.fmt.bits - 1))
        missing = self.blocks * self.block - self.depth
        codes = np.pad(self.packed.codes.view(np.uint8) + offset, [(0, 0), (0, missing)])
        data = _as_bytes(codes, self.fmt.bits)
        shape = (self.rows, self.blocks, -1) if self.block % 2 == 0 else data.shape
        return self.stored(data.reshape(shape), "codes")

    @cached_property
    def zero_points(self) -> list[str]:
        given = self.packed.zero_points
        return (
            [] if given is None else [self.stored(_as_bytes(given, self.fmt.bits), "zero_points")]
        )

    def scales(self, dtype: DType) -> str:
        """They are stored in 16 bits. An engine folds the cast before it prepares its kernels."""
        stored = self.once("scales", lambda: self.stored(self.packed.scales, "scales"))
        return self.once(dtype, lambda: self.in_type(stored, dtype, self.fmt.scale))

    @cached_property
    def _matrix(self) -> str:
        add, shape, length = self.nodes.add, (self.rows, self.blocks), self.blocks * self.block
        zero_points = self.constant(np.array(2 ** (self.fmt.bits - 1), np.float32))
        for given in self.zero_points:
            zero_points = self.reshaped(self._numbers(given, self.blocks), *shape, 1)
        codes = self.reshaped(self._numbers(self.codes, length), *shape, self.block)
        scales = self.reshaped(self.scales(FLOAT32), *shape, 1)
        values = add("Mul", [add("Sub", [codes, zero_points]), scales])
        return self._cut(values, length, self.depth)

    def _numbers(self, data: str, length: int) -> str:
        """Rows of codes in float32. Arithmetic splits a byte, since old opsets have no shifts."""
        add, numbers = self.nodes.add, self.nodes.add("Cast", [data], to=type_code(FLOAT32))
        if self.fmt.bits == 8:
            return numbers
        pairs, base = self.reshaped(numbers, self.rows, -1, 1), self.constant(np.array(16, "f4"))
        high = add("Floor", [add("Div", [pairs, base])])
        low = add("Sub", [pairs, add("Mul", [high, base])])
        return self._cut(add("Concat", [low, high], axis=2), length + length % 2, length)

    def _cut(self, x: str, length: int, wanted: int) -> str:
        rows, bounds = self.reshaped(x, self.rows, length), {"starts": [0], "ends": [wanted]}
        if length == wanted:
            return rows
        return add_upgraded(self.nodes, "Slice", rows, self._opset, FLOAT32, axes=[1], **bounds)


class Kernels(Unpacked):
    """onnxruntime's own operators. A table and a product that are tied read the same bytes."""

    accuracy_level = 0

    @classmethod
    def offer(cls, found: Found, fmt: WeightFormat) -> Offer:
        rounds = cls.accuracy_level and any(map(_is_plain_product, found.readers))
        is_unpacked = not all(x.role == "table" or _is_plain_product(x) for x in found.readers)
        return Offer(fmt, super().offer(found, fmt).size, is_unpacked, fmt.size if rounds else None)

    def read_by(self, reader: Reader, node: NodeProto, dtype: DType) -> list[NodeProto]:
        if reader.role == "table":
            table = self.once("table", lambda: self.reshaped(self.codes, self.rows, -1))
            inputs = [table, node.input[1], self.scales(dtype), *self.zero_points]
            return [
                self._node("GatherBlockQuantized", node, inputs, gather_axis=0, quantize_axis=1)
            ]
        if not _is_plain_product(reader):
            return super().read_by(reader, node, dtype)
        inputs = [node.input[0], self.codes, self.scales(dtype), *self.zero_points]
        sizes = {"K": self.depth, "N": self.rows, "accuracy_level": self.accuracy_level}
        product = self._node("MatMulNBits", node, inputs, **sizes)
        if not any(node.input[2:]):
            return [product]
        product.output[0] = unbiased = self.nodes.names.fresh(f"{node.output[0]}_unbiased")
        name = self.nodes.names.fresh(f"{node.output[0]}/Add")
        return [product, helper.make_node("Add", [unbiased, node.input[2]], node.output, name)]

    def _node(self, op: str, old: NodeProto, inputs: list[str], **attributes: Any) -> NodeProto:
        attributes |= {"bits": self.fmt.bits, "block_size": self.block}
        node = helper.make_node(op, inputs, old.output, old.name, domain=MICROSOFT, **attributes)
        node.metadata_props.extend(old.metadata_props)
        return node


class IntegerKernels(Kernels):
    accuracy_level = _INT8_ACTIVATIONS


class Dequantized(Unpacked):
    """TensorRT's: `DequantizeLinear` of signed codes, whose scales have the product's type."""

    opset = 21

    @classmethod
    def offer(cls, found: Found, fmt: WeightFormat) -> Offer:
        rows, depth = found.weight.shape
        scales = depth // fmt.block(depth) * (fmt.scale if fmt == _NVFP4 else found.weight.fmt).bits
        return Offer(fmt, rows * (depth * fmt.bits + scales) // 8, is_unpacked=False)

    def operand(self, reader: Reader, dtype: DType) -> str:
        codes, scales = self.packed.codes, self.packed.scales.astype(numpy_type(dtype))
        if self.fmt.bits == 4:
            codes = codes.astype(ml_dtypes.int4)
        if reader.is_transposed:
            codes, scales = codes.T, scales.T
        if self.fmt.size:
            layout = {"axis": int(not reader.is_transposed), "block_size": self.block}
        else:
            layout, scales = {"axis": int(reader.is_transposed)}, scales.reshape(-1)
        inputs = [self.stored(codes, "codes"), self.stored(scales, "scales")]
        return self.nodes.add("DequantizeLinear", inputs, "", **layout)


class TwiceDequantized(Dequantized):
    """TensorRT's NVFP4: the blocks' scales are codes themselves, under the tensor's scale."""

    opset = 23

    def operand(self, reader: Reader, dtype: DType) -> str:
        packed, add = self.packed, self.nodes.add
        assert packed.tensor_scale is not None
        name = self.nodes.names.fresh(f"{self.name}_tensor_scale")
        outer = self._initializers.add(packed.tensor_scale.reshape(()), name)
        scales = add("DequantizeLinear", [self.stored(packed.scales, "scales"), outer])
        inputs = [self.stored(packed.codes, "codes"), scales]
        matrix = self.in_type(
            add("DequantizeLinear", inputs, axis=-1, block_size=self.block), dtype
        )
        return add("Transpose", [matrix], perm=[1, 0]) if reader.is_transposed else matrix


def pattern_for(engine: Engine, found: Found, fmt: WeightFormat) -> type[Unpacked] | None:
    """None if the engine would not run this weight fast in `fmt`."""
    is_whole = found.weight.shape[1] % (fmt.size or 1) == 0
    if engine.has_packed_kernels:
        if not (is_whole and fmt.size in KERNEL_BLOCKS):
            return Unpacked
        return IntegerKernels if engine.rounds_activations else Kernels
    if is_whole and all(x.role == "factor" for x in found.readers) and is_offered(engine, fmt):
        return TwiceDequantized if fmt == _NVFP4 else Dequantized
    return None if fmt.floats else Unpacked


def is_offered(engine: Engine, fmt: WeightFormat) -> bool:
    """Whether the engine has a product in this format."""
    if engine.has_packed_kernels:
        return fmt.floats is None
    if fmt.floats:
        return fmt.floats in (_FP8.floats, _NVFP4.floats)
    return not fmt.has_zero_points and fmt.size in ((64, 128) if fmt.bits == 4 else (None,))


def family_of(engine: Engine, found: Found, fmt: WeightFormat) -> list[WeightFormat]:
    """The variants of an integer format that are worth choosing among."""
    roles, depth = set(found.weight.readers.values()), found.weight.shape[1]
    sizes: list[int | None] = [x for x in _BLOCKS if depth % x == 0]
    if "factor" in roles:
        sizes = [x for x in sizes if x in _FAST_BLOCKS] or sizes
    is_quicker_unpacked = engine.rounds_activations and fmt.bits == 8 and "table" not in roles
    if not engine.has_packed_kernels or roles == {"filter"} or is_quicker_unpacked or not sizes:
        sizes.append(None)
    may_be_unsigned = (True,) if fmt.has_zero_points else (False, True)[: 1 + (fmt.bits == 4)]
    variants = [replace(fmt, size=x, has_zero_points=y) for x in sizes for y in may_be_unsigned]
    if not engine.has_packed_kernels and "factor" in roles:
        return [x for x in variants if is_offered(engine, x)] or variants
    return variants


def with_scales_for(found: Found, fmt: WeightFormat) -> WeightFormat:
    """A kernel takes its scales in the type of its activations, which must hold them."""
    return replace(fmt, scale=BFLOAT16) if found.weight.fmt == BFLOAT16 and fmt != _NVFP4 else fmt


def _is_plain_product(reader: Reader) -> bool:
    attributes = reader.operation.node.attributes
    return reader.role == "factor" and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1


def _as_bytes(codes: Elements, bits: int) -> Elements:
    """Each row starts on a byte, and a byte's low half comes first."""
    if bits == 8:
        return codes
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return np.asarray(codes[:, ::2] | codes[:, 1::2] << 4)
