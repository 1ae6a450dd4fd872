"""A model or a function, seen in the same way: samples go in, and named outputs come out."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from narrowcast.analysis.measure.statistics import converted
from narrowcast.api.compiling.leaf_names import argument_names
from narrowcast.api.surroundings.effects import Before
from narrowcast.api.surroundings.walk import Walk
from narrowcast.api.transformations.narrow import as_jitted, narrowed_by
from narrowcast.errors import ArgumentError
from narrowcast.formats import Format
from narrowcast.frontends.onnx.feeds import conform_feeds
from narrowcast.frontends.onnx.model import Model
from narrowcast.frontends.onnx.read.nodes import Known
from narrowcast.ir import Graph, Outline, TensorType
from narrowcast.trace import Stored, stored
from narrowcast.trace.tree import Structure, flatten, unflatten
from narrowcast.transforms.precision.assign import Narrowing, outline_of

if TYPE_CHECKING:  # It needs onnx, which is slow to import.
    from narrowcast.frontends.onnx.read.segments import Split

Value = TypeVar("Value")


class Evaluator(Protocol[Value]):
    """A way to run graphs, on values that may be more than arrays."""

    def given(self, array: Stored) -> Value: ...

    def array(self, value: Value) -> Stored:
        """The array that decides shapes and branches."""

    def run(self, graph: Graph, arguments: list[Value]) -> list[Value]: ...


class Bound(NamedTuple):
    """A program with one sample."""

    outline: Outline
    inputs: Mapping[Hashable, Stored]
    """What the sample gives each of the outline's inputs."""
    run: Callable[[Evaluator[Any]], list[Any]]
    """Gives the outputs, flat."""
    structure: Structure
    """How they nest."""
    has_drawn: bool = False
    """Whether tracing took numbers from a generator, so that another trace would differ."""


class Subject:
    def __init__(self, f_or_model: Any) -> None:
        self.program = f_or_model if isinstance(f_or_model, Model) else as_jitted(f_or_model)

    def narrowed(self, narrowing: Narrowing) -> "Subject":
        return Subject(narrowed_by(self.program, narrowing))

    def samples(self, inputs: Any) -> Iterator[Any]:
        """`inputs` is one sample, or an iterable of at least one."""
        one = Mapping if isinstance(self.program, Model) else Mapping | tuple
        is_one = isinstance(inputs, one) or hasattr(inputs, "shape")
        samples = iter([inputs] if is_one or not isinstance(inputs, Iterable) else inputs)
        if not (first := list(itertools.islice(samples, 1))):
            raise ArgumentError("expected at least one sample; got none")
        samples = itertools.chain(first, samples)
        return samples if isinstance(self.program, Model) else map(_with_data, samples)

    def __call__(self, sample: Any) -> Any:
        if isinstance(self.program, Model):
            return self.program(sample)
        return self.program(*_arguments(sample))

    def feeds(self, sample: Any) -> Mapping[str, Any]:
        """A sample's arrays by name. A function's have the names of its parameters."""
        if isinstance(self.program, Model):
            return dict(sample)
        leaves, structure = flatten((_arguments(sample), {}))
        names = argument_names(self.program.function, structure)
        return {name.rpartition(".")[2]: x for name, x in zip(names, leaves, strict=True)}

    def declared_formats(self) -> dict[int, list[Format]]:
        """Of each node of a model that computes with floats, whether or not it is imported."""
        from narrowcast.frontends.onnx.write.operations import Program  # It needs onnx.

        assert isinstance(self.program, Model)
        program = Program(self.program.source)
        computing = (x for x in program.operations if x.role == "compute")
        types = {x.id: map(program.types.element, (*x.data, *x.results)) for x in computing}
        found = {id_: [x for x in each if isinstance(x, Format)] for id_, each in types.items()}
        return {id_: formats for id_, formats in found.items() if formats}

    def bound(self, sample: Any) -> Bound:
        if isinstance(model := self.program, Model):
            given = conform_feeds(model.source, sample)
            return Bound(
                model.source.outline_given(given),
                {name: stored(x) for name, x in given.items()},
                lambda evaluator: _run_segments(model, given, evaluator),
                flatten(dict.fromkeys(model.outputs, 0))[1],
            )
        walk = Walk(model.function)
        before = Before(walk, except_for=range(len(walk.arrays)))
        traced, arrays = model.trace(*self._checked_arguments(sample))
        return Bound(
            outline_of(traced.graph),
            dict(zip(traced.graph.inputs, arrays, strict=True)),
            lambda evaluator: evaluator.run(traced.graph, list(map(evaluator.given, arrays))),
            traced.structure,
            before.has_drawn(),
        )

    def _checked_arguments(self, sample: Any) -> tuple[Any, ...]:
        assert not isinstance(self.program, Model)
        try:
            with suppress(ValueError):  # A built-in function has no signature.
                inspect.signature(self.program.function).bind(*_arguments(sample))
        except TypeError as error:
            raise ArgumentError(
                f"expected each sample to be a tuple of the function's arguments; got a "
                f"{type(sample).__name__}, and so: {error}. A list holds several samples"
            ) from None
        return _arguments(sample)


def named(outputs: Any) -> dict[str, Any]:
    """The arrays in a result, under their keys if it is a plain dict, or else by number."""
    leaves, _ = flatten(outputs)
    if isinstance(outputs, dict) and len(outputs) == len(leaves):
        return dict(zip(map(str, outputs), leaves, strict=True))
    return {f"output {position}": leaf for position, leaf in enumerate(leaves)}


def _run_segments(model: Model, given: dict[str, Any], evaluator: Evaluator[Value]) -> list[Value]:
    def answer(split: "Split", asked: list[Value]) -> Iterator[Known]:
        for node, value in zip(split.asked, asked, strict=True):
            yield Known.of(*converted(evaluator.array(value), node.dtype)[:2])

    types = {name: TensorType(x.dtype, x.shape) for name, x in given.items()}
    arguments = [evaluator.given(stored(x)) for x in given.values()]
    return model.evaluated(types, tuple(model.outputs), arguments, evaluator.run, answer)


def _with_data(sample: Any) -> Any:
    """Python's floats keep their precision beside arrays. With no array, they are the data."""
    leaves, structure = flatten(sample)
    if not all(isinstance(x, int | float) for x in leaves):
        return sample
    return unflatten((np.array(x) if isinstance(x, float) else x for x in leaves), structure)


def _arguments(sample: Any) -> tuple[Any, ...]:
    return sample if isinstance(sample, tuple) else (sample,)
