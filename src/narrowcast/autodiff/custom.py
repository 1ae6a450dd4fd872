"""A derivative that the user supplies.

The user's function is traced like any other code, so `narrow` sees each operation in it. Its
results then pass through a marker that carries the rule, and reverse mode replaces the marker.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from narrowcast.ir import Node
from narrowcast.trace import Tracer, operation


@dataclass(frozen=True, eq=False)
class CustomRule:
    name: str
    forward: Callable[[Sequence[Tracer]], tuple[Sequence[Tracer], Sequence[Tracer], object]]
    """From the arguments to the results, the arrays that `backward` needs, and all else it needs."""
    backward: Callable[[object, Sequence[Tracer], Sequence[Tracer]], Sequence[Tracer | None]]
    """From those two and the results' cotangents, to the arguments' cotangents."""
    arity: int
    """How many arrays are arguments. The marker's further operands are ones that were closed over."""


@operation(role="move")
def custom_vjp(
    arguments: Sequence[Tracer], results: Sequence[Tracer], rule: CustomRule
) -> tuple[Tracer, ...]:
    return tuple(results)


def custom_rule_of(node: Node) -> CustomRule | None:
    form = node["composite"].form if node.op == "call" else None
    return dict(form.statics)["rule"] if form and form.operation is custom_vjp else None
