"""The table of ONNX operators.

An operator is a function whose positional parameters are the node's inputs, in order, and whose
other parameters are its attributes. A parameter's annotation says how it is read:

- `Tracer`: data. `Sequence[Tracer]` takes all the remaining inputs. A tensor attribute with this
  annotation arrives as a constant.
- `Indices`: a traced value that is only a position or a shape, which `narrow` leaves wide.
- `Tracer | float`: data, passed as a Python number where the model has a scalar constant.
- anything else: a static value, passed as numbers, strings and tuples. If it depends on the values
  of the model's inputs, the program is split there.

An attribute that became an input in a later opset keeps its parameter, so one function serves both.

These keyword-only parameters describe the node, and an operator gets those that it declares:

- `output_count`: how many outputs it has.
- `node_name` and `counters`: what the draws of a random node depend on. See `streams`.
- `input_types`: the element type of each input, or None, as it is in the model before `narrow`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, get_args

from narrowcast.frontends.onnx.read.nodes import SourceValue
from narrowcast.ir import Trait
from narrowcast.trace import Operation, Tracer
from narrowcast.trace.operation import Role

F = TypeVar("F", bound=Callable[..., Any])


class Operator(Operation[Any]):
    def __init__(
        self,
        function: Callable[..., Any],
        role: Role,
        name: str,
        sizes: Callable[..., Tracer] | None,
        traits: Trait,
    ) -> None:
        super().__init__(function, role, name, traits=traits)
        self.sizes = sizes and Operation(sizes, role, name)

    @cached_property
    def numbers(self) -> set[str]:
        """The operands that may also be Python's numbers."""
        return self.operands & self.annotated_with(float)


class Structural(NamedTuple):
    """An operator that computes nothing itself: it directs the import, or arranges its values."""

    function: Callable[..., Sequence[SourceValue] | None]
    positions: frozenset[int]


Definition = Callable[[Mapping[str, Any]], Operator | Structural]
"""From a node's attributes to its operator."""

OPERATORS: dict[tuple[str, str], dict[int, Definition]] = defaultdict(dict)
"""For each domain and operator type, its definition from each opset version on."""


def operator(
    name: str,
    *,
    since: int = 7,
    role: Role | Callable[[Mapping[str, Any]], Role] = "compute",
    domain: str = "",
    sizes: Callable[..., Tracer] | None = None,
    traits: Trait = Trait.NONE,
) -> Callable[[F], F]:
    """Register a function as an operator. Its `role` may be a function of the node's attributes.

    `sizes` is for results whose shapes depend on data. It takes the operator's arguments and gives
    an int64 vector, whose values then reach the operator as the keyword-only tuple `sizes`.
    """

    def register(function: F) -> F:
        roles = get_args(Role) if callable(role) else [role]
        in_role = {each: Operator(function, each, name, sizes, traits) for each in roles}
        OPERATORS[domain, name][since] = lambda attributes: in_role[
            role(attributes) if callable(role) else role
        ]
        return function

    return register


def structural(name: str, *, since: int = 7, positions: tuple[int, ...] = ()) -> Callable[[F], F]:
    """Register a function of the `Binder`, a node's inputs as `SourceValue`s, and its attributes.

    It returns the node's results, or None once it has scheduled the work that defines them.
    `positions` are the inputs that it reads only as shapes, indices or sizes.
    """

    def register(function: F) -> F:
        OPERATORS["", name][since] = lambda _: Structural(function, frozenset(positions))
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Definition | None:
    versions = OPERATORS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
