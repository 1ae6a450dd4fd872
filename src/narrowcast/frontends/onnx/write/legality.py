"""What a file can hold, by ONNX's schemas and by the engines that it is for.

A file has one opset. The nodes that `unwritable` leaves narrow can all be so at the same one.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

from onnx import TensorProto
from onnx.defs import OpSchema

from narrowcast.errors import UnsupportedError
from narrowcast.formats import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType, Format, as_format
from narrowcast.formats.blocks import BLOCK_FORMATS, BlockFormat
from narrowcast.formats.dtypes import bit_width
from narrowcast.frontends.onnx.read.functions import find_schema
from narrowcast.frontends.onnx.write.blocks import BLOCKS_OPSET, is_writable
from narrowcast.frontends.onnx.write.element_types import FIXED_OUTPUTS, parameter_at, type_code
from narrowcast.frontends.onnx.write.engines import (
    Engines,
    having,
    having_blocks,
    is_listed,
    row_of,
)
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph, ProtoNode
from narrowcast.frontends.onnx.write.units import Unit
from narrowcast.frontends.onnx.write.upgrades import NEWEST_TARGET
from narrowcast.transforms.precision.engines import Engine
from narrowcast.transforms.precision.narrowing import Narrowing

OPERAND_FORMATS = (as_format("e4m3fn"), as_format("e5m2"))

TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype", "precision", "softmax_precision")
"""With one of these a node names a type itself, whatever the types of its inputs."""

_PACKED_WEIGHTS = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")
"""Their codes are only a way to store weights, and their scales have their activations' type."""


def check_writable(narrowing: Narrowing, engine: Engine | None = None) -> None:
    """Refuse the options that `narrow` can simulate and a file cannot ask of the engine."""
    fmt, operands = narrowing.fmt, narrowing.operands
    if fmt not in (FLOAT16, BFLOAT16) and not (fmt == FLOAT32 and operands):
        raise UnsupportedError(
            f"cannot write a model in {fmt}: the only narrow formats in which ONNX operators "
            "compute are f16 and bf16. For 8 bits, use one of those with operands e4m3fn or e5m2"
        )
    if isinstance(operands, BlockFormat):
        _check_blocks(fmt, operands, engine)
    elif operands is not None and operands not in OPERAND_FORMATS:
        raise UnsupportedError(
            f"cannot write operands in {operands}: with one QuantizeLinear scale for each tensor, "
            "expected e4m3fn or e5m2"
        )
    if narrowing.saturate:
        raise UnsupportedError("cannot write saturate: ONNX's 16-bit arithmetic overflows to Inf")
    if narrowing.unit and operands:
        raise UnsupportedError(
            f"cannot judge a file's {operands} operands on {narrowing.unit}: its runtime chooses "
            "whether to multiply their codes or their values"
        )
    if narrowing.accumulate not in (None, FLOAT32, narrowing.unit):
        raise UnsupportedError(
            f"cannot write accumulate={narrowing.accumulate}: ONNX leaves the format of sums to "
            "the runtime"
        )
    for asked, other in ((fmt, "f16"), (operands, "operands in e4m3fn")):
        if engine and isinstance(asked, Format):
            _check_format("write", asked, engine, other)


def check_runnable(original: ProtoGraph, narrowing: Narrowing | None, engine: Engine) -> None:
    """Refuse a verdict on arithmetic that the engine does not have."""
    if narrowing is None:
        types = (original.types.element(x) for node in original.computing for x in node.results)
        for fmt in {FLOAT16, BFLOAT16}.intersection(types):
            _check_format("judge", fmt, engine, "an f16 file")
        return
    if narrowing.unit:
        engine.check_card(narrowing.unit)
    _check_format("judge", narrowing.fmt, engine, "f16", is_operand=False)
    if isinstance(narrowing.operands, Format):
        _check_format("judge", narrowing.operands, engine, "operands in e4m3fn")


def _check_format(
    verb: str, fmt: Format, engine: Engine, other: str, *, is_operand: bool = True
) -> None:
    able = having(fmt) if is_operand or fmt.bits != 8 else []
    if engine.name not in able:
        others = f"the engine {' or '.join(able)}" if able else "no engine"
        raise UnsupportedError(
            f"cannot {verb} {fmt} for {engine}, which does not compute in it. "
            f"Use {other}, or {others}"
        )


def gaps(original: ProtoGraph, engine: Engine) -> Iterator[str]:
    """The operators of a model that the engine's column lacks, in the types that they have."""
    rows = (
        (row_of(node.proto), fmt)
        for node in original.computing
        for fmt in map(original.types.element, original.floats(node.results)[:1])
        if fmt in (FLOAT16, BFLOAT16, FLOAT32) and not is_quantized(original, node)
    )
    for row, fmt in dict.fromkeys(rows):
        assert isinstance(fmt, Format)
        if Engines(fmt, engine).lacking(row, fmt, original.opset):
            yield f"{row} in {fmt}"


def _check_blocks(fmt: Format, operands: BlockFormat, engine: Engine | None) -> None:
    if not is_writable(operands):
        names = ", ".join(name for name, each in BLOCK_FORMATS.items() if is_writable(each))
        raise UnsupportedError(
            f"cannot write operands in {operands}, which opset {BLOCKS_OPSET} cannot express; "
            f"expected one of {names}, or one of those MX formats with :up"
        )
    if engine and engine.name not in (able := having_blocks(fmt, operands)):
        other = f"the engine {able[0]}" if able else "no engine, for a file that is standard ONNX"
        raise UnsupportedError(
            f"cannot write {operands} operands in {fmt} for {engine}, which cannot run their "
            f"QuantizeLinear by blocks. Use operands in e4m3fn, or {other}"
        )


class Legality:
    def __init__(
        self, original: ProtoGraph, fmt: Format, engine: Engine | None, *, has_blocks: bool = False
    ) -> None:
        self._original, self.fmt, self.engines = original, fmt, Engines(fmt, engine)
        self._has_blocks = has_blocks
        self.sums_narrow = engine is not None and engine.accumulator == fmt
        """Whether a product must stand between casts to float32, to be added up in that."""

    def unwritable(self, units: Iterable[Unit]) -> dict[int, str]:
        """Why each node must stay wide: for itself, or so that its unit is still fused."""
        original = self._original
        casts = [x for x in original.operations if x.role == "cast" and is_quantized(original, x)]
        by_opset = [
            self._obstacles(original.computing + casts, opset) for opset in reversed(self._opsets)
        ]
        obstacles = min(by_opset, key=len)
        reasons = {operation.id: reason for operation, reason in obstacles.items()}
        for kind, operations, fusion in units:
            if cause := next((x for x in operations if x in obstacles), None):
                reason = f"it is in one {kind} with {cause.node.source}, and {obstacles[cause]}"
            elif engines := self._not_fusing(fusion):
                reason = f"{engines[0]} would not fuse its {kind} in {self.fmt}"
            else:
                continue
            reasons = dict.fromkeys((x.id for x in operations), reason) | reasons
        return reasons

    def oldest_opset(self, narrowed: list[ProtoNode], least: int) -> int:
        """From `least` on, the first at which all these computing nodes can be narrow."""
        opsets = [opset for opset in self._opsets if opset >= least] or [least]
        for opset in opsets:
            if not any(self.obstacle(operation, opset) for operation in narrowed):
                return opset
        operation, reason = next(iter(self._obstacles(narrowed, opsets[-1]).items()))
        raise UnsupportedError(
            f"cannot write {operation.node.source} in {self.fmt}: {reason}. Keep it wide"
        )

    def obstacle(self, operation: ProtoNode, opset: int) -> str | None:
        """Why a node's float data and results cannot be narrow, while its positions stay wide."""
        proto, fmt = operation.proto, self.fmt
        if is_quantized(self._original, operation):
            return f"{proto.op_type} works on quantized codes, whose meaning depends on its types"
        if named := [x.name for x in proto.attribute if x.name in TYPE_ATTRIBUTES]:
            return f"{proto.op_type} is given a type of its own by its attribute {named[0]}"
        if not self._is_defined(operation, opset):
            return f"ONNX does not define {proto.op_type} for {fmt}"
        if engines := self.engines.lacking(row_of(proto), fmt, opset):
            return f"{engines[0]} has no {row_of(proto)} in {fmt}"
        return None

    def _obstacles(self, operations: list[ProtoNode], opset: int) -> dict[ProtoNode, str]:
        return {x: reason for x in operations if (reason := self.obstacle(x, opset))}

    @cached_property
    def _opsets(self) -> list[int]:
        """The model's own, and each later one at which no engine loses one of its operators."""
        rows, own = {row_of(x.proto) for x in self._original.operations}, self._original.opset
        if self._has_blocks:
            return [max(own, BLOCKS_OPSET)]

        def missing(opset: int) -> set[tuple[str, str]]:
            return {(x, name) for x in rows for name in self.engines.lacking(x, FLOAT32, opset)}

        return [x for x in range(own, max(own, NEWEST_TARGET) + 1) if missing(x) <= missing(own)]

    def _not_fusing(self, row: str) -> list[str]:
        return self.engines.lacking(row, self.fmt, self._original.opset) if is_listed(row) else []

    def _is_defined(self, operation: ProtoNode, opset: int) -> bool:
        original, proto, node = self._original, operation.proto, operation.node
        data, results = original.floats(operation.data), original.floats(operation.results)
        inputs = [at for at, x in enumerate(node.inputs) if x in data and at not in node.positions]
        read = [x for x in results if x in original.read]
        outputs = [at for at, x in enumerate(operation.outputs) if x in read]
        if proto.op_type == "MeanVarianceNormalization":  # Its function's constants are float32.
            return False
        schema = None if operation.domain else find_schema("", proto.op_type, opset)
        if schema is None:  # For onnxruntime's own operators, the table stands in for a schema.
            fixed = FIXED_OUTPUTS.get(proto.op_type, {})
            return is_listed(row_of(proto)) and fixed.keys().isdisjoint(outputs)
        narrow = {parameter_at(schema.inputs, at).type_str for at in inputs}
        if proto.op_type == "ConstantOfShape":  # Its data is an attribute.
            narrow = {schema.outputs[0].type_str}
        others = {
            parameter_at(schema.inputs, at).type_str
            for at, name in enumerate(node.inputs)
            if name and at not in inputs
        }
        follows = all(parameter_at(schema.outputs, at).type_str in narrow for at in outputs)
        return follows and narrow.isdisjoint(others) and narrow <= _variables_for(schema, self.fmt)


def _variables_for(schema: OpSchema, fmt: Format) -> set[str]:
    name = f"tensor({TensorProto.DataType.Name(type_code(fmt)).lower()})"
    return {name} | {
        x.type_param_str for x in schema.type_constraints if name in x.allowed_type_strs
    }


def is_quantized(original: ProtoGraph, operation: ProtoNode) -> bool:
    """Its scales were calibrated as they are, and its codes' types are part of its meaning."""
    op = operation.proto.op_type
    if operation.role == "cast":  # onnxruntime's CUDA provider has these for float32 and few else.
        source, result = map(original.types.element, (operation.data[0], *operation.results))
        return _float_bits(source) < 8 or _float_bits(result) <= 8
    if operation.role != "compute" or op in _PACKED_WEIGHTS:
        return False
    types = map(original.types.element, (*operation.data, *operation.results))
    has_codes = any(x is not None and x != BOOL and bit_width(x) <= 8 for x in types)
    return has_codes or op in ("QuantizeLinear", "DequantizeLinear")


def _float_bits(dtype: DType | None) -> float:
    return dtype.bits if isinstance(dtype, Format) else math.inf
