"""Multiply a model's constants by powers of two that cancel.

Invariant: a value keeps its scale unless the body of every node that touches it has been read. So
do the model's inputs and outputs, and all that a subgraph reads. No node is added or moved, and so
source ids stay as they are.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from narrowcast.api.program import Magnitudes, Writer
from narrowcast.formats import FLOAT32, FLOAT64, Format
from narrowcast.frontends.onnx.read.nodes import ABSENT, Name
from narrowcast.frontends.onnx.read.registry import Operator, find_operator
from narrowcast.frontends.onnx.read.source_graph import SourceGraph
from narrowcast.frontends.onnx.read.tensors import every_tensor, tensor_constant
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.epsilons import is_added_epsilon
from narrowcast.frontends.onnx.write.proto_graph import SMALL, ProtoGraph, ProtoNode
from narrowcast.frontends.onnx.write.storage import Recoding, Storage, temporary_storage
from narrowcast.frontends.onnx.write.units import ATTENTION, find_units
from narrowcast.frontends.onnx.write.weights import PIECE, Elements, extremes, values_of
from narrowcast.ir import Composite, Graph
from narrowcast.support.memory import release_pages
from narrowcast.transforms.homogeneity import UNSCALED, Equations, Exponent

_EPSILON, _LARGEST_EPSILON = "epsilon", 0.01
"""The one attribute that may change. A body shows it only by its value, so it must be one that
nothing else in a body has."""


class ModelScales:
    """It is an `api.program.Scales`. A weight has one scale, however many nodes read it. A small
    constant, which exporters share among unrelated nodes, has one for each reader."""

    def __init__(
        self,
        original: ProtoGraph,
        constants: Constants,
        graphs: Iterable[Graph],
        writer_of: Callable[[SourceGraph], Writer],
    ) -> None:
        self._writer_of = writer_of
        self._original, self._constants, self._equations = original, constants, Equations()
        self._exponents: dict[Name, Exponent] = {}
        self._unknowns: dict[str, Exponent] = {}
        self._values: dict[str, Elements] = {}
        self._reads: dict[tuple[ProtoNode, Name], str] = {}
        self._epsilons: dict[ProtoNode, tuple[str, float]] = {}
        self._tables: set[str] = set()
        units = (unit for unit in find_units(original) if unit.kind != ATTENTION)
        self._fused = {x for unit in units for x in unit.operations}
        bodies = defaultdict(list)
        for call in (x for graph in graphs for x in graph.nodes if x.op == "call"):
            if call.source:
                bodies[call.source.id].append(call["composite"])
        for operation in original.main.operations:
            if not operation.reads_only_shape:
                self._follow(operation, bodies[operation.id])
        self._fix(original.main.body.outputs)
        results = {
            x.id: [self._exponents.get(y, UNSCALED) for y in x.results if y in original.read]
            for x in original.main.operations
        }
        self.freedoms = self._equations.freedoms(results, self._unknowns)

    def _follow(self, operation: ProtoNode, bodies: list[Composite]) -> None:
        operator = _operator(operation)
        is_read = operator and len(bodies) == 1 and bodies[0].form
        if not (operator and is_read and bodies[0].form.operation is operator):
            self._fix(operation.node.reads)
            return
        body, names = bodies[0].body, list(_operands(operation, operator, bodies[0]))
        self._fix(set(operation.node.inputs).difference(names))
        operands = [self._operand(operation, name) for name in names]
        results = self._equations.through(body, operands, self._settings(operation, operator))
        floats = {x: y for x, y in zip(body.inputs, operands, strict=True) if _is_float(x.dtype)}
        if operation.role == "move":  # For other shapes it may take what it leaves out for these.
            moved = (y for x, y in zip(body.outputs, results, strict=True) if _is_float(x.dtype))
            if alike := [*floats.values(), *moved]:
                self._equations.equate(*alike)
        elif operation.role == "compute" and not all(x.size and x in body.nodes for x in floats):
            self._equations.equate(UNSCALED, *operands, *results)
        self._exponents.update(zip(operation.node.outputs, results, strict=False))
        self._exponents.pop(ABSENT, None)
        if bodies[0].indices and (table := self._reads.get((operation, names[0]))):
            self._tables.add(table)

    def _operand(self, operation: ProtoNode, name: Name) -> Exponent:
        original = self._original
        literal = original.literals.get(name)
        if literal is None or literal.dtype not in (FLOAT32, FLOAT64) or name in original.defaults:
            return self._exponents.get(name, UNSCALED)
        is_pattern = literal.size == 1 and operation in self._fused
        if is_pattern and not is_added_epsilon(original, self._constants, operation):
            return UNSCALED  # Engines know a layer by its numbers.
        label = str(name) if literal.size > SMALL else f"{name} of {operation.node.source.name}"
        self._reads[operation, name] = label
        exponent = self._unknown(label, values_of(literal))
        if literal.size > SMALL:
            return self._equations.equate(self._exponents.setdefault(name, exponent), exponent)
        return exponent

    def _settings(self, operation: ProtoNode, operator: Operator) -> dict[float, Exponent]:
        if _EPSILON not in operator.parameters:
            return {}
        value = operation.node.attributes.get(_EPSILON, operator.parameters[_EPSILON].default)
        if not 0 < value < _LARGEST_EPSILON:
            return {}
        label = f"{_EPSILON} of {operation.node.source.name}"
        self._epsilons[operation] = label, value
        exponent = self._unknown(label, np.array(value))
        return dict.fromkeys([value, float(np.float32(value))], exponent)

    def _unknown(self, label: str, values: Elements) -> Exponent:
        if label not in self._unknowns:
            self._unknowns[label], self._values[label] = self._equations.unknown(), values
        return self._unknowns[label]

    def _fix(self, names: Iterable[Name]) -> None:
        for name in names:
            self._equations.equate(UNSCALED, self._exponents.setdefault(name, UNSCALED))

    def magnitudes(self, constant: str, floor: float) -> Magnitudes:
        values = self._values[constant]
        largest = extremes(values).largest
        if values.ndim < 2 or values.size <= SMALL or not largest:
            return Magnitudes(largest, math.inf)
        squares = np.concatenate(list(_mean_squares(values.reshape(len(values), -1))))
        if constant not in self._tables:
            return Magnitudes(largest, math.sqrt(squares.mean()))
        return Magnitudes(
            largest, math.sqrt(squares.min(initial=np.inf, where=squares >= floor**2))
        )

    def writer(self, exponents: Mapping[str, int]) -> Writer:
        with temporary_storage() as storage:
            return self._writer_of(storage.source(self._model(exponents, storage)))

    def _model(self, exponents: Mapping[str, int], storage: Storage) -> ModelProto:
        """All its large tensors are in `storage`."""
        source, names = self._original.source, self._original.names()
        model = copy.deepcopy(source.bare)
        weights = {x.name: x for x in model.graph.initializer}
        nodes = {name: node for node in model.graph.node for name in node.output}

        def stored(values: Elements, name: str, label: str = "") -> TensorProto:
            convert: Recoding = partial(_times, exponent=exponents[label]) if label else np.asarray
            tensor = copy.deepcopy(storage.store(values, convert).tensor)
            tensor.name = name
            return tensor

        own = {x for x in exponents.keys() & weights.keys() if self._values[x].size > SMALL}
        for tensor in every_tensor(model):
            if tensor.name in own and tensor is weights[tensor.name]:
                tensor.CopyFrom(stored(self._values[tensor.name], tensor.name, tensor.name))
            elif tensor.external_data:  # It is in another file, or was set aside.
                values = values_of(tensor_constant(tensor, source.external))
                tensor.CopyFrom(stored(values, tensor.name))
        copies: dict[tuple[Name, int], str] = {}
        for (operation, name), label in self._reads.items():
            if label in exponents and label not in own:
                if (key := (name, exponents[label])) not in copies:
                    copies[key] = names.fresh(f"{name}_rescaled")
                    values = values_of(self._original.literals[name])
                    model.graph.initializer.append(stored(values, copies[key], label))
                node = nodes[operation.results[0]]
                node.input[:] = [copies[key] if x == name else x for x in node.input]
        for operation, (label, value) in self._epsilons.items():
            if label in exponents:
                _set_epsilon(nodes[operation.results[0]], math.ldexp(value, exponents[label]))
        return model


def _operator(operation: ProtoNode) -> Operator | None:
    node = operation.node
    definition = find_operator(operation.domain, operation.proto.op_type, node.opset)
    found = definition and definition(node.attributes)
    return found if isinstance(found, Operator) else None


def _operands(operation: ProtoNode, operator: Operator, call: Composite) -> Iterator[Name]:
    """The input behind each operand of a node's call. An attribute is `ABSENT`."""
    inputs, parameters = operation.node.inputs, operator.positional
    for parameter, count in call.form.layout:
        given = inputs[parameters.index(parameter) :] if parameter in parameters else ()
        names = given[:1] if count is None else [x for x in given if x != ABSENT]
        wanted = 1 if count is None else count
        yield from names if len(names) == wanted else [ABSENT] * wanted


def _set_epsilon(node: NodeProto, value: float) -> None:
    others = [x for x in node.attribute if x.name != _EPSILON]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(_EPSILON, value)])


def _is_float(dtype: object) -> bool:
    return isinstance(dtype, Format)


def _times(values: Elements, exponent: int) -> Elements:
    scaled: Elements = np.ldexp(values, exponent)
    return scaled


def _mean_squares(rows: Elements) -> Iterator[Elements]:
    step = max(PIECE // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        yield np.square(rows[start : start + step], dtype=np.float64).mean(1)
        release_pages(rows)
