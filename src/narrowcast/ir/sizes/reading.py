"""Read a scope's sizes for another call, by one Python function that is written for the purpose.

Guards are checked in the order in which they were found, and each size is computed when it is
first needed. So no function of sizes is called with arguments that the trace would have refused.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

from narrowcast.ir.sizes.scope import Dimension, Scope
from narrowcast.ir.sizes.size import Size

Reader = Callable[[tuple[int, ...]], list[int] | None]
"""From the numbers that describe a call to the wanted sizes, or None if a guard fails."""

_SIGNS = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}


def reader(scope: Scope, described: Sequence[int], wanted: Sequence[int]) -> Reader:
    """`described` are the numbers of any call that the scope's program is for."""
    lines = ["def read(numbers):"]
    names: dict[str, Any] = {}
    defined: set[int] = set()

    def variables_in(value: Any) -> list[int]:
        is_own = type(value) is Size and value.scope is scope
        return [at for monomial in value.polynomial for at in monomial] if is_own else []

    def refuse_unless(condition: str) -> None:
        lines.append(f"if not {condition}: return None")

    def define(variables: list[int]) -> None:
        """With those that they are derived from, which come earlier. A chain may be long."""
        fresh: set[int] = set()
        while variables:
            if (at := variables.pop()) not in defined and at not in fresh:
                fresh.add(at)
                if not isinstance(variable := scope.variables[at], Dimension):
                    variables += (x for each in variable.arguments for x in variables_in(each))
        defined.update(fresh)
        for at in sorted(fresh):
            if isinstance(variable := scope.variables[at], Dimension):
                lines.append(f"v{at} = numbers[{variable.position}]")
                refuse_unless(f"{variable.lowest} <= v{at} <= {variable.highest}")
            else:
                arguments = ", ".join(map(text, variable.arguments))
                lines.append(f"v{at} = {text(variable.function)}({arguments})")

    def text(value: Any) -> str:
        if type(value) is int or (type(value) is Size and value.scope is not scope):
            return str(int(value))
        if type(value) is not Size:
            names[name := f"c{len(names)}"] = value
            return name
        terms = value.polynomial.items()
        return " + ".join("*".join([str(times), *(f"v{at}" for at in x)]) for x, times in terms)

    define([at for at, x in enumerate(scope.variables) if isinstance(x, Dimension)])
    refuse_unless(f"numbers == ({''.join(f'{text(size)}, ' for size in described)})")
    for (relation, _), size in scope.guards.items():
        define(variables_in(size))
        refuse_unless(f"{text(size)} {_SIGNS[relation]} 0")
    define([at for size in wanted for at in variables_in(size)])
    lines.append(f"return [{', '.join(map(text, wanted))}]")
    exec("\n    ".join(lines), names)
    return cast("Reader", names.pop("read"))
