"""A loaded model as a `Program`. A sample is a dict of its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from narrowcast.api.arrays.array import as_arrays
from narrowcast.api.program import Bound, Evaluator, Packer, Program, Value, Writer
from narrowcast.errors import OperandTypeError
from narrowcast.formats import Format
from narrowcast.frontends.onnx.anatomy import anatomy_of
from narrowcast.frontends.onnx.feeds import conform_feeds
from narrowcast.frontends.onnx.model import Model
from narrowcast.frontends.onnx.pack.packer import ModelPacker
from narrowcast.frontends.onnx.read.nodes import KnownTensor
from narrowcast.frontends.onnx.read.segments import Split
from narrowcast.frontends.onnx.write.legality import check_runnable, gaps
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph
from narrowcast.frontends.onnx.write.writer import ModelWriter
from narrowcast.ir import TensorType
from narrowcast.trace import stored
from narrowcast.trace.tree import flatten
from narrowcast.transforms.precision.engines import NO_ENGINE, Engine
from narrowcast.transforms.precision.grouping import Grouping
from narrowcast.transforms.precision.narrowing import Narrowing


class ModelProgram(Program):
    original: Model
    has_writer = has_packer = True

    output_names: Sequence[str]

    def __init__(self, model: Model, names: Sequence[str] | None = None) -> None:
        self.original, self.output_names = model, names or model.outputs

    def __call__(self, sample: Any) -> Any:
        return self.original(sample)

    def is_sample(self, inputs: Any) -> bool:
        return isinstance(inputs, Mapping)

    def feeds(self, sample: Any) -> Mapping[str, Any]:
        return dict(sample)

    def bound(self, sample: Any) -> Bound:
        model = self.original
        given = conform_feeds(model.source, sample)
        return Bound(
            model.source.outline_given(given),
            {name: stored(x) for name, x in given.items()},
            lambda evaluator: _run_segments(model, given, self.output_names, evaluator),
            flatten(dict.fromkeys(self.output_names, 0))[1],
        )

    def narrowed(self, narrowing: Narrowing) -> Program:
        return ModelProgram(self.original.narrowed(narrowing))

    def unnarrowed(self) -> tuple[Program, Narrowing | None]:
        if not (model := self.original).narrowings:
            return self, None
        earlier = Model(model.source, model.device, model.narrowings[:-1])
        return ModelProgram(earlier), model.narrowings[-1]

    def declared_formats(self) -> Mapping[int, Sequence[Format]]:
        """A branch that a sample's shapes rule out is never imported."""
        graph = ProtoGraph(self.original.source)
        computing = (x for x in graph.operations if x.role == "compute")
        types = {x.id: map(graph.types.element, (*x.data, *x.results)) for x in computing}
        found = {id_: [x for x in each if isinstance(x, Format)] for id_, each in types.items()}
        return {id_: formats for id_, formats in found.items() if formats}

    def grouping(self, engine: Engine, narrowing: Narrowing | None) -> Grouping:
        graph = ProtoGraph(self._as_loaded().source)
        if engine == NO_ENGINE:
            return Grouping(engine, anatomy_of(graph))
        check_runnable(graph, narrowing, engine)
        return Grouping(engine, anatomy_of(graph), list(gaps(graph, engine)))

    def exposing(self, names: Sequence[str]) -> Program:
        return ModelProgram(self.original, names)

    def writer(self, narrowing: Narrowing, engine: Engine | None) -> Writer:
        return ModelWriter.widening(self._as_loaded(), narrowing, engine)

    def packer(self, engine: Engine | None, keep: tuple[str, ...]) -> Packer:
        return ModelPacker(self._as_loaded(), engine, keep)

    def _as_loaded(self) -> Model:
        if self.original.narrowings:
            raise OperandTypeError("expected a model from narrowcast.onnx.load; got a narrowed one")
        return self.original


def _run_segments(
    model: Model, given: dict[str, Any], names: Sequence[str], evaluator: Evaluator[Value]
) -> list[Value]:
    def answer(split: Split, asked: list[Value]) -> Iterator[KnownTensor]:
        for node, value in zip(split.asked, asked, strict=True):
            (array,) = as_arrays([evaluator.array(value)], "cpu")
            yield KnownTensor.of(*stored(array.astype(node.dtype))[:2])

    types = {name: TensorType(x.dtype, x.shape) for name, x in given.items()}
    arguments = [evaluator.given(stored(x)) for x in given.values()]
    return model.evaluated(types, tuple(names), arguments, evaluator.run, answer)
