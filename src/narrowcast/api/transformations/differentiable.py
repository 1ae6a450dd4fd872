"""A user's function of nested floats, traced once so that either mode can differentiate it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from narrowcast.api.compiling.wrapper import Function
from narrowcast.api.transformations.staging import called, leaves_like, trace_closure, with_weakness
from narrowcast.errors import OperandTypeError, ShapeError
from narrowcast.formats import kind
from narrowcast.ir import Graph
from narrowcast.ops.core import convert
from narrowcast.trace import Tracer, splice
from narrowcast.trace.tree import Structure, flatten, unflatten
from narrowcast.transforms.autodiff.changes import Changes, gradient_type, or_zeros
from narrowcast.transforms.autodiff.forward import push_forward
from narrowcast.transforms.autodiff.reverse import pull_back


class Differentiable:
    """`function(primal)`, as a graph. Its outputs are the values, and then the aux."""

    def __init__(self, call: str, function: Function, primal: Any, has_aux: bool) -> None:
        self.call, self.has_aux = call, has_aux
        self.inputs, self._input_structure = flatten(primal)
        self.require_floats(self.inputs, "Cast it to a float format, or leave it out of argnums")

        def flat(*values: Tracer) -> Any:
            result = function(unflatten(values, self._input_structure))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise OperandTypeError(
                    f"{call}: with has_aux, expected a result (value, aux); got {result!r}"
                )
            return result

        self._graph, self._captured, self._structure, weak = trace_closure(flat, self.inputs, call)
        results = unflatten(map(Tracer, self._graph.outputs), self._structure)
        self.values, self.value_structure = flatten(results[0] if has_aux else results)
        self._wanted = [kind(x.dtype) == "f" for x in self.values]
        self._wanted += [False] * (len(self._graph.outputs) - len(self.values))
        self._weak = [flag and not wanted for flag, wanted in zip(weak, self._wanted, strict=True)]

    def at(self, inputs: list[Tracer]) -> Differentiable:
        """The same function at other inputs, with source ids of the program now being traced."""
        other, parameters = copy.copy(self), self._graph.inputs
        other.inputs = inputs
        other._graph = Graph(parameters, tuple(x.node for x in splice(self._graph, parameters)))
        return other

    def forward(self, tangents: Any) -> tuple[Any, Any]:
        """What the function returns, and the tangents of its values."""
        given = _matching(self.call, "tangent", tangents, self.inputs, self._input_structure)
        given = [*given, *[None] * len(self._captured)]
        arguments = [*self.inputs, *self._captured]
        outputs, new = push_forward(self._graph, arguments, given, self._wanted)
        return self._results(outputs), _rounded(new, self.values, self.value_structure)

    def reverse(self) -> tuple[Any, Callable[[Changes], Any]]:
        """What the function returns, and the way from its values' cotangents to the gradient."""
        active = [True] * len(self.inputs) + [False] * len(self._captured)
        arguments = [*self.inputs, *self._captured]
        outputs, pullback = pull_back(self._graph, arguments, active, self._wanted)

        def gradient(cotangents: Changes) -> Any:
            given = [*cotangents, *[None] * (len(outputs) - len(cotangents))]
            return _rounded(pullback(given), self.inputs, self._input_structure)

        return self._results(outputs), gradient

    def _results(self, outputs: Sequence[Tracer]) -> Any:
        return unflatten(with_weakness(outputs, self._weak), self._structure)

    def cotangents(self, tree: Any) -> Changes:
        return _matching(called("pullback"), "cotangent", tree, self.values, self.value_structure)

    def require_floats(self, values: Sequence[Tracer], remedy: str) -> None:
        for value in values:
            if kind(value.dtype) != "f":
                raise OperandTypeError(
                    f"{self.call}: expected floats to differentiate; got {value.dtype}. {remedy}"
                )


def _matching(
    call: str, what: str, tree: Any, values: Sequence[Tracer], structure: Structure
) -> Changes:
    """The user's tangents or cotangents, in the types in which those of `values` are kept."""
    pairs = list(zip(leaves_like(call, f"the {what}s", tree, structure), values, strict=True))
    for g, x in pairs:
        if g.shape != x.shape:
            raise ShapeError(f"{call}: expected a {what} of shape {x.shape}; got {g.shape}")
    return [convert(g, gradient_type(x.dtype)) if kind(x.dtype) == "f" else None for g, x in pairs]


def _rounded(changes: Changes, values: Sequence[Tracer], structure: Structure) -> Any:
    """The derivatives that belong to `values`, in their formats."""
    pairs = zip(changes, values, strict=False)
    return unflatten((convert(or_zeros(g, x), x.dtype) for g, x in pairs), structure)
