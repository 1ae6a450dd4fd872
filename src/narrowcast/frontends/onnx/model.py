"""`Model`: an ONNX model, imported and compiled for its inputs' shapes, or for a range of them.

Where a shape depends on the values of the inputs, the model is several programs, run in turn.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from narrowcast.api.arrays.array import Array, as_arrays, device_of, held_on, stored_on
from narrowcast.api.compiling.draws import next_seed, seed_of_call
from narrowcast.api.compiling.families import strides_of
from narrowcast.api.compiling.programs import Compiled, Programs, Traced, trace_function
from narrowcast.api.compiling.shortcuts import Shortcuts
from narrowcast.backends.c_names import ExportNames
from narrowcast.backends.weights import WeightStore
from narrowcast.errors import TraceError, UnsupportedError
from narrowcast.formats import BOOL, UINT64, kind
from narrowcast.frontends.onnx.feeds import conform_feeds
from narrowcast.frontends.onnx.read.nodes import KnownTensor, ValueType
from narrowcast.ir import Graph, Shape, TensorType, constant
from narrowcast.support.float_mode import in_default_mode
from narrowcast.targets import find_target
from narrowcast.trace import Stored, Tracer, lift, splice, stored
from narrowcast.trace.tree import flatten
from narrowcast.transforms.precision.narrow import narrow
from narrowcast.transforms.precision.narrowing import Narrowing
from narrowcast.transforms.precision.recipe import Recipe

if TYPE_CHECKING:  # Only a loaded model needs onnx, which is slow to import.
    from narrowcast.driver.lowered import Lowered
    from narrowcast.frontends.onnx.read.segments import Answer, Held, Segment, Split
    from narrowcast.frontends.onnx.read.source_graph import SourceGraph

_CALL_OUTSIDE = (
    "Call the model outside jit and grad, or close over that input instead of passing it as an "
    "argument"
)


_DRAWS = flatten(())[1]


class SegmentCall(NamedTuple):
    """One segment of a model, as one call of the model reaches it."""

    graph: Callable[[], Graph]
    """Makes the segment's source operations, in the model's formats."""
    compiled: Callable[[], Compiled]
    arguments: list[Stored]
    draws: bool
    """Whether the last argument is the seed of the call."""


class _SplitError(Exception):
    """The model is several programs."""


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
        self._programs = Programs(weights)
        self._shortcuts = Shortcuts(self._programs, Array)
        self._splitting: set[Hashable] = set()
        """The choices of inputs and outputs for which it has been more than one program."""

        @lru_cache(maxsize=8)
        def recipes(fed: tuple[str, ...]) -> list[Recipe]:
            return [narrowing.recipe(source.outline_given(fed)) for narrowing in narrowings]

        self._recipes = recipes
        recipes(tuple(source.inputs))  # A pattern that matches nothing is an error now.

    @property
    def inputs(self) -> dict[str, ValueType]:
        """The type of each input. A dynamic dimension is its name, or None."""
        return dict(self.source.inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self.source.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.source, self.device, self.narrowings)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {declared}" for name, declared in self.inputs.items())
        formats = "".join(f" in {narrowing.fmt}" for narrowing in self.narrowings)
        return f"<Model({inputs}) -> {', '.join(self.outputs)}{formats}>"

    def __call__(
        self,
        feeds: Mapping[str, Any],
        outputs: str | Iterable[str] | None = None,
        *,
        seed: Any = None,
    ) -> dict[str, Any]:
        """Run the model. `outputs` may name any of its values, inner ones too.

        Random operators draw anew at each call, or from the integer `seed`, which may be traced.
        """
        names = self._output_names(outputs)
        fed = [x for x in self.source.input_names if x in feeds] if type(feeds) is dict else []
        static, values = (names, *fed), [feeds[name] for name in fed]
        if fed and (ready := self._shortcuts.take(static, values)) is not None:
            return cast("dict[str, Any]", ready)
        return self._convert_and_call(feeds, names, seed, static, values)

    @in_default_mode
    def _convert_and_call(
        self,
        feeds: Mapping[str, Any],
        names: tuple[str, ...],
        seed: Any,
        static: Hashable,
        values: list[Any],
    ) -> dict[str, Any]:
        given, seeding = conform_feeds(self.source, feeds), partial(seed_of_call, seed)
        if any(isinstance(value, Tracer) for value in (*given.values(), seed)):
            outputs = self._spliced(given, names, seeding, _CALL_OUTSIDE)
            return dict(zip(names, outputs, strict=True))
        device = self._device(given)
        arguments = held_on(device, list(given.values()))
        compiled = self._as_one_program(given, names, arguments, {})
        is_plain = compiled is not None and not compiled.structure
        if not compiled and (flags := _flags(given)):  # As a merged decoder's choice of branch.
            compiled = self._as_one_program(given, names, arguments, flags)
        if not compiled:
            (last,) = deque(self.stages(given, names, seeding), maxlen=1)
            compiled, arguments = last.compiled(), last.arguments
        elif compiled.structure:
            arguments += stored_on(device, [seeding()])
        results = dict(zip(names, as_arrays(compiled(arguments), device), strict=True))
        if device == "cpu" and is_plain and _are_unconverted(feeds, given):
            named = compiled._replace(structure=flatten(results)[1])
            self._shortcuts.add(static, values, named, arguments)
        return results

    def _as_one_program(
        self,
        given: Mapping[str, Any],
        names: tuple[str, ...],
        arguments: list[Stored],
        known: Mapping[str, KnownTensor],
    ) -> Compiled | None:
        """None if the model splits. The `structure` is true if the program takes a seed too."""
        fed, device = tuple(given), self._device(given)
        static = (names, fed, *known.items())

        def trace(shapes: Sequence[Shape]) -> Traced:
            types = map(TensorType, (x.dtype for x in arguments), shapes)
            inputs: dict[str, Any] = {**dict(zip(fed, types, strict=True)), **known}
            segment = self.source.segments.first(inputs, names)
            if segment.split:
                raise _SplitError
            graph = self._narrowed(segment.graph, fed)
            if segment.draws:
                return Traced(graph, _DRAWS, outside=[stored(np.zeros((), np.uint64))])
            return Traced(graph, None)

        if static not in self._splitting:
            try:
                return self._programs.for_sizes(static, arguments, device, trace)
            except _SplitError:
                self._splitting.add(static)
        return None

    @in_default_mode
    def lower(
        self,
        feeds: Mapping[str, Any],
        outputs: str | Iterable[str] | None = None,
        *,
        target: str | None = None,
    ) -> Lowered:
        """The program for the shapes of these feeds, as `jit`'s `lower` gives it.

        If the model draws random numbers, its last input is their seed, a uint64.
        """
        from narrowcast.driver.lowered import Lowered

        names, given = self._output_names(outputs), conform_feeds(self.source, feeds)
        arguments = list(map(stored, (*given.values(), np.zeros((), np.uint64))))

        def whole(tracers: list[Tracer]) -> list[Tracer]:
            remedy = "Only a model that is one program for all values of its inputs can be lowered"
            traced = dict(zip(given, tracers, strict=False))
            return self._spliced(traced, names, lambda: tracers[-1], remedy)

        graph = trace_function(whole, arguments).graph
        inputs = [*given, "seed"] if graph.inputs[-1] in graph.nodes else list(given)
        graph = Graph(graph.inputs[: len(inputs)], graph.outputs)
        strides = list(map(strides_of, arguments[: len(inputs)]))
        return Lowered(graph, strides, find_target(target), ExportNames("model", inputs, names))

    def _output_names(self, outputs: str | Iterable[str] | None) -> tuple[str, ...]:
        wanted = [outputs] if isinstance(outputs, str) else outputs or self.source.outputs
        return tuple(dict.fromkeys(wanted))

    def stages(
        self, given: Mapping[str, Any], names: tuple[str, ...], seed: Callable[[], Any] = next_seed
    ) -> Iterator[SegmentCall]:
        """The segments that conformed feeds go through. Each is run to reach the one after it.

        `seed` is called at most once, when a segment draws random numbers.
        """
        fed, device, seed = tuple(given), self._device(given), cache(seed)

        def stage_of(segment: Segment, arguments: list[Stored]) -> SegmentCall:
            if segment.draws:
                arguments = [*arguments, *stored_on(device, [seed()])]

            def graph() -> Graph:
                return self._narrowed(segment.graph, fed)

            def compiled() -> Compiled:
                return self._programs.get(segment, arguments, device, lambda: Traced(graph(), None))

            return SegmentCall(graph, compiled, arguments, segment.draws)

        types = {name: TensorType(x.dtype, x.shape) for name, x in given.items()}
        segment = self.source.segments.first(types, names)
        stage = stage_of(segment, stored_on(device, given.values()))
        yield stage
        while segment.split:
            results = stage.compiled()(stage.arguments) if segment.graph.outputs else []
            segment, arguments = self.source.segments.following(
                segment, [*stage.arguments, *results], lambda _, asked: map(_known, asked)
            )
            stage = stage_of(segment, arguments)
            yield stage

    def evaluated(
        self,
        types: Mapping[str, TensorType | KnownTensor],
        names: tuple[str, ...],
        arguments: list[Held],
        run: Callable[[Graph, list[Held]], list[Held]],
        answer: Answer[Held],
        seed: Callable[[], Held] | None = None,
    ) -> list[Held]:
        """The named outputs, with `run` in place of compiling and running each segment.

        Without `seed`, a model that draws has `run` make one, from a graph that is a constant.
        """
        segments = self.source.segments
        seed = cache(seed or (lambda: run(Graph((), (constant(next_seed(), UINT64),)), [])[0]))
        segment = segments.first(types, names)
        while True:
            if segment.draws:
                arguments = [*arguments, seed()]
            results = run(self._narrowed(segment.graph, tuple(types)), arguments)
            if not segment.split:
                return results
            segment, arguments = segments.following(segment, [*arguments, *results], answer)

    def _spliced(
        self, given: Mapping[str, Any], names: tuple[str, ...], seed: Callable[[], Any], remedy: str
    ) -> list[Tracer]:
        """Add the model to the program that is being traced."""
        return self.evaluated(
            {name: _as_traced(value) for name, value in given.items()},
            names,
            list(map(lift, given.values())),
            lambda graph, arguments: splice(graph, [x.node for x in arguments]),
            lambda split, asked: self._computed(split, asked, remedy),
            lambda: lift(seed()),
        )

    def _computed(self, split: Split, asked: Sequence[Tracer], remedy: str) -> list[KnownTensor]:
        """Inside a traced function, only what follows from the concrete feeds can be known."""
        graph = Graph((), tuple(x.node for x in asked))
        if any(node.op == "input" for node in graph.nodes):
            raise TraceError(
                f"{split.reader} needs a concrete value for a shape or a branch; got one that "
                f"depends on a traced input. {remedy}"
            )
        programs = Programs(self._programs.weights)
        compiled = programs.get(None, [], self.device or "cpu", lambda: Traced(graph, None))
        return list(map(_known, compiled([])))

    def _device(self, given: Mapping[str, Any]) -> str:
        return self.device or device_of(given.values())

    def _narrowed(self, graph: Graph, fed: tuple[str, ...]) -> Graph:
        return reduce(narrow, self._recipes(fed), graph)

    def narrowed(self, narrowing: Narrowing) -> Model:
        return Model(
            self.source, self.device, (*self.narrowings, narrowing), self._programs.weights
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file, atomically.

        If it came with external data, or is too large for one file, its large tensors go to a
        second file, whose name has `.data` added.
        """
        from narrowcast.frontends.onnx.saving import save_model

        if self.narrowings:
            raise UnsupportedError("a narrowed model is a simulation, and has no ONNX file to save")
        save_model(self.source.original, self.source.external, path)


def _are_unconverted(feeds: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether the feeds were arrays that conformed as they came."""
    pairs = ((feeds[name], value) for name, value in given.items())
    return all(isinstance(old, Array | np.ndarray) and new.dtype == old.dtype for old, new in pairs)


def _flags(given: Mapping[str, Any]) -> dict[str, KnownTensor]:
    flags = {name: x for name, x in given.items() if x.dtype == BOOL and x.size == 1}
    return {name: KnownTensor.of(*x._stored()) for name, x in flags.items()}


def _known(result: Stored) -> KnownTensor:
    """A result on a GPU is copied to the host."""
    return KnownTensor.of(np.asarray(result.data), result.dtype)


def _as_traced(value: Any) -> TensorType | KnownTensor:
    """A concrete count or flag is a constant, so that a loop over it has a reverse derivative."""
    if isinstance(value, Tracer) or value.size != 1 or kind(value.dtype) == "f":
        return TensorType(value.dtype, value.shape)
    return KnownTensor.of(*value._stored())
