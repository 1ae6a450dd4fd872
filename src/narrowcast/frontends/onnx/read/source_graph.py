"""An ONNX model before its shapes are bound: checked once, and then imported for each shape."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import onnx

from narrowcast.errors import ModelError
from narrowcast.frontends.onnx.read.extent import check_extent
from narrowcast.frontends.onnx.read.external import ExternalData, is_external
from narrowcast.frontends.onnx.read.inlining import Origin, inline_functions
from narrowcast.frontends.onnx.read.ordering import is_in_order, put_in_order
from narrowcast.frontends.onnx.read.outlines import outline_of
from narrowcast.frontends.onnx.read.reading import GraphReader
from narrowcast.frontends.onnx.read.segments import Segments
from narrowcast.frontends.onnx.read.streams import name_draws, nameless_draws
from narrowcast.frontends.onnx.read.tensors import byte_count, every_tensor, input_type
from narrowcast.ir import Outline
from narrowcast.support.float_mode import in_default_mode


class SourceGraph:
    @in_default_mode
    def __init__(self, proto: onnx.ModelProto, external: ExternalData | None = None) -> None:
        """`external` has the tensors that `proto` lacks. Neither may change afterward."""
        self.original, self.external = proto, external
        """The model as it came, which is what is saved and pickled."""
        if not proto.graph.output:
            raise ModelError("expected an ONNX model with outputs; got one without")
        try:
            self.bare, origins = _flattened(proto)
            """The model as it is read: with no functions of its own, and its nodes in order."""
            self.body = GraphReader(external, origins).main_graph(self.bare)
        except UnicodeError as error:
            raise ModelError(f"expected names in UTF-8: {error}") from None
        declared = {value.name: input_type(value) for value in proto.graph.input}
        self.inputs = {name: x for name, x in declared.items() if name in self.body.inputs}
        self.optional_inputs = {name: x for name, x in declared.items() if name not in self.inputs}
        """The initialisers that are inputs too. Each is a constant unless it is fed."""
        self.input_names = [*self.inputs, *self.optional_inputs]
        self.outputs = [value.name for value in proto.graph.output]
        self.segments = Segments(self.body)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is read again from the model, and takes all of the external data with it."""
        if self.external:
            for tensor in filter(is_external, every_tensor(self.original)):
                self.external.contents(tensor, byte_count(tensor))
        return SourceGraph, (self.original, self.external)

    def whole_proto(self) -> onnx.ModelProto:
        """The model as its own file had it, with a second copy of the weights."""
        if self.external is None or self.external.set_aside is None:
            return self.original
        whole = copy.deepcopy(self.original)
        for tensor in every_tensor(whole):
            if (contents := self.external.take_back(tensor)) is not None:
                tensor.raw_data = contents.tobytes()
        return whole

    @cached_property
    def outline(self) -> Outline:
        return outline_of(self.body)

    def outline_given(self, fed: Iterable[str]) -> Outline:
        return self.outline._replace(inputs=[*self.outline.inputs, *fed])


def _flattened(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Origin]]:
    check_extent(proto)
    if not proto.functions and is_in_order(proto.graph) and not nameless_draws(proto.graph):
        return proto, {}
    flat = copy.deepcopy(proto)  # Its weights were set aside, and are not copied.
    origins = inline_functions(flat)
    put_in_order(flat.graph)
    name_draws(flat.graph)
    return flat, origins
