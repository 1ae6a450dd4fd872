"""The table of ONNX operators.

An operator is a function whose positional parameters are the node's inputs, in order, and whose
other parameters are its attributes. A parameter's annotation says how it is read:

- `Tracer`: data. `Sequence[Tracer]` takes all the remaining inputs.
- `Indices`: a traced value that is only a position or a shape, which `narrow` leaves wide.
- `Tracer | float`: data, passed as a Python number where the model has a scalar constant.
- anything else: a value that must be known once shapes are, passed as numbers and tuples.

An attribute that became an input in a later opset keeps its parameter, so one function serves both.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from narrowcast.trace import Operation
from narrowcast.trace.operation import Role

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: dict[tuple[str, str], dict[int, Operation[Any]]] = defaultdict(dict)
"""For each domain and operator type, its function from each opset version on."""


def operator(
    name: str, *, since: int = 7, role: Role = "compute", domain: str = ""
) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS[domain, name][since] = Operation(function, role, name)
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Operation[Any] | None:
    versions = OPERATORS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
