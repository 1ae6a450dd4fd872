"""A function as a `Program`. A sample is a tuple of its arguments, or its one argument."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from narrowcast.api.compiling.arguments import call_on_copies
from narrowcast.api.compiling.jit import Jitted
from narrowcast.api.compiling.leaf_names import argument_names
from narrowcast.api.compiling.wrapper import Function, Transformed
from narrowcast.api.program import Bound, Program, Trainable
from narrowcast.api.surroundings.effects import Before
from narrowcast.api.surroundings.walk import Walk
from narrowcast.api.transformations.staging import Closure, trace_closure
from narrowcast.errors import ArgumentError, OperandTypeError
from narrowcast.formats import DType, Format
from narrowcast.ir import Composite, Graph, Node, make, placeholder, replay, rewrite, with_subgraphs
from narrowcast.ir.outline import outline_of
from narrowcast.trace import Tracer
from narrowcast.trace.tree import flatten, unflatten
from narrowcast.transforms.precision.narrow import narrow
from narrowcast.transforms.precision.narrowing import Narrowing


class FunctionProgram(Program):
    def __init__(self, function: Any) -> None:
        if not callable(function):
            raise OperandTypeError(
                "expected a function, a torch.nn.Module or a model from narrowcast.onnx.load; "
                f"got {type(function).__name__}"
            )
        if hasattr(getattr(function, "__self__", None), "named_parameters"):
            raise OperandTypeError(
                f"expected a torch.nn.Module; got its method {function.__name__}. Pass the module, "
                "or one whose forward calls that method"
            )
        self.original = function
        self._jitted = function if isinstance(function, Jitted) else Jitted(function, (), None)

    def __call__(self, sample: Any) -> Any:
        return self._jitted(*_arguments(sample))

    def is_sample(self, inputs: Any) -> bool:
        return isinstance(inputs, Mapping | tuple)

    def feeds(self, sample: Any) -> Mapping[str, Any]:
        leaves, structure = flatten((_arguments(sample), {}))
        names = argument_names(self._jitted.function, structure)
        return {name.rpartition(".")[2]: x for name, x in zip(names, leaves, strict=True)}

    def bound(self, sample: Any) -> Bound:
        self._check_arguments(sample)
        walk = Walk(self._jitted.function)
        before = Before(walk, except_for=range(len(walk.arrays)))
        traced, arrays = self._jitted.trace(*_arguments(sample))
        graph = _with_data(traced.graph)
        return Bound(
            outline_of(graph),
            dict(zip(graph.inputs, arrays, strict=True)),
            lambda evaluator: evaluator.run(graph, list(map(evaluator.given, arrays))),
            traced.structure,
            before.has_drawn(),
        )

    def trainable(self, sample: Any) -> Trainable:
        """Every argument that is an array of floats is learned."""
        self._check_arguments(sample)
        traced, arrays = self._jitted.trace(*_arguments(sample))
        structure = self._jitted._split(_arguments(sample), {})[1].structure
        learned = {
            name: at
            for at, name in enumerate(argument_names(self._jitted.function, structure))
            if isinstance(arrays[at].dtype, Format) and not arrays[at].weak
        }
        return Trainable(_with_data(traced.graph), arrays, learned, traced.structure)

    def narrowed(self, narrowing: Narrowing) -> Program:
        narrowed = Transformed(self.original, _call_narrowed, narrowing)
        return FunctionProgram(Jitted(narrowed, self._jitted.static_argnames, self._jitted.device))

    def _check_arguments(self, sample: Any) -> None:
        try:
            with suppress(ValueError):  # A built-in function has no signature.
                inspect.signature(self._jitted.function).bind(*_arguments(sample))
        except TypeError as error:
            raise ArgumentError(
                f"expected each sample to be a tuple of the function's arguments; got a "
                f"{type(sample).__name__}, and so: {error}. A list holds several samples"
            ) from None


def _arguments(sample: Any) -> tuple[Any, ...]:
    return sample if isinstance(sample, tuple) else (sample,)


def _call_narrowed(
    function: Function, narrowing: Narrowing, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    leaves, structure = flatten((args, kwargs))
    tracers = [leaf for leaf in leaves if isinstance(leaf, Tracer)]

    def flat(*stand_ins: Tracer) -> Any:
        remaining = iter(stand_ins)
        replaced = (next(remaining) if isinstance(x, Tracer) else x for x in leaves)
        inner_args, inner_kwargs = unflatten(replaced, structure)
        return call_on_copies(function, *inner_args, **inner_kwargs)

    graph, captured, outputs, weak = trace_closure(flat, tracers)
    graph = _with_data(graph)
    graph = narrow(graph, narrowing.recipe(outline_of(graph)))
    return unflatten(Closure(graph, captured, outputs, weak)(tracers), outputs)


def _with_data(graph: Graph) -> Graph:
    """Python's floats keep their precision beside arrays. With no array, they are the data."""
    calls = [node["composite"] for node in graph.nodes if node.op == "call"]
    is_only_numbers = calls and all(each.weak and all(each.weak) for each in calls)
    return _numbers_as_data(graph) if is_only_numbers else graph


def _numbers_as_data(graph: Graph) -> Graph:
    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op != "call" or not all(node["composite"].weak):
            return with_subgraphs(node, inputs, _numbers_as_data)
        composite = _on_data(node["composite"], tuple(x.dtype for x in inputs))
        return make("call", *inputs, composite=composite, source=node.source)

    return rewrite(graph, rule)


@lru_cache(maxsize=2048)
def _on_data(composite: Composite, dtypes: tuple[DType, ...]) -> Composite:
    """It takes floats of any format, and still computes as Python does."""
    declared = composite.body.inputs
    inputs = tuple(placeholder(dtype, x.shape) for dtype, x in zip(dtypes, declared, strict=True))
    operands = [make("cast", x, dtype=old.dtype) for x, old in zip(inputs, declared, strict=True)]
    return replace(
        composite,
        body=Graph(inputs, tuple(replay(composite.body, operands))),
        weak=tuple(not isinstance(dtype, Format) for dtype in dtypes),
        retrace=partial(_on_data, composite),
    )
