"""Describe a model for `transforms/precision/grouping.py`: its parts, and what engines can fuse.

A pattern counts only in the very spelling that onnxruntime's optimiser was seen to fuse. To miss
one makes a verdict a little harsh; to invent one would hide an overflow.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from narrowcast.formats import Format
from narrowcast.formats.dtypes import bit_width
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph, ProtoNode
from narrowcast.frontends.onnx.write.units import find_units
from narrowcast.transforms.precision.engines import PatternKind
from narrowcast.transforms.precision.grouping import Anatomy, Part, Pattern
from narrowcast.transforms.precision.recipe import OUTSIDE

_ROOT = "Pow ReduceMean Add Sqrt Div Mul"
_SPELLINGS: dict[str, PatternKind] = {
    f"ReduceMean Sub {_ROOT} Add": "layer norm",
    f"ReduceMean Sub Sub {_ROOT} Add": "layer norm",
    _ROOT: "RMS norm",
    f"{_ROOT} Mul": "inverse root",
}
_WHOLE_BLOCK = 32
"""onnxruntime cuts weights with one scale, or with one for each column, into blocks of so many."""


def anatomy_of(graph: ProtoGraph) -> Anatomy:
    dissection = _Dissection(graph)
    parts = {x.id: dissection.part(x) for x in graph.operations if dissection.matters(x)}
    patterns = [
        pattern
        for pattern in (*dissection.norms(), *dissection.scaled_products())
        if all(parts[x].readers <= pattern.ids for x in pattern.ids - {max(pattern.ids)})
    ]
    return Anatomy(parts, patterns)


class _Dissection:
    def __init__(self, graph: ProtoGraph) -> None:
        self._graph, self._constants = graph, Constants(graph)
        self._outputs = {name for scope in graph.main.nested() for name in scope.body.outputs}
        self._readers: dict[Name, set[int]] = {}
        for operation in graph.operations:
            for name in operation.node.reads:
                self._readers.setdefault(name, set()).add(operation.id)

    def matters(self, operation: ProtoNode) -> bool:
        return bool(self._graph.floats([*operation.node.inputs, *operation.results]))

    def part(self, operation: ProtoNode) -> Part:
        graph, results = self._graph, self._graph.floats(operation.results)
        read = graph.floats(list(operation.node.inputs)) if operation.reads_only_shape else []
        data = graph.float_data(operation)
        types = map(graph.types.element, (*results, *data, *read))
        makers = (graph.writers.get(x) for x in data if x not in graph.literals)
        readers = set[int]().union(*(self._readers.get(name, ()) for name in results))
        has_weights = self._has_weights(operation)
        return Part(
            operation.proto.op_type,
            self._role(operation),
            next((x for x in types if isinstance(x, Format) and x.bits == 16), None),
            frozenset(x.id if x else OUTSIDE for x in makers),
            frozenset(readers | {OUTSIDE for name in results if name in self._outputs}),
            has_weights,
            self._block(operation) if has_weights else None,
            self._folds(operation) or any(map(self._folds, graph.readers(operation))),
        )

    def _role(self, operation: ProtoNode) -> Literal["compute", "move", "cast", "copy"]:
        if operation.role == "cast":
            types = list(map(self._graph.types.element, (operation.data[0], *operation.results)))
            is_coding = any(isinstance(x, Format) and x.bits < 16 for x in types)
            return "compute" if is_coding else "copy" if types[0] == types[1] else "cast"
        if operation.proto.op_type in ("Identity", "Dropout"):
            return "copy"
        return "compute" if operation.role == "compute" else "move"

    def _has_weights(self, operation: ProtoNode) -> bool:
        attributes = operation.node.attributes
        is_plain = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
        is_product = operation.proto.op_type in ("MatMul", "Gemm") and not attributes.get("transA")
        return is_product and is_plain and self._constants.is_fixed(operation.node.inputs[1])

    def _folds(self, scaling: ProtoNode) -> bool:
        """Whether an engine multiplies it into the weights of the product before it."""
        graph, is_fixed, op = self._graph, self._constants.is_fixed, scaling.proto.op_type
        if op not in ("BatchNormalization", "Mul") or not all(map(is_fixed, scaling.data[1:])):
            return False
        product = graph.writers.get(scaling.data[0])
        ops = ("Conv",) if op == "Mul" else ("Conv", "MatMul")
        if product is None or product.proto.op_type not in ops:
            return False
        return is_fixed(product.data[1]) and graph.readers(product) == [scaling]

    def _block(self, product: ProtoNode) -> int | None:
        """Where onnxruntime makes one `MatMulNBits` of a `DequantizeLinear` and its product."""
        graph = self._graph
        given, decoder = map(graph.writers.get, product.node.inputs[:2])
        if not _dequantizes(decoder) or _dequantizes(given):
            return None
        assert decoder
        codes, scales = (graph.literals.get(name) for name in decoder.node.inputs[:2])
        if codes is None or scales is None or product.node.attributes.get("transB"):
            return None
        is_whole = not isinstance(codes.dtype, Format) and bit_width(codes.dtype) <= 8
        if not is_whole or len(codes.shape) != 2 or graph.readers(decoder) != [product]:
            return None
        axis = decoder.node.attributes.get("axis", 1) % 2
        if size := decoder.node.attributes.get("block_size"):
            return int(size) if axis == 0 else None
        return _WHOLE_BLOCK if scales.size == 1 or axis == 1 else None

    def norms(self) -> Iterator[Pattern]:
        for unit in find_units(self._graph):
            computing = [x for x in unit.operations if self._role(x) != "copy"]
            kind = _SPELLINGS.get(" ".join(x.proto.op_type for x in computing))
            if kind and self._is_plain_norm(computing):
                yield Pattern(kind, frozenset(x.id for x in unit.operations))

    def _is_plain_norm(self, operations: list[ProtoNode]) -> bool:
        """It squares, takes means of the last axis, adds a positive number, and has a gain."""
        by_type: dict[str, list[ProtoNode]] = {}
        for operation in operations:
            by_type.setdefault(operation.proto.op_type, []).append(operation)
        gain = self._constant_of(by_type["Mul"][-1])
        return (
            self._number_of(by_type["Pow"][0]) == 2
            and (self._number_of(by_type["Add"][0]) or 0) > 0
            and all(map(self._is_of_last_axis, by_type["ReduceMean"]))
            and gain is not None
            and gain.ndim == 1
        )

    def _is_of_last_axis(self, mean: ProtoNode) -> bool:
        axes = mean.node.attributes.get("axes", self._constant_of(mean))
        return axes is not None and list(np.ravel(axes)) == [-1]

    def scaled_products(self) -> Iterator[Pattern]:
        """A product whose result is only multiplied or divided by a number."""
        for product in self._graph.operations:
            readers = self._graph.readers(product) if product.proto.op_type == "MatMul" else []
            for scaling in readers[:1]:
                op, is_first = scaling.proto.op_type, scaling.node.inputs[0] in product.results
                if (op == "Mul" or (op == "Div" and is_first)) and self._number_of(scaling):
                    yield Pattern("scaled product", frozenset([product.id, scaling.id]))

    def _constant_of(self, operation: ProtoNode) -> np.ndarray | None:
        stored = (x for x in operation.node.inputs if x in self._graph.literals)
        return next((self._constants.value(x) for x in stored if self._constants.is_fixed(x)), None)

    def _number_of(self, operation: ProtoNode) -> float | None:
        constant = self._constant_of(operation)
        return float(constant.item()) if constant is not None and constant.size == 1 else None


def _dequantizes(operation: ProtoNode | None) -> bool:
    return operation is not None and operation.proto.op_type == "DequantizeLinear"
