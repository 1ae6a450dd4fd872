"""One ATen call as one operation of ours.

Its body follows the types of its operands, so `narrow` can trace it again for any format.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from narrowcast.formats import BOOL, DType, kind, promote, wide
from narrowcast.frontends.torch.operators.registry import AtenOperator
from narrowcast.ir import Source, Trait
from narrowcast.ops.core import convert, positions, reshaped
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isfinite
from narrowcast.ops.gradients import stop_gradient
from narrowcast.ops.moving.indexing import scatter
from narrowcast.ops.moving.shapes import ravel
from narrowcast.trace import Indices, Operation, Tracer
from narrowcast.trace.operation import Role


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among a call's arguments."""

    is_index: bool
    at: int


@dataclass(frozen=True)
class Call:
    """All of a call but its tensors."""

    name: str
    operator: AtenOperator
    role: Role
    arguments: tuple[tuple[str, Any], ...] = field(compare=False)
    """Nested tuples of slots and static values."""
    dtypes: tuple[DType | None, ...]
    """Of its results. None is the type in which its data meet."""
    is_detached: bool = False
    checked: tuple[int, ...] = ()
    """The data that are numbers which PyTorch refuses if they overflow. All is NaN then."""
    spelling: Any = field(init=False)
    """The arguments, in a form that tells 1 from 1.0, and 0.0 from -0.0."""

    def __post_init__(self) -> None:
        spelled = mapped(lambda x: repr(x) if type(x) in (bool, float) else x, self.arguments)
        object.__setattr__(self, "spelling", spelled)

    def recorded(
        self, data: Sequence[Tracer], indices: Sequence[Tracer], source: Source | None
    ) -> tuple[Tracer, ...]:
        operation = _operation(_evaluated, self.name, self.role, self.operator.traits)
        form, operands = operation.bind((data, indices, self), {})
        results: tuple[Tracer, ...] = form.record(operands, source)
        return results

    def written(self, base: Tracer, which: int, values: Tracer, source: Source | None) -> Tracer:
        """`base`, with `values` in the place of one of the views that this call takes of it."""
        operation = _operation(_written, "copy_", "move", Trait.NONE)
        form, operands = operation.bind((base, values, self, which), {})
        result: Tracer = form.record(operands, source)
        return result


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Nested lists become tuples."""
    if isinstance(value, list | tuple):
        return tuple(mapped(function, each) for each in value)
    return function(value)


@cache
def _operation(
    function: Callable[..., Any], name: str, role: Role, traits: Trait
) -> Operation[Any]:
    return Operation(function, role, name, traits=traits)


def _evaluated(
    data: Sequence[Tracer], indices: Sequence[Indices], call: Call
) -> tuple[Tracer, ...]:
    operator, own = call.operator, promote(*(x.dtype for x in data)) if data else None
    dtypes: list[Any] = [own if each is None else each for each in call.dtypes]
    widens = call.role == "compute" and operator.widens and not operator.multiplies
    work = wide(dtypes[0]) if widens and kind(dtypes[0]) == "f" else dtypes[0]
    operands = [x if call.role == "cast" else _arriving(x, dtypes[0], work) for x in data]

    def filled(x: Any) -> Any:
        return (indices if x.is_index else operands)[x.at] if isinstance(x, Slot) else x

    arguments = {name: mapped(filled, x) for name, x in call.arguments}
    if "dtype" in operator.signature.parameters:
        arguments["dtype"] = work
    found = operator.function(**arguments)
    results = [found] if isinstance(found, Tracer) else list(found)
    for at in call.checked:
        results = [where(isfinite(operands[at]), x, math.nan) for x in results]
    results = list(map(convert, results, dtypes))
    return tuple(map(stop_gradient, results) if call.is_detached else results)


def _arriving(x: Tracer, result: DType, work: DType) -> Tracer:
    """An integer is rounded to the type of a float result, as PyTorch does."""
    if kind(result) == "f":
        return convert(convert(x, result), work)
    return x if kind(x.dtype) == "f" or result == BOOL else convert(x, promote(x.dtype, result))


def _written(base: Tracer, values: Tracer, call: Call, which: int) -> Tracer:
    """The same view of the positions says where each value goes."""
    places = _evaluated([reshaped(positions(base.size), base.shape)], [], call)[which]
    dtype = promote(base.dtype, values.dtype)
    flat = scatter(convert(ravel(base), dtype), [places], convert(values, dtype))
    return reshaped(flat, base.shape)
