"""ONNX's types, tensors and attributes, as narrowcast's."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, SparseTensorProto, TensorProto

from narrowcast.errors import AllocationError, Error, ModelError, UnsupportedError
from narrowcast.formats import Data, DType, as_dtype, storage
from narrowcast.formats.dtypes import bit_width
from narrowcast.formats.rounding import decode
from narrowcast.frontends.onnx.read.external import ExternalData, is_external
from narrowcast.frontends.onnx.read.functions import every_node
from narrowcast.frontends.onnx.read.nodes import ValueType
from narrowcast.frontends.onnx.read.setting_aside import mapped_alone
from narrowcast.ir import Node, constant
from narrowcast.ir.primitives import check_shape
from narrowcast.support.limits import require_memory
from narrowcast.support.memory import release_pages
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


def input_type(value: onnx.ValueInfoProto) -> ValueType:
    if not value.type.HasField("tensor_type"):
        kind = value.type.WhichOneof("value")
        raise UnsupportedError(f"expected input {value.name!r} to be a tensor; got {kind}")
    tensor = value.type.tensor_type
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ValueType(element_type(tensor.elem_type), shape)


def declared_type(value: onnx.ValueInfoProto) -> ValueType | None:
    return input_type(value) if value.type.tensor_type.elem_type else None


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Exporters also write -1, "?" and "None" for a size that is free."""
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    name = str(dimension.dim_param)
    return name if name.isidentifier() and name != "None" else None


def tensor_constant(tensor: TensorProto, external: ExternalData | None = None) -> Node:
    dtype = element_type(tensor.data_type)
    if is_external(tensor) and external is None:
        raise ModelError(f"tensor {tensor.name!r} has external data; load the model by its path")
    _check_dimensions(tensor.name, tensor.dims)
    contents = None
    if external and is_external(tensor):
        contents = external.contents(tensor, byte_count(tensor))
    try:
        if external and contents is None:
            contents = external.contents_aside(tensor)
        if contents is None:
            array = onnx.numpy_helper.to_array(tensor)
        else:
            array = _from_file(contents, tensor, dtype)
    except (ValueError, TypeError, OverflowError, IndexError) as error:
        raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from None
    return constant(stored(array).data, dtype)


def _check_dimensions(name: str, dimensions: Iterable[int]) -> None:
    try:
        check_shape(tuple(dimensions))
    except Error as error:
        raise ModelError(f"tensor {name!r} is damaged: {error}") from None


def element_count(tensor: TensorProto) -> int:
    """The sizes are checked first: multiplying a hundred thousand of them would take minutes."""
    _check_dimensions(tensor.name, tensor.dims)
    return math.prod(tensor.dims)


def byte_count(tensor: TensorProto) -> int:
    return -(-element_count(tensor) * bit_width(element_type(tensor.data_type)) // 8)


def weight_bytes(model: onnx.ModelProto) -> int:
    return sum(map(byte_count, every_tensor(model)))


def store_raw(tensor: TensorProto) -> None:
    """Turn a tensor's list of numbers, if it has one, into bytes."""
    for name in ("float_data", "double_data", "int32_data", "int64_data", "uint64_data"):
        if getattr(tensor, name):
            tensor.raw_data = onnx.numpy_helper.from_array(
                onnx.numpy_helper.to_array(tensor)
            ).raw_data
            tensor.ClearField(name)


def _from_file(contents: Data, tensor: TensorProto, dtype: DType) -> Data:
    """A view of the file, unless several elements share a byte."""
    if bit_width(dtype) < 8:
        require_memory(3 * math.prod(tensor.dims), f"tensor {tensor.name!r}, unpacked")
        packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(contents))
        release_pages(contents)
        return mapped_alone(onnx.numpy_helper.to_array(packed))
    return contents.view(storage(dtype).newbyteorder("<")).reshape(tuple(tensor.dims))


def sparse_constant(sparse: SparseTensorProto, external: ExternalData | None) -> Node:
    """Indices are either flat, or one row of coordinates for each value."""
    values, indices = (tensor_constant(x, external) for x in (sparse.values, sparse.indices))
    at, name = decode(indices["value"].data, indices.dtype), sparse.values.name
    _check_dimensions(name, sparse.dims)
    nbytes = math.prod(sparse.dims) * storage(values.dtype).itemsize
    require_memory(nbytes, f"sparse tensor {name!r}, made dense")
    try:
        dense = np.zeros(tuple(sparse.dims), storage(values.dtype))
        flat = np.ravel_multi_index(np.atleast_2d(at.T), dense.shape if at.ndim > 1 else dense.size)
        dense.reshape(-1)[flat] = values["value"].data.reshape(flat.shape)
    except (ValueError, TypeError) as error:
        raise ModelError(f"sparse tensor {name!r} is damaged: {error}") from None
    except MemoryError:
        raise AllocationError(f"sparse tensor {name!r} does not fit in memory") from None
    return constant(dense, values.dtype)


def initializers(graph: onnx.GraphProto, external: ExternalData | None) -> dict[str, Node]:
    dense = {each.name: tensor_constant(each, external) for each in graph.initializer}
    return dense | {x.values.name: sparse_constant(x, external) for x in graph.sparse_initializer}


def attribute_value(attribute: AttributeProto, external: ExternalData | None = None) -> Any:
    """Strings are decoded, and tensors become constants."""
    match attribute.type:
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        case AttributeProto.TENSOR:
            return tensor_constant(attribute.t, external)
        case AttributeProto.SPARSE_TENSOR:
            return sparse_constant(attribute.sparse_tensor, external)
    if attribute.ref_attr_name:
        raise ModelError(f"attribute {attribute.name!r} refers to another, outside any function")
    return onnx.helper.get_attribute_value(attribute)


def constant_of(node: onnx.NodeProto, external: ExternalData | None) -> Node:
    """The value of a `Constant` node."""
    match [(each.name, each.type, attribute_value(each, external)) for each in node.attribute]:
        case [("value" | "sparse_value", _, Node() as value)]:
            return value
        case [("value_float" | "value_floats", AttributeProto.FLOAT | AttributeProto.FLOATS, x)]:
            return constant(*stored(np.array(x, np.float32))[:2])
        case [("value_int" | "value_ints", AttributeProto.INT | AttributeProto.INTS, x)]:
            return constant(*stored(np.array(x, np.int64))[:2])
    names = [attribute.name for attribute in node.attribute]
    raise UnsupportedError(f"expected a Constant with one numeric value; got {names}")


def every_tensor(model: onnx.ModelProto) -> Iterator[TensorProto]:
    defaults = [each for function in model.functions for each in function.attribute_proto]
    holders = (model.graph, *model.functions, *(each.g for each in defaults))
    nodes = every_node(node for holder in holders for node in holder.node)
    attributes = [*defaults, *(each for node in nodes for each in node.attribute)]
    graphs = [model.graph, *(each.g for each in attributes if each.HasField("g"))]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (each.t for each in attributes if each.HasField("t"))
    sparse = [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
    for tensor in (*sparse, *(each for graph in graphs for each in graph.sparse_initializer)):
        yield from (tensor.values, tensor.indices)
