"""A model or a function, seen in the same way: samples go in, and named outputs come out."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from narrowcast.api.feeds import conform_feeds
from narrowcast.api.model import Model
from narrowcast.api.narrow import as_jitted, narrowed_by
from narrowcast.api.programs import Programs, Traced
from narrowcast.ir import Graph
from narrowcast.passes.assign import Assignment, Narrowing, assign, outline_of
from narrowcast.trace import Stored
from narrowcast.trace.tree import flatten


class Subject:
    def __init__(self, f_or_model: Any) -> None:
        self.program = f_or_model if isinstance(f_or_model, Model) else as_jitted(f_or_model)

    def narrowed(self, narrowing: Narrowing) -> "Subject":
        return Subject(narrowed_by(self.program, narrowing))

    def samples(self, inputs: Any) -> Iterable[Any]:
        """`inputs` is one sample, or an iterable of them."""
        one = Mapping if isinstance(self.program, Model) else Mapping | tuple
        is_one = isinstance(inputs, one) or hasattr(inputs, "shape")
        return [inputs] if is_one or not isinstance(inputs, Iterable) else inputs

    def __call__(self, sample: Any) -> Any:
        if isinstance(self.program, Model):
            return self.program(sample)
        return self.program(*_arguments(sample))

    def named(self, outputs: Any) -> dict[str, Any]:
        """The arrays in a result, under their keys if it is a plain dict, or else by number."""
        leaves, _ = flatten(outputs)
        if isinstance(outputs, dict) and len(outputs) == len(leaves):
            return dict(zip(map(str, outputs), leaves, strict=True))
        return {f"output {position}": leaf for position, leaf in enumerate(leaves)}

    def graphs(self, sample: Any) -> Iterator[tuple[Graph, list[Stored]]]:
        """The graphs of source operations that a sample goes through, and their arguments.

        There are several if a model is split where its shapes depend on data.
        """
        if isinstance(self.program, Model):
            given = conform_feeds(self.program.source, sample)
            for stage in self.program.stages(given, tuple(self.program.outputs)):
                yield stage.graph(), stage.arguments
        else:
            traced, arguments = self.program.trace(*_arguments(sample))
            yield traced.graph, arguments

    def assignment(self, graph: Graph, sample: Any, narrowing: Narrowing) -> Assignment:
        if isinstance(self.program, Model):
            source = self.program.source
            return assign(source.outline_given(sample.keys() & source.optional_inputs), narrowing)
        return assign(outline_of(graph), narrowing)


def _arguments(sample: Any) -> tuple[Any, ...]:
    return sample if isinstance(sample, tuple) else (sample,)


def run_graph(graph: Graph, arguments: list[Stored]) -> list[Stored]:
    return Programs().get(None, arguments, "cpu", lambda: Traced(graph, None))(arguments)
