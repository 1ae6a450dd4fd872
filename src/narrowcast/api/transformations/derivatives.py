"""Derivatives, called as in JAX. A gradient has the format of the value that it belongs to."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from narrowcast.api.compiling.arguments import call_on_copies
from narrowcast.api.compiling.jit import Jitted
from narrowcast.api.compiling.wrapper import Function, Transformed
from narrowcast.api.transformations.differentiable import Differentiable
from narrowcast.api.transformations.staging import called, staged
from narrowcast.errors import ArgumentError, OperandTypeError
from narrowcast.formats import kind
from narrowcast.ops import gradients
from narrowcast.ops.core import convert, full, positions, reshaped
from narrowcast.trace import Tracer
from narrowcast.trace.tree import flatten, unflatten
from narrowcast.transforms.autodiff.batching import Batch
from narrowcast.transforms.autodiff.changes import Changes, gradient_type

ArgumentNumbers = int | Sequence[int]
Differentiation = Callable[[str, Function, Any, bool], Any]
"""Takes the call's name, a function of one argument, that argument, and `has_aux`."""


def grad(f: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    """The gradient of `f`, which returns one float, by the arguments at `argnums`.

    With `has_aux`, `f` returns `(value, aux)`, and the new function returns `(gradient, aux)`.
    """
    return _by_arguments("grad", f, argnums, has_aux, _grad)


def value_and_grad(f: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function returns what `f` returns, and then the gradient."""
    return _by_arguments("value_and_grad", f, argnums, has_aux, _value_and_grad)


def jacobian(f: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    """Every derivative of `f`, by reverse mode. A block has a result's axes, then an argument's."""
    return _by_arguments("jacobian", f, argnums, has_aux, _jacobian)


def hessian(f: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    """The second derivatives of `f`: the Jacobian of its Jacobian."""
    return _by_arguments("hessian", f, argnums, has_aux, _hessian)


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`f(*primals)`, and its derivative in the direction of `tangents`."""
    call = called("jvp", f)
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise OperandTypeError(f"{call}: expected the primals and tangents as tuples, such as (x,)")

    def traced(primals: Any, tangents: Any) -> Any:
        function = Differentiable(call, lambda args: call_on_copies(f, *args), primals, has_aux)
        results, changes = function.forward(tangents)
        return (results[0], changes, results[1]) if has_aux else (results, changes)

    return staged(call, traced, tuple(primals), tuple(tangents))


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`f(*primals)`, and a function from a cotangent of it to a tuple of those of `primals`."""
    call, found = called("vjp", f), []

    def forward(primals: Any) -> Any:
        function = Differentiable(call, lambda args: call_on_copies(f, *args), primals, has_aux)
        found.append(function)
        return function.reverse()[0], function.inputs

    results, inputs = staged(call, forward, primals)

    def backward(inputs: list[Tracer], cotangent: Any) -> Any:
        function = found[0].at(inputs)
        return function.reverse()[1](function.cotangents(cotangent))

    pullback = functools.partial(Jitted(backward, (), None), inputs)
    return (results[0], pullback, results[1]) if has_aux else (results, pullback)


def stop_gradient(x: Any) -> Any:
    """`x`, an array or nested arrays, as a constant to every derivative."""

    def traced(tree: Any) -> Any:
        leaves, structure = flatten(tree)
        stopped = (Tracer(gradients.stop_gradient(x).node, x.weak) for x in leaves)
        return unflatten(stopped, structure)

    return staged(called("stop_gradient"), traced, x)


def _grad(call: str, f: Function, primal: Any, has_aux: bool) -> Any:
    results, gradient = _value_and_grad(call, f, primal, has_aux)
    return (gradient, results[1]) if has_aux else gradient


def _value_and_grad(call: str, f: Function, primal: Any, has_aux: bool) -> tuple[Any, Any]:
    function = Differentiable(call, f, primal, has_aux)
    values, structure = function.values, function.value_structure
    if structure is not None or values[0].shape or kind(values[0].dtype) != "f":
        types = unflatten((str(x.node.type) for x in values), structure)
        raise OperandTypeError(
            f"{call}: expected a function that returns one float of shape (); "
            f"got {types}. Sum the result, or use jacobian, vjp or has_aux"
        )
    results, pullback = function.reverse()
    return results, pullback([full((), 1, gradient_type(values[0].dtype))])


def _hessian(call: str, f: Function, primal: Any, has_aux: bool) -> Any:
    return _jacobian(call, lambda x: _jacobian(call, f, x, has_aux), primal, has_aux)


def _jacobian(call: str, f: Function, primal: Any, has_aux: bool) -> Any:
    function = Differentiable(call, f, primal, has_aux)
    values = function.values
    function.require_floats(values, "Cast it to a float format, or return it as aux")
    results, pullback = function.reverse()

    def block(position: int) -> Any:
        """The pullback of each unit array shaped like one value, stacked along that one's axes."""
        value = values[position]

        def row(seed: Tracer) -> tuple[list[Tracer], Any]:
            seeds: Changes = [seed if at == position else None for at in range(len(values))]
            return flatten(pullback(seeds))

        index = positions(value.size)
        basis = convert(reshaped(index, (value.size, 1)) == index, gradient_type(value.dtype))
        rows, structure = Batch(value.size).map(row, [reshaped(basis, (value.size, *value.shape))])
        return unflatten((reshaped(x, (*value.shape, *x.shape[1:])) for x in rows), structure)

    blocks = unflatten(map(block, range(len(values))), function.value_structure)
    return (blocks, results[1]) if has_aux else blocks


def _by_arguments(
    name: str, f: Function, argnums: ArgumentNumbers, has_aux: bool, derivative: Differentiation
) -> Function:
    """A function that takes `derivative` of `f`, as a function of the arguments at `argnums`."""
    given: Sequence[Any] = argnums if isinstance(argnums, Sequence) else [argnums]
    made = called(name, f)
    if not all(hasattr(number, "__index__") for number in given):
        raise OperandTypeError(f"{made}: expected integers as argnums; got {argnums!r}")
    return Transformed(f, _call_derivative, name, copy.copy(argnums), has_aux, derivative)


def _call_derivative(
    f: Function,
    name: str,
    argnums: ArgumentNumbers,
    has_aux: bool,
    derivative: Differentiation,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    call, is_single = called(name), not isinstance(argnums, Sequence)
    numbers = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))
    places = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
    if len(set(places)) != len(numbers):
        raise ArgumentError(
            f"{call}: expected argnums among {len(args)} positional arguments, each once; "
            f"got {argnums}"
        )

    def function(primal: Any) -> Any:
        chosen = dict(zip(places, [primal] if is_single else primal, strict=True))
        return call_on_copies(f, *(chosen.get(at, x) for at, x in enumerate(args)), **kwargs)

    primal = args[places[0]] if is_single else tuple(args[at] for at in places)
    return staged(
        call, lambda x: derivative(call, function, x, has_aux), primal, others=(args, kwargs)
    )
