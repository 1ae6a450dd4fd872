"""A derivative that the user supplies.

The user's function is traced like any other code, so `narrow` sees each operation in it. Its
results then pass through a marker that carries the rule, and reverse mode replaces the marker.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from narrowcast.ir import Node
from narrowcast.trace import Tracer, operation
from narrowcast.transforms.autodiff.changes import Changes

CustomBackward = Callable[[Sequence[Tracer], Sequence[Tracer]], Changes]
"""From the residuals and the results' cotangents, to the arguments' cotangents."""


@dataclass(frozen=True, eq=False)
class CustomRule:
    name: str
    """The function, and the line that called it."""
    forward: Callable[[Sequence[Tracer]], tuple[list[Tracer], list[Tracer], CustomBackward]]
    """From the marker's operands to the results, the residuals, and the way back."""
    arity: int
    """How many operands are arguments. The function closed over the rest."""


@operation(role="move")
def custom_vjp(
    operands: Sequence[Tracer], results: Sequence[Tracer], rule: CustomRule
) -> tuple[Tracer, ...]:
    return tuple(results)


def custom_rule_of(node: Node) -> CustomRule | None:
    form = node["composite"].form if node.op == "call" else None
    return dict(form.statics)["rule"] if form and form.operation is custom_vjp else None
