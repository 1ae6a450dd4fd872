"""What an ONNX file can hold of one model, for one narrowing and engine; and that file."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from onnx import ModelProto

from narrowcast.api.program import Program, program_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT32, Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.rounding import round_to
from narrowcast.frontends.onnx.model import Model
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.read.source_graph import SourceGraph
from narrowcast.frontends.onnx.write.blocks import as_written, summed_axes
from narrowcast.frontends.onnx.write.builder import Initializers
from narrowcast.frontends.onnx.write.constants import Constants
from narrowcast.frontends.onnx.write.emission import GraphWriter
from narrowcast.frontends.onnx.write.engines import having_blocks
from narrowcast.frontends.onnx.write.epsilons import epsilons_of
from narrowcast.frontends.onnx.write.forms import ValueForms, has_sums
from narrowcast.frontends.onnx.write.legality import Legality, check_writable
from narrowcast.frontends.onnx.write.proto_graph import SMALL, ProtoGraph, ProtoNode
from narrowcast.frontends.onnx.write.protos import copy_fields, set_versions
from narrowcast.frontends.onnx.write.rescaling import ModelScales
from narrowcast.frontends.onnx.write.shapes import inferred_types
from narrowcast.frontends.onnx.write.storage import Storage, temporary_storage
from narrowcast.frontends.onnx.write.units import find_units
from narrowcast.frontends.onnx.write.values import ValueWriter
from narrowcast.frontends.onnx.write.weights import extremes, rounded
from narrowcast.frontends.onnx.write.widening import Widener, has_halves
from narrowcast.ir import Graph, Outline
from narrowcast.transforms.precision.engines import Engine
from narrowcast.transforms.precision.narrowing import Narrowing
from narrowcast.transforms.precision.recipe import Precision

SPARE_RANGE = 2.0
"""A float loses no precision to a larger scale, so there is room for inputs that were not seen."""

_PRODUCTS = {
    *("MatMul", "Gemm", "Einsum", "FusedMatMul", "GroupedMatMul"),
    *("Conv", "ConvTranspose", "DeformConv", "CausalConvWithState"),
}
"""Their first two inputs are their factors. Attention and recurrent nodes have products inside
them, where no node can be put."""


class ModelWriter:
    """It is an `api.program.Writer`, which says what each member means."""

    is_exact = True
    unit_reason = "engines fuse it with a node that is kept wide"

    def __init__(self, model: Model, narrowing: Narrowing, engine: Engine | None = None) -> None:
        check_writable(narrowing, engine)
        self._model, self.narrowing, self.program = model, narrowing, program_of(model)
        self._engine = engine
        self._graph = graph = ProtoGraph(model.source)
        self._blocks = narrowing.operands if isinstance(narrowing.operands, BlockFormat) else None
        self._matrices: set[Name] = set()
        """The factors that the samples show to have two axes or more, if blocks are asked for."""
        self._constants = Constants(graph)
        self._legality = Legality(graph, narrowing.fmt, engine, has_blocks=bool(self._blocks))
        self.outline = model.source.outline
        self.computing = {node.id for node in graph.computing}
        self.constant_sizes: dict[Hashable, int] = {
            name: x.size for name, x in model.source.body.constants.items()
        }
        units = find_units(graph)
        self.units = [frozenset(x.id for x in unit.operations) for unit in units]
        self.unwritable = self._legality.unwritable(units)
        ids = narrowing.recipe(self.outline).precisions.keys() - self.unwritable.keys()
        self._narrowed = [node for node in graph.computing if node.id in ids]
        is_unasked = not (narrowing.accumulate == FLOAT32 or narrowing.operands)
        sums_narrow = engine and engine.accumulator == narrowing.fmt and is_unasked
        self.summed_narrow = {x.id for x in self._narrowed if sums_narrow and has_sums(x)}

    @classmethod
    def widening(cls, model: Model, narrowing: Narrowing, engine: Engine | None) -> ModelWriter:
        """The writer of `widened(model)`."""
        check_writable(narrowing, engine)
        if (wide := widened(model)) is model:
            return cls(model, narrowing, engine)
        return cls(wide, _without_functions(narrowing, model.source.outline), engine)

    def study(self, samples: Iterable[Any]) -> None:
        """A model lists its nodes, but not the ranks on which the axis of a block depends."""
        if self._blocks and (names := list(map(str, self._all_factors()))):
            fixed = {x: self._constants.value(x).ndim for x in names if self._constants.is_fixed(x)}
            varying = [name for name in names if name not in fixed]
            found = self._model(next(iter(samples)), outputs=varying) if varying else {}
            ranks = fixed | {name: x.ndim for name, x in found.items()}
            self._matrices = {name for name, rank in ranks.items() if rank > 1}

    @cached_property
    def tables(self) -> dict[Hashable, set[int]]:
        """Those that only `Gather` reads, and that the format can hold."""
        graph, fmt = self._graph, self.narrowing.fmt
        lookups = {x for x in graph.operations if x.proto.op_type == "Gather"}
        tables = {x.node.inputs[0] for x in lookups} & graph.literals.keys()
        tables.difference_update(
            *(
                x.node.inputs
                for x in graph.operations
                if x not in lookups and not x.reads_only_shape
            ),
            *(scope.body.outputs for scope in graph.main.nested()),
            graph.settings,
        )
        return {
            name: {x.id for x in lookups if x.node.inputs[0] == name}
            for name in graph.floats(list(tables))
            if graph.literals[name].size > SMALL
            and fmt.smallest_normal <= self._constants.extremes(name).largest <= fmt.max
        }

    @property
    def probe(self) -> Callable[[Any], Mapping[str, Any]] | None:
        names = [str(x) for x in self._all_factors() if not self._constants.is_fixed(x)]
        return partial(self._model, outputs=names) if names and not self._blocks else None

    def scales(self, graphs: Iterable[Graph]) -> ModelScales:
        def writer_of(source: SourceGraph) -> ModelWriter:
            narrowing = _without_functions(self.narrowing, self.outline)
            return ModelWriter(Model(source, self._model.device), narrowing, self._engine)

        return ModelScales(self._graph, self._constants, graphs, writer_of)

    def precisions(self, peaks: Mapping[str, float]) -> dict[int, Precision]:
        """No epsilon becomes zero. Operands are quantized only where a node can be put."""
        plain, found = self.narrowing.precision, {}
        for node in self._narrowed:
            epsilons = epsilons_of(self._graph, self._constants, node, plain.fmt)
            found[node.id] = replace(plain, operands=None, epsilons=epsilons)
            factors = self._factors(node)
            if self._blocks and factors and self._matrices.issuperset(factors):
                found[node.id] = replace(plain, operands=as_written(self._blocks))
            elif factors and not self._blocks:
                first, second = (self._scale(name, peaks) for name in factors)
                found[node.id] = replace(plain, scales=(first, second))
        return {id_: precision for id_, precision in found.items() if precision != plain}

    @property
    def operands_note(self) -> str | None:
        if not self._blocks or self._engine:
            return None
        engines = having_blocks(self.narrowing.fmt, self._blocks)
        who = f"only {engines[0]}" if engines else "neither onnxruntime nor TensorRT"
        return f"the file is standard ONNX, but {who} runs it with its {self._blocks} operands"

    def completed(self, kept: Set[int]) -> set[int]:
        return set(kept)

    def learns_from(self, written: Program, sample: Any) -> bool:
        return False

    def finished(self, written: Program) -> tuple[Any, None]:
        return written.original, None

    def write(self, overrides: Mapping[int, Precision | None]) -> Program:
        recipe = self.narrowing.overridden(overrides).recipe(self.outline)
        forms = ValueForms(self._graph, self._constants, self._legality, recipe)
        with temporary_storage() as storage:
            source = storage.source(_assembled(forms, storage))
        return program_of(Model(source, self._model.device))

    def _all_factors(self) -> list[Name]:
        return list(dict.fromkeys(x for node in self._narrowed for x in self._factors(node)))

    def _factors(self, node: ProtoNode) -> list[Name]:
        """A product's, if each is a constant or a value that samples can be taken of."""
        op, inputs = node.proto.op_type, node.node.inputs
        if (
            not self.narrowing.operands
            or op not in _PRODUCTS
            or (op == "Einsum" and len(inputs) != 2)
        ):
            return []
        factors = list(inputs[:2])
        if self._blocks:
            is_plain = self._graph.types.element(factors[0]) == FLOAT32 and summed_axes(node)
            return factors if is_plain and isinstance(node.results[0], str) else []
        is_seen = all(isinstance(x, str) or x in self._constants.origins for x in factors)
        return factors if is_seen and self._graph.floats(factors) == factors else []

    def _scale(self, name: Name, peaks: Mapping[str, float]) -> float:
        """ONNX gives a scale the type of its tensor. It is rounded up, to clip no more."""
        fmt, codes = self.narrowing.fmt, self.narrowing.operands
        assert isinstance(codes, Format)
        if self._constants.is_fixed(name):
            largest = extremes(self._constants.value(name)).largest
            peak = float(rounded(np.array(largest), fmt, clamp=True))
        else:
            peak = SPARE_RANGE * peaks.get(str(name), math.nan)
        if not 0 <= peak < math.inf:
            raise ArgumentError(f"expected a finite peak for the scale of {name!r}; got {peak}")
        most = round_to(np.array(fmt.max / codes.max), fmt, "down")
        return float(min(round_to(np.array(peak / codes.max or 1.0), fmt, "up"), most))


def _without_functions(narrowing: Narrowing, outline: Outline) -> Narrowing:
    """For a copy of a model, whose nodes no longer know the functions that they were in."""
    patterns = list[str]()
    for pattern in narrowing.keep:
        ids = Narrowing(narrowing.fmt, (pattern,)).recipe(outline).kept
        matched = map(outline.sources.__getitem__, ids)
        patterns += dict.fromkeys(each.name if each.callers else pattern for each in matched)
    return replace(narrowing, keep=tuple(patterns))


def widened(model: Model) -> Model:
    """`model` with float32 for f16 and bf16, or itself if it has neither.

    Its nodes keep their names, but not their source ids. Its inputs and outputs keep their types,
    and so do `BitCast` and the operators that quantize.
    """
    if not has_halves(graph := ProtoGraph(model.source)):
        return model
    with temporary_storage() as storage:
        return Model(storage.source(Widener(graph, storage).model()), model.device)


def _assembled(forms: ValueForms, storage: Storage) -> ModelProto:
    """The written graph in a model, with the original's metadata and the versions that it needs."""
    graph, model = forms.original, ModelProto()
    bare, names = graph.source.bare, graph.names()
    # Training information describes the original's weights.
    copy_fields(bare, model, but=("graph", "training_info"))
    is_raised = any(x.node.opset < forms.opset for x in graph.operations if not x.domain)
    untyped = {x.name for x in bare.graph.output if not x.type.tensor_type.HasField("shape")}
    inferred = inferred_types(graph) if is_raised or untyped else {}
    ranks = {name: len(x.tensor_type.shape.dim) for name, x in inferred.items()}
    values = ValueWriter(forms, names, Initializers(model.graph, storage))
    GraphWriter(forms, names, values, ranks).write(graph.main, model.graph)
    for output in model.graph.output:
        if output.name in untyped & inferred.keys():
            output.type.CopyFrom(inferred[output.name])
    set_versions(model, forms.opset)
    return model
