"""What an ONNX file can express: which options, and which nodes in which format and opset."""

from onnx import TensorProto
from onnx.defs import OpSchema

from narrowcast.analysis.writer.element_types import FIXED_OUTPUTS, parameter_at, type_code
from narrowcast.analysis.writer.operations import Operation, Program
from narrowcast.analysis.writer.upgrades import NEWEST_TARGET
from narrowcast.errors import UnsupportedError
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, Format, as_format
from narrowcast.importer.functions import domain_name, find_schema
from narrowcast.passes.assign import Narrowing

OPERAND_FORMATS = (as_format("e4m3fn"), as_format("e5m2"))
BFLOAT16_OPSET = 13
FLOAT8_OPSET = 19

TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype", "precision", "softmax_precision")
"""With one of these a node names a type itself, whatever the types of its inputs."""

_HAVE_SCALES = {
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "DequantizePacked"),
    *("QLinearConv", "QLinearMatMul"),
}


def check_writable(narrowing: Narrowing) -> None:
    """Refuse the options that `narrow` can simulate and a file cannot ask of a runtime."""
    fmt, operands = narrowing.fmt, narrowing.operands
    if fmt not in (FLOAT16, BFLOAT16) and not (fmt == FLOAT32 and operands):
        raise UnsupportedError(
            f"cannot write a model in {fmt}: the only narrow formats in which ONNX operators "
            "compute are f16 and bf16. For 8 bits, use one of those with operands e4m3fn or e5m2"
        )
    if operands is not None and operands not in OPERAND_FORMATS:
        raise UnsupportedError(
            f"cannot write operands in {operands}: the file has one QuantizeLinear scale for each "
            "tensor, in e4m3fn or e5m2"
        )
    if narrowing.saturate:
        raise UnsupportedError("cannot write saturate: ONNX's 16-bit arithmetic overflows to Inf")
    if narrowing.accumulate not in (None, FLOAT32):
        raise UnsupportedError(
            f"cannot write accumulate={narrowing.accumulate}: ONNX leaves the format of sums to "
            "the runtime"
        )


def unwritable_ids(program: Program, fmt: Format) -> frozenset[int]:
    return frozenset(
        operation.node.source.id
        for operation in program.operations
        if operation.role == "compute" and first_opset(program, operation, fmt) is None
    )


def first_opset(program: Program, operation: Operation, fmt: Format) -> int | None:
    """The oldest standard opset, from the model's on, in which a node can work in `fmt`."""
    current = program.opset
    if not program.has_floats(operation):
        return current
    targets = range(current, max(current, NEWEST_TARGET) + 1)
    return next((opset for opset in targets if admits(program, operation, fmt, opset)), None)


def admits(program: Program, operation: Operation, fmt: Format, opset: int) -> bool:
    """Whether a node's float data and results can be `fmt`, while its positions stay wide."""
    proto, node = operation.proto, operation.node
    data, results = program.floats(operation.data), program.floats(operation.results)
    if is_quantized(program, operation) or any(x.name in TYPE_ATTRIBUTES for x in proto.attribute):
        return False
    inputs = [at for at, x in enumerate(node.inputs) if x in data and at not in node.positions]
    outputs = [at for at, x in enumerate(operation.outputs) if x in results and x in program.read]
    schema = None if domain_name(proto.domain) else find_schema("", proto.op_type, opset)
    if schema is None:  # onnxruntime has its own operators in f16, and few of them in bf16.
        return fmt != BFLOAT16 and FIXED_OUTPUTS.get(proto.op_type, {}).keys().isdisjoint(outputs)
    narrow = {parameter_at(schema.inputs, at).type_str for at in inputs}
    if proto.op_type == "ConstantOfShape":  # Its data is an attribute.
        narrow = {schema.outputs[0].type_str}
    others = {
        parameter_at(schema.inputs, at).type_str
        for at, name in enumerate(node.inputs)
        if name and at not in inputs
    }
    follows = all(parameter_at(schema.outputs, at).type_str in narrow for at in outputs)
    return follows and narrow.isdisjoint(others) and narrow <= _variables_for(schema, fmt)


def _variables_for(schema: OpSchema, fmt: Format) -> set[str]:
    name = f"tensor({TensorProto.DataType.Name(type_code(fmt)).lower()})"
    return {name} | {
        x.type_param_str for x in schema.type_constraints if name in x.allowed_type_strs
    }


def is_quantized(program: Program, operation: Operation) -> bool:
    """Its scales were calibrated as they are, and its codes' types are part of its meaning."""
    types = map(program.types.element, (*operation.data, *operation.results))
    has_codes = any(isinstance(dtype, Format) and dtype.bits < 16 for dtype in types)
    return operation.proto.op_type in _HAVE_SCALES or (has_codes and operation.role != "cast")
