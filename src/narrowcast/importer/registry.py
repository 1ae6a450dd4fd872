"""The table of ONNX operators.

An operator is a function whose positional parameters are the node's inputs, in order, and whose
other parameters are its attributes. A parameter's annotation says how it is read:

- `Tracer`: data. `Sequence[Tracer]` takes all the remaining inputs. A tensor attribute with this
  annotation arrives as a constant.
- `Indices`: a traced value that is only a position or a shape, which `narrow` leaves wide.
- `Tracer | float`: data, passed as a Python number where the model has a scalar constant.
- anything else: a static value, passed as numbers, strings and tuples. If it depends on the values
  of the model's inputs, the program is split there.

The keyword-only parameter `output_count` receives the node's number of outputs.

An attribute that became an input in a later opset keeps its parameter, so one function serves both.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from narrowcast.trace import Operation, Tracer
from narrowcast.trace.operation import Role

F = TypeVar("F", bound=Callable[..., Any])


class Operator(Operation[Any]):
    def __init__(
        self,
        function: Callable[..., Any],
        role: Role,
        name: str,
        sizes: Callable[..., Tracer] | None = None,
    ) -> None:
        super().__init__(function, role, name)
        self.sizes = sizes


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = defaultdict(dict)
"""For each domain and operator type, its function from each opset version on."""


def operator(
    name: str,
    *,
    since: int = 7,
    role: Role = "compute",
    domain: str = "",
    sizes: Callable[..., Tracer] | None = None,
) -> Callable[[F], F]:
    """Register a function as an operator.

    `sizes` is for results whose shapes depend on data. It takes the operator's arguments and gives
    an int64 vector, whose values then reach the operator as the keyword-only tuple `sizes`.
    """

    def register(function: F) -> F:
        OPERATORS[domain, name][since] = Operator(function, role, name, sizes)
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    versions = OPERATORS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
