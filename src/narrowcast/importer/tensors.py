"""ONNX's element types, tensors and attributes, as narrowcast's."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto

from narrowcast.errors import Error, ModelError, UnsupportedError
from narrowcast.formats import DType, as_dtype
from narrowcast.ir import Node, constant
from narrowcast.trace import stored


def element_type(code: int) -> DType:
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise ModelError(f"expected an ONNX element type; got the code {code}")
    try:
        return as_dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except Error:
        raise UnsupportedError(
            f"tensors of type {TensorProto.DataType.Name(code)} are not supported"
        ) from None


def tensor_constant(tensor: TensorProto) -> Node:
    dtype = element_type(tensor.data_type)
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(f"tensor {tensor.name!r} has external data; load the model by its path")
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from None
    if array.size != math.prod(tensor.dims):
        raise ModelError(f"tensor {tensor.name!r} is damaged: its shape is {list(tensor.dims)}")
    return constant(stored(array).data, dtype)


def attribute_value(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def constant_of(node: onnx.NodeProto) -> Node:
    """The value of a `Constant` node."""
    match [(attribute.name, attribute_value(attribute)) for attribute in node.attribute]:
        case [("value", tensor)]:
            return tensor_constant(tensor)
        case [("value_float" | "value_floats", numbers)]:
            return constant(*stored(np.array(numbers, np.float32))[:2])
        case [("value_int" | "value_ints", numbers)]:
            return constant(*stored(np.array(numbers, np.int64))[:2])
    names = [attribute.name for attribute in node.attribute]
    raise UnsupportedError(f"expected a Constant with one dense numeric value; got {names}")
