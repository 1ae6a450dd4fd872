"""`custom_vjp`: a function with a reverse-mode derivative of the user's own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from narrowcast.api.staging import leaves_like, staged, trace_closure
from narrowcast.autodiff import custom
from narrowcast.errors import OperandTypeError, ShapeError, TraceError
from narrowcast.formats import kind
from narrowcast.trace import Tracer, lift, splice
from narrowcast.trace.tree import flatten, unflatten


class custom_vjp:
    """Wraps `f`, whose derivative `defvjp` then supplies. It can be used as a decorator.

    The arguments at `nondiff_argnums` may be any Python values. They are passed first to `bwd`.
    """

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f, updated=())
        self._function, self._static = f, sorted(nondiff_argnums)
        self._name = getattr(f, "__name__", "a function")
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` returns the result and residuals; `bwd(residuals, g)`, a cotangent for each."""
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise TraceError(
                f"expected {self._name}.defvjp(fwd, bwd) before a call of {self._name}"
            )
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        statics = {place: bound.args[place] for place in self._static}
        dynamic = tuple(value for place, value in enumerate(bound.args) if place not in statics)
        return staged(functools.partial(self._traced, *self._rules, statics), dynamic)

    def _traced(
        self,
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
        statics: dict[int, Any],
        dynamic: Any,
    ) -> Any:
        leaves, structure = flatten(dynamic)

        def arguments(values: Sequence[Tracer]) -> list[Any]:
            merged = list(
                unflatten(
                    (Tracer(x.node, y.weak) for x, y in zip(values, leaves, strict=True)), structure
                )
            )
            for place, value in statics.items():
                merged.insert(place, value)
            return merged

        closure = trace_closure(lambda *values: self._function(*arguments(values)), leaves)
        results = splice(closure.graph, [x.node for x in (*leaves, *closure.captured)])

        def forward(values: Sequence[Tracer]) -> tuple[list[Tracer], list[Tracer], object]:
            result, residuals = fwd(*arguments(values))
            saved, context = flatten(residuals)
            outputs = leaves_like(result, closure.structure, f"the result of {self._name}'s fwd")
            return list(map(lift, outputs)), list(map(lift, saved)), context

        def backward(
            context: Any, saved: Sequence[Tracer], given: Sequence[Tracer]
        ) -> list[Tracer | None]:
            returned = bwd(
                *statics.values(), unflatten(saved, context), unflatten(given, closure.structure)
            )
            if not isinstance(returned, tuple | list) or len(returned) != len(dynamic):
                raise OperandTypeError(
                    f"expected the bwd of {self._name} to return a tuple of {len(dynamic)} cotangents; got {returned!r}"
                )
            return [
                g for pair in zip(returned, dynamic, strict=True) for g in self._cotangents(*pair)
            ]

        rule = custom.CustomRule(self._name, forward, backward, len(leaves))
        marked = custom.custom_vjp([*leaves, *closure.captured], results, rule)
        return unflatten(marked, closure.structure)

    def _cotangents(self, returned: Any, argument: Any) -> list[Tracer | None]:
        values, structure = flatten(argument)
        if returned is None:
            return [None] * len(values)
        cotangents = list(
            map(lift, leaves_like(returned, structure, f"a cotangent of {self._name}"))
        )
        for g, value in zip(cotangents, values, strict=True):
            if g.shape != value.shape:
                raise ShapeError(
                    f"expected the bwd of {self._name} to give shape {value.shape}; got {g.shape}"
                )
        return [Tracer(g.node) if kind(g.dtype) == "f" else None for g in cotangents]
