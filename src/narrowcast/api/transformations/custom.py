"""`custom_vjp`: a function with a reverse-mode derivative of the user's own."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from narrowcast.api.compiling.arguments import call_on_copies
from narrowcast.api.compiling.flags import with_flags
from narrowcast.api.compiling.wrapper import Function, Transformed, Wrapper
from narrowcast.api.transformations.staging import (
    called,
    leaves_like,
    lifted,
    staged,
    trace_closure,
    with_weakness,
)
from narrowcast.errors import ArgumentError, OperandTypeError, ShapeError
from narrowcast.formats import kind, wide
from narrowcast.ops.core import convert
from narrowcast.trace import Tracer
from narrowcast.trace.tree import Structure, flatten, unflatten
from narrowcast.transforms.autodiff import custom
from narrowcast.transforms.autodiff.changes import Changes, packed, present, unpacked


class custom_vjp(Wrapper):
    """Wraps `f`, whose derivative `defvjp` then supplies. It can be used as a decorator.

    The arguments at `nondiff_argnums` may be any Python values. They are passed first to `bwd`.
    """

    def __init__(self, f: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        super().__init__(f)
        self._static = sorted(nondiff_argnums)
        self._rules: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*args)` returns `(result, residuals)`, and `bwd(residuals, g)` a tuple.

        That has a cotangent for each argument, or None for zero.
        """
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = called(getattr(self, "__name__", "custom_vjp"), self.function, *self._rules or ())
        if self._rules is None:
            raise ArgumentError(f"{call}: expected defvjp(fwd, bwd) before the first call")
        args = _by_position(call, self.function, args, kwargs)
        if not all(0 <= place < len(args) for place in self._static):
            raise ArgumentError(
                f"{call}: expected nondiff_argnums among {len(args)} arguments; got {self._static}"
            )
        statics = {place: args[place] for place in self._static}
        dynamic = tuple(value for place, value in enumerate(args) if place not in statics)
        rule = functools.partial(_Call, call, self.function, *self._rules, statics, dynamic)
        return staged(call, lambda dynamic: rule(dynamic).results(), dynamic)


def _by_position(
    call: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Every argument, defaults too, in the order in which `bwd` gives their cotangents."""
    if not (kwargs or inspect.isfunction(function) or isinstance(function, Transformed)):
        return args
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise OperandTypeError(f"{call}: {error}") from None
    bound.apply_defaults()
    if bound.kwargs:
        raise OperandTypeError(f"{call}: expected no keyword-only arguments; got {[*bound.kwargs]}")
    return bound.args


class _Call:
    """One call of a `custom_vjp`. Its `fwd` and `bwd` are traced only if reverse mode arrives."""

    def __init__(
        self,
        call: str,
        function: Function,
        fwd: Function,
        bwd: Function,
        statics: dict[int, Any],
        given: tuple[Any, ...],
        dynamic: tuple[Any, ...],
    ) -> None:
        """`dynamic` is the arguments that were `given`, as tracers."""
        self._name, self._fwd, self._bwd = call, fwd, bwd
        self._statics, self._given, self._dynamic = statics, flatten(given)[0], dynamic
        self._leaves, self._structure = flatten(dynamic)
        self._weak = [x.weak for x in self._leaves]
        self._closure = trace_closure(functools.partial(self._call, function), self._leaves, call)

    def results(self) -> Any:
        # The marker only moves values, so none may look like a number that it would round.
        operands = [Tracer(x.node) for x in (*self._leaves, *self._closure.captured)]
        results = [Tracer(x.node) for x in self._closure(self._leaves)]
        rule = custom.CustomRule(self._name, self._forward, len(self._leaves))
        marked = custom.custom_vjp(operands, results, rule)
        return unflatten(with_weakness(marked, self._closure.weak), self._closure.structure)

    def _call(self, function: Function, *values: Tracer) -> Any:
        leaves = with_flags(with_weakness(values, self._weak), self._given)
        arguments = list(unflatten(leaves, self._structure))
        for place, value in self._statics.items():
            arguments.insert(place, value)
        return call_on_copies(function, *arguments)

    def _forward(
        self, operands: Sequence[Tracer]
    ) -> tuple[list[Tracer], list[Tracer], custom.CustomBackward]:
        def both(*values: Tracer) -> tuple[list[Any], Any]:
            pair = self._call(self._fwd, *values)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise OperandTypeError(
                    f"{self._name}: expected fwd to return (result, residuals); got {pair!r}"
                )
            results = leaves_like(self._name, "the result of fwd", pair[0], self._closure.structure)
            return results, pair[1]

        arguments, closed_over = operands[: len(self._weak)], operands[len(self._weak) :]
        results, residuals = self._rebound(both, arguments, closed_over)
        for new, old in zip(results, self._closure.results, strict=True):
            self._require_shape("fwd", new, old)
        saved, structure = flatten(residuals)
        backward = functools.partial(self._backward, structure, [x.weak for x in saved])
        return results, [*saved, *closed_over], backward

    def _backward(
        self,
        structure: Structure,
        weak: list[bool],
        saved: Sequence[Tracer],
        given: Sequence[Tracer],
    ) -> Changes:
        count, flags = len(weak), []

        def flat(*values: Tracer) -> list[Tracer]:
            residuals = unflatten(values[:count], structure)
            cotangent = unflatten(values[count:], self._closure.structure)
            returned = self._bwd(*self._statics.values(), residuals, cotangent)
            if not isinstance(returned, tuple | list) or len(returned) != len(self._dynamic):
                raise OperandTypeError(
                    f"{self._name}: expected bwd to return a tuple of {len(self._dynamic)} "
                    f"cotangents; got {returned!r}"
                )
            pairs = zip(returned, self._dynamic, strict=True)
            cotangents = [g for pair in pairs for g in self._cotangents(*pair)]
            flags.extend(present(cotangents))
            return packed(cotangents)

        arguments = [*with_weakness(saved[:count], weak), *given]
        cotangents = self._rebound(flat, arguments, saved[count:])
        return unpacked((Tracer(g.node) for g in cotangents), flags)

    def _rebound(
        self, function: Function, arguments: Sequence[Tracer], closed_over: Sequence[Tracer]
    ) -> Any:
        """`function(*arguments)`, reading `closed_over` for what the wrapped function closed over.

        The tracers that it really closes over belong to a graph that has since been replayed.
        """
        pairs = zip(self._closure.captured, closed_over, strict=True)
        current = {old.node: convert(new, old.dtype) for old, new in pairs}
        closure = trace_closure(function, arguments, self._name)
        closure = closure._replace(captured=[current.get(x.node, x) for x in closure.captured])
        return unflatten(closure(arguments), closure.structure)

    def _cotangents(self, returned: Any, argument: Any) -> Changes:
        values, structure = flatten(argument)
        if returned is None:
            return [None] * len(values)
        leaves = lifted(self._name, leaves_like(self._name, "a cotangent", returned, structure))
        cotangents: list[Tracer | None] = []
        for g, value in zip(leaves, values, strict=True):
            self._require_shape("bwd", g, value)
            dtype = g.dtype if kind(g.dtype) == "f" else wide(value.dtype)
            cotangents.append(convert(g, dtype) if kind(value.dtype) == "f" else None)
        return cotangents

    def _require_shape(self, name: str, given: Tracer, model: Tracer) -> None:
        if given.shape != model.shape:
            raise ShapeError(
                f"{self._name}: expected {name} to give shape {model.shape}; got {given.shape}"
            )
