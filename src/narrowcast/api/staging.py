"""What the transformations share: they work on tracers, inside `jit` or not."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from narrowcast.api.array import device_of
from narrowcast.api.jit import Jitted
from narrowcast.errors import OperandTypeError
from narrowcast.ir import Graph
from narrowcast.trace import Tracer, active_trace, lift, trace_nested
from narrowcast.trace.tree import Structure, flatten, unflatten


def staged(function: Callable[..., Any], *arguments: Any, others: Any = ()) -> Any:
    """Call `function` with the arrays in `arguments` as tracers.

    Outside `jit`, it is traced anew for each call, since what it closes over may have changed, and
    runs where `arguments` and `others` are. Its kernels are still compiled only once.
    """
    leaves, structure = flatten(arguments)
    if active_trace():
        return function(*unflatten(map(lift, leaves), structure))
    return Jitted(function, (), device_of([*leaves, *flatten(others)[0]]))(*arguments)


class Closure(NamedTuple):
    """A function as a graph, whose inputs are its arguments and then what it closed over."""

    graph: Graph
    captured: list[Tracer]
    structure: Structure
    weak: list[bool]
    """Which results are Python numbers."""


def trace_closure(function: Callable[..., Any], like: Sequence[Tracer]) -> Closure:
    """Trace a function of flat tracers that returns a tree."""
    found: list[tuple[Structure, list[bool]]] = []

    def flat(*arguments: Tracer) -> list[Tracer]:
        leaves, structure = flatten(function(*arguments))
        outputs = [lift(leaf) for leaf in leaves]
        found.append((structure, [output.weak for output in outputs]))
        return outputs

    graph, captured = trace_nested(flat, like)
    return Closure(graph, list(map(Tracer, captured)), *found[0])


def leaves_like(tree: Any, structure: Structure, what: str) -> list[Any]:
    """The leaves of `tree`, which must nest as `structure` says. Dicts may be in another order."""
    expected = unflatten(iter(lambda: "*", None), structure)

    def walk(value: Any, model: Any) -> list[Any]:
        if isinstance(model, dict) and isinstance(value, dict) and model.keys() == value.keys():
            return [leaf for key in model for leaf in walk(value[key], model[key])]
        both_sequences = isinstance(model, tuple | list) and isinstance(value, tuple | list)
        if both_sequences and len(model) == len(value):
            return [leaf for pair in zip(value, model, strict=True) for leaf in walk(*pair)]
        leaves, found = flatten(value)
        if found != flatten(model)[1]:
            got = unflatten(iter(lambda: "*", None), flatten(tree)[1])
            raise OperandTypeError(f"expected {what} to nest as {expected}; got {got}")
        return leaves

    return walk(tree, expected)
