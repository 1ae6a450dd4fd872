"""`Model`: an ONNX model, imported and compiled for each set of input shapes that it gets."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from narrowcast.api.array import as_arrays, device_of
from narrowcast.api.feeds import conform_feeds
from narrowcast.api.files import replacing
from narrowcast.api.programs import Compiled, Programs, Traced
from narrowcast.driver.weights import WeightStore
from narrowcast.errors import UnsupportedError
from narrowcast.ir import Graph, TensorType
from narrowcast.passes.assign import Narrowing, assign
from narrowcast.passes.narrow import narrow
from narrowcast.trace import Stored, Tracer, lift, splice

if TYPE_CHECKING:
    from narrowcast.importer.source_graph import SourceGraph, ValueType


class Model:
    """A loaded ONNX model. Call it with a dict of inputs, and it returns a dict of `Array`s."""

    def __init__(
        self,
        source: SourceGraph,
        device: str | None = None,
        narrowings: tuple[Narrowing, ...] = (),
        weights: WeightStore | None = None,
    ) -> None:
        self.source, self.device, self.narrowings = source, device, narrowings
        self._assignments = [assign(source.outline, narrowing) for narrowing in narrowings]
        self._programs = Programs(weights)

    @property
    def inputs(self) -> dict[str, ValueType]:
        """The type of each input. A dynamic dimension is its name, or None."""
        return dict(self.source.inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self.source.outputs)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {declared}" for name, declared in self.inputs.items())
        formats = "".join(f" in {narrowing.fmt}" for narrowing in self.narrowings)
        return f"<Model({inputs}) -> {', '.join(self.outputs)}{formats}>"

    def __call__(
        self, feeds: Mapping[str, Any], outputs: str | Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Run the model. `outputs` may name any of its values, inner ones too."""
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs or self.outputs)
        given = conform_feeds(self.source, feeds)
        if any(isinstance(value, Tracer) for value in given.values()):
            graph = self.graph(given, names)
            results: Sequence[Any] = splice(graph, [lift(x).node for x in given.values()])
        else:
            compiled, arguments, device = self.compile(given, names)
            results = as_arrays(compiled(arguments), device)
        return dict(zip(names, results, strict=True))

    def compile(
        self, given: Mapping[str, Any], names: tuple[str, ...]
    ) -> tuple[Compiled, list[Stored], str]:
        """The program for conformed feeds, with its arguments and its device."""
        arguments = [Stored(*value._stored()) for value in given.values()]
        device = self.device or device_of(given.values())
        compiled = self._programs.get(
            (tuple(given), names), arguments, device, lambda: Traced(self.graph(given, names), None)
        )
        return compiled, arguments, device

    def graph(self, given: Mapping[str, Any], names: Sequence[str]) -> Graph:
        from narrowcast.importer.binding import bind  # Only a loaded model needs onnx.

        types = {name: TensorType(value.dtype, value.shape) for name, value in given.items()}
        graph = bind(self.source, types, names)
        for assignment, narrowing in zip(self._assignments, self.narrowings, strict=True):
            graph = narrow(graph, assignment, narrowing)
        return graph

    def narrowed(self, narrowing: Narrowing) -> Model:
        return Model(
            self.source, self.device, (*self.narrowings, narrowing), self._programs.weights
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file, atomically."""
        if self.narrowings:
            raise UnsupportedError("a narrowed model is a simulation, and has no ONNX file to save")
        with replacing(path) as file:
            file.write(self.source.proto.SerializeToString())
