"""What the transformations share: they work on tracers, inside `jit` or not."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from narrowcast.api.arrays.array import device_of
from narrowcast.api.compiling.jit import call_once
from narrowcast.errors import Error, OperandTypeError
from narrowcast.ir import Graph
from narrowcast.trace import Tracer, active_trace, lift, splice, stored, trace_nested
from narrowcast.trace.context import user_line
from narrowcast.trace.tracer import copy_of
from narrowcast.trace.tree import Structure, flatten, unflatten


def called(name: str, *functions: object) -> str:
    """How an error names the call that the user is making. It checks the call's `functions`."""
    call = f"{name} at {user_line()}"
    for function in functions:
        if not callable(function):
            raise OperandTypeError(f"{call}: expected a function; got {type(function).__name__}")
    return call


def staged(call: str, function: Callable[..., Any], *arguments: Any, others: Any = ()) -> Any:
    """Call `function` with the arrays in `arguments` as tracers.

    Outside `jit`, it is traced anew for each call, since what it closes over may have changed, and
    runs where `arguments` and `others` are. Its kernels are still compiled only once.
    """
    leaves, structure = flatten(arguments)
    if active_trace():
        copies = _convert_all(call, copy_of, leaves)
        results, nested = flatten(function(*unflatten(copies, structure)))
        return unflatten(map(_new_array, results), nested)
    _convert_all(call, stored, [x for x in leaves if device_of([x]) == "cpu"])

    def on_tracers(*arguments: Any) -> Any:  # `jit` leaves an integer of over 64 bits as it is.
        return staged(call, function, *arguments)

    return call_once(on_tracers, arguments, device_of([*leaves, *flatten(others)[0]]))


def _new_array(result: Any) -> Any:
    """Two results may be one tracer, and the user may write to either."""
    return Tracer(result.node, result.weak) if isinstance(result, Tracer) else result


def lifted(call: str, values: Sequence[Any]) -> list[Tracer]:
    return _convert_all(call, lift, values)


def _convert_all(call: str, convert: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    try:
        return list(map(convert, values))
    except Error as error:
        raise type(error)(f"{call}: {error}") from None


class Closure(NamedTuple):
    """A function as a graph, whose inputs are its arguments and then what it closed over."""

    graph: Graph
    captured: list[Tracer]
    structure: Structure
    weak: list[bool]
    """Which results are Python numbers."""

    @property
    def results(self) -> list[Tracer]:
        """The graph's own outputs, which are good only for their types."""
        return list(map(Tracer, self.graph.outputs, self.weak))

    def __call__(self, arguments: Sequence[Tracer]) -> list[Tracer]:
        outputs = splice(self.graph, [x.node for x in (*arguments, *self.captured)])
        return with_weakness(outputs, self.weak)


def trace_closure(function: Callable[..., Any], like: Sequence[Tracer], call: str = "") -> Closure:
    """Trace a function of flat tracers that returns a tree."""
    found: list[tuple[Structure, list[bool]]] = []

    def flat(*arguments: Tracer) -> list[Tracer]:
        leaves, structure = flatten(function(*arguments))
        outputs = lifted(f"{call or user_line()}: in a result", leaves)
        found.append((structure, [output.weak for output in outputs]))
        return outputs

    graph, captured = trace_nested(flat, like)
    return Closure(graph, list(map(Tracer, captured)), *found[0])


def with_weakness(values: Sequence[Tracer], weak: Sequence[bool]) -> list[Tracer]:
    return [Tracer(x.node, flag) for x, flag in zip(values, weak, strict=True)]


def nesting(structure: Structure) -> Any:
    """A tree to print in an error, with a star for each array."""
    return unflatten(repeat("*"), structure)


def leaves_like(call: str, what: str, tree: Any, structure: Structure) -> list[Any]:
    """The leaves of `tree`, which must nest as `structure` says. Dicts may be in another order."""

    def walk(value: Any, model: Any) -> list[Any]:
        if isinstance(model, dict) and isinstance(value, dict) and model.keys() == value.keys():
            return [leaf for key in model for leaf in walk(value[key], model[key])]
        both_sequences = isinstance(model, tuple | list) and isinstance(value, tuple | list)
        if both_sequences and len(model) == len(value):
            return [leaf for pair in zip(value, model, strict=True) for leaf in walk(*pair)]
        leaves, found = flatten(value)
        if found != flatten(model)[1]:
            expected, got = nesting(structure), nesting(flatten(tree)[1])
            raise OperandTypeError(f"{call}: expected {what} to nest as {expected!r}; got {got!r}")
        return leaves

    return walk(tree, nesting(structure))
