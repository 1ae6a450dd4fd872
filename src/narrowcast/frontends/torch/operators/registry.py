"""The table of ATen operators. One that is missing goes through PyTorch's decompositions.

An operator is a function whose parameters have the names that ATen's schemas give them, with `x`
for `self` and `input`. It serves each overload, and the in-place form too. A tensor arrives as a
tracer: as data, unless it is annotated `Indices` and holds no floats. A Python number arrives as
itself, and so takes part in float32, as on a GPU. Data arrives wide, and each result is then
rounded once to its type.

These parameters are not ATen's, and an operator gets those that it declares:

- `like`, `other_shape`: the shape of `x`, or of `other`, whose values it then does not read.
- `dtype`: the type to compute its result in.
- `seed`: a traced integer of its own, if this call draws random numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from narrowcast.ir import Trait
from narrowcast.trace import Operation, Tracer
from narrowcast.trace.operation import Role

F = TypeVar("F", bound=Callable[..., Any])
Number = Tracer | float
"""A tensor, or a Python number."""
Axes = tuple[int, ...] | int | None
Sizes = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class AtenOperator:
    function: Callable[..., Any]
    role: Role = "compute"
    traits: Trait = Trait.NONE
    multiplies: bool = False
    """Whether it has products, whose factors arrive narrow. Autocast makes such a call narrow."""
    widens: bool = True
    """Whether its data arrives wide, if it computes and has no products."""
    fills: tuple[str, ...] = ()
    """The numbers that PyTorch puts in the result's type, and refuses if they overflow it."""
    updates: tuple[str, ...] = ()
    """The arguments that it writes to unannounced. Their new values follow its results."""

    @cached_property
    def signature(self) -> Operation[Any]:
        return Operation(self.function, name="signature")


OPERATORS: dict[str, AtenOperator] = {}


def aten(names: str, **facts: Any) -> Callable[[F], F]:
    """Register a function for each of these names. The facts are fields of `AtenOperator`."""

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names.split(), AtenOperator(function, **facts)))
        return function

    return register
