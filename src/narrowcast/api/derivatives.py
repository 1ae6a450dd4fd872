"""Derivatives, called as in JAX. A gradient has the format of the value that it belongs to."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from narrowcast.api.staging import leaves_like, staged, trace_closure
from narrowcast.autodiff.batching import Batch, Value
from narrowcast.autodiff.common import Changes, gradient_type, zeros_like
from narrowcast.autodiff.forward import push_forward
from narrowcast.autodiff.reverse import pull_back
from narrowcast.errors import ArgumentError, OperandTypeError, ShapeError
from narrowcast.formats import DType, kind
from narrowcast.ir import placeholder
from narrowcast.library import gradients
from narrowcast.library.core import convert, full, positions, reshaped
from narrowcast.library.shapes import moveaxis
from narrowcast.trace import Tracer, lift
from narrowcast.trace.context import user_line
from narrowcast.trace.tree import Structure, flatten, unflatten

Function = Callable[..., Any]
ArgumentNumbers = int | Sequence[int]


def grad(f: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    """The gradient of `f`, which returns one float, by the arguments at `argnums`.

    With `has_aux`, `f` returns `(value, aux)`, and the new function returns `(gradient, aux)`.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def value_and_grad(f: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function returns what `f` returns, and then the gradient."""

    def traced(function: Function, primal: Any) -> Any:
        linear = _Traced(function, primal, has_aux)
        outputs, pullback = linear.reverse()
        if linear.output_structure is not None or outputs[0].shape or kind(outputs[0].dtype) != "f":
            types = unflatten((str(x.node.type) for x in outputs), linear.output_structure)
            raise OperandTypeError(
                f"grad at {user_line()}: expected a function that returns one float of shape (); "
                f"got {types}. Sum the result, or use jacobian, vjp or has_aux"
            )
        seed = full((), 1, gradient_type(outputs[0].dtype))
        return linear.results(outputs), unflatten(pullback([seed]), linear.input_structure)

    return _by_arguments(f, argnums, traced)


def jacobian(f: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    """Every derivative of `f`, by reverse mode. Each block has a result's axes, then an argument's."""

    def traced(function: Function, primal: Any) -> Any:
        linear = _Traced(function, primal, has_aux)
        outputs, pullback = linear.reverse()
        values, blocks = outputs[: linear.count], []
        for position, value in enumerate(values):
            _require_float(value, "a result")

            def row(seed: Tracer, at: int = position) -> list[Tracer]:
                return pullback([seed if each == at else None for each in range(len(values))])

            blocks.append(unflatten(_over_basis(row, value), linear.input_structure))
        result = unflatten(blocks, linear.output_structure)
        return (result, linear.results(outputs)[1]) if has_aux else result

    return _by_arguments(f, argnums, traced)


def hessian(f: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    """The second derivatives of `f`, by forward mode over reverse mode."""

    def traced(function: Function, primal: Any) -> Any:
        linear = _Traced(jacobian(function, has_aux=has_aux), primal, has_aux)
        columns = []
        for position, value in enumerate(linear.inputs):

            def column(seed: Tracer, at: int = position) -> list[Tracer]:
                return linear.forward(
                    [seed if i == at else None for i in range(len(linear.inputs))]
                )[1]

            leading, trailing = range(value.ndim), range(-value.ndim, 0)
            columns.append([moveaxis(x, leading, trailing) for x in _over_basis(column, value)])
        blocks = (unflatten(row, linear.input_structure) for row in zip(*columns, strict=True))
        result = unflatten(blocks, linear.output_structure)
        return (result, linear.results(linear.reverse()[0])[1]) if has_aux else result

    return _by_arguments(f, argnums, traced)


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`f(*primals)`, and its derivative in the direction of `tangents`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise OperandTypeError("jvp: expected the primals and the tangents as tuples, such as (x,)")

    def traced(primals: Any, tangents: Any) -> Any:
        linear = _Traced(lambda arguments: f(*arguments), primals, has_aux)
        given = leaves_like(tangents, linear.input_structure, "the tangents")
        outputs, new = linear.forward(_matching(given, linear.inputs, "tangent"))
        results, changes = linear.results(outputs), unflatten(new, linear.output_structure)
        return (results[0], changes, results[1]) if has_aux else (results, changes)

    return staged(traced, tuple(primals), tuple(tangents))


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`f(*primals)`, and a function from a cotangent of it to a tuple of those of `primals`."""
    found: list[tuple[_Traced, list[Tracer]]] = []

    def forward(primals: Any) -> Any:
        linear = _Traced(lambda arguments: f(*arguments), primals, has_aux)
        outputs, _ = linear.reverse()
        found.append((linear, outputs[: linear.count]))
        return linear.results(outputs), linear.inputs

    results, inputs = staged(forward, primals)
    linear, outputs = found[0]

    def backward(inputs: list[Tracer], cotangent: Any) -> Any:
        given = leaves_like(cotangent, linear.output_structure, "the cotangent")
        pullback = linear.reverse(inputs)[1]
        return unflatten(pullback(_matching(given, outputs, "cotangent")), linear.input_structure)

    pullback = functools.partial(staged, backward, inputs)
    return (results[0], pullback, results[1]) if has_aux else (results, pullback)


def stop_gradient(x: Any) -> Any:
    """`x`, an array or nested arrays, as a constant to every derivative."""

    def traced(tree: Any) -> Any:
        leaves, structure = flatten(tree)
        return unflatten(
            (Tracer(gradients.stop_gradient(x).node, x.weak) for x in leaves), structure
        )

    return staged(traced, x)


class _Traced:
    """A function of one tree of floats, as a graph. Its outputs are the values, then the aux."""

    def __init__(self, function: Function, primal: Any, has_aux: bool) -> None:
        self.inputs, self.input_structure = flatten(primal)
        for value in self.inputs:
            _require_float(value, "an argument")
        self.output_structure: Structure = None
        self.count = 0

        def flat(*values: Tracer) -> Any:
            result = function(unflatten(values, self.input_structure))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise OperandTypeError(
                    f"has_aux: expected the function to return (value, aux); got {result!r}"
                )
            leaves, self.output_structure = flatten(result[0] if has_aux else result)
            self.count = len(leaves)
            return result

        self._closure = trace_closure(flat, self.inputs)

    def results(self, outputs: Sequence[Tracer]) -> Any:
        return unflatten(outputs, self._closure.structure)

    def reverse(
        self, inputs: list[Tracer] | None = None
    ) -> tuple[list[Tracer], Callable[[Changes], list[Tracer]]]:
        graph, captured, *_ = self._closure
        inputs = self.inputs if inputs is None else inputs
        active = [True] * len(inputs) + [False] * len(captured)
        outputs, pullback = pull_back(graph, [*inputs, *captured], active)

        def rounded(cotangents: Changes) -> list[Tracer]:
            return _rounded(pullback([*cotangents, *[None] * (len(outputs) - self.count)]), inputs)

        return outputs, rounded

    def forward(self, tangents: Changes) -> tuple[list[Tracer], list[Tracer]]:
        graph, captured, *_ = self._closure
        wanted = [at < self.count and kind(x.dtype) == "f" for at, x in enumerate(graph.outputs)]
        given = [*tangents, *[None] * len(captured)]
        outputs, new = push_forward(graph, [*self.inputs, *captured], given, wanted)
        return outputs, _rounded(new, outputs[: self.count])


def _rounded(changes: Changes, values: Sequence[Tracer]) -> list[Tracer]:
    pairs = zip(changes, values, strict=False)
    return [convert(zeros_like(x) if g is None else g, x.dtype) for g, x in pairs]


def _by_arguments(f: Function, argnums: ArgumentNumbers, traced: Function) -> Function:
    """A function that calls `traced(function, primal)`, with `f` as a function of `argnums` alone."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(f, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        places = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if len(set(places)) != len(numbers):
            raise ArgumentError(
                f"expected argnums among {len(args)} positional arguments, each once; got {argnums}"
            )

        def function(primal: Any) -> Any:
            chosen = dict(
                zip(places, [primal] if isinstance(argnums, int) else primal, strict=True)
            )
            return f(*(chosen.get(place, value) for place, value in enumerate(args)), **kwargs)

        primal = args[places[0]] if isinstance(argnums, int) else tuple(args[at] for at in places)
        return staged(functools.partial(traced, function), primal, others=(args, kwargs))

    return wrapper


def _over_basis(function: Callable[[Tracer], list[Tracer]], value: Tracer) -> list[Tracer]:
    """`function` of each unit array shaped like `value`, stacked along the axes of `value`."""
    dtype: DType = gradient_type(value.dtype)
    index = positions(value.size)
    basis = convert(reshaped(index, (value.size, 1)) == index, dtype)
    graph, captured, *_ = trace_closure(function, [Tracer(placeholder(dtype, value.shape))])
    arguments = [Value(reshaped(basis, (value.size, *value.shape)), True)]
    outputs = Batch(value.size).run_whole(graph, arguments + [Value(x, False) for x in captured])
    return [reshaped(x, (*value.shape, *x.shape[1:])) for x in outputs]


def _require_float(value: Tracer, what: str) -> None:
    if kind(value.dtype) != "f":
        raise OperandTypeError(
            f"{user_line()}: expected floats in {what} to differentiate; got {value.dtype}. "
            "Cast it to a float format, or leave it out of argnums"
        )


def _matching(changes: Sequence[Tracer], values: Sequence[Tracer], what: str) -> Changes:
    """The user's tangents or cotangents, in the formats of their values."""
    pairs = list(zip(map(lift, changes), values, strict=True))
    for change, value in pairs:
        if change.shape != value.shape:
            raise ShapeError(
                f"{user_line()}: expected a {what} of shape {value.shape}; got {change.shape}"
            )
    return [convert(g, gradient_type(x.dtype)) if kind(x.dtype) == "f" else None for g, x in pairs]
