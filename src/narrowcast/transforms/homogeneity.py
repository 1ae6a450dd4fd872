"""Which constants of a program can be multiplied by powers of two without changing its outputs.

Let each float be stored at `2**e` times its size. A product's `e` is the sum of its factors', a
root halves it, and the terms of a sum must share one. Any other use of a float needs `e` to be 0.
These are linear equations, read from the primitives in each operation's body, so nothing is known
of norms or of residual streams. Their solutions are the ways to rescale the program.

Invariant: under a solution, each float32 result has the same digits as before, unless it leaves
float32's normal range.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from narrowcast.formats import FLOAT32, Format
from narrowcast.formats.rounding import decode
from narrowcast.ir import VIEWS, Graph, Node

Exponent = Mapping[int, Fraction]
"""A sum of multiples of unknowns, which go by number."""

UNSCALED: Exponent = {}

Key = TypeVar("Key")

_ALIKE = {
    *VIEWS,
    *("add", "subtract", "negate", "absolute", "minimum", "maximum", "remainder"),
    *("equal", "less", "less_equal", "select", "concat", "take"),
}
"""These commute with scaling all their float operands by one factor."""


class Freedom(NamedTuple):
    """One way to rescale. At each step along it, each of these gains so many factors of two."""

    operations: Mapping[int, int]
    """The results of source operations, by id."""
    constants: Mapping[str, int]

    def plus(self, other: "Freedom", steps: int) -> "Freedom":
        def added(own: Mapping[Key, int], others: Mapping[Key, int]) -> dict[Key, int]:
            sums = {x: own.get(x, 0) + steps * others.get(x, 0) for x in {**own, **others}}
            return {x: total for x, total in sums.items() if total}

        return Freedom(
            added(self.operations, other.operations), added(self.constants, other.constants)
        )


class Equations:
    """Each is solved for its newest unknown, so a change is made up for as early as it can be."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._solved: dict[int, Exponent] = {}
        """In terms of older unknowns."""

    def unknown(self) -> Exponent:
        return {next(self._numbers): Fraction(1)}

    def equate(self, first: Exponent, *others: Exponent) -> Exponent:
        for other in others:
            if difference := self._resolved(_sum(first, other, -1)):
                weight = difference.pop(newest := max(difference))
                self._solved[newest] = _sum(UNSCALED, difference, -1 / weight)
        return self._resolved(first)

    def _resolved(self, exponent: Exponent) -> dict[int, Fraction]:
        terms = dict(exponent)
        while known := terms.keys() & self._solved.keys():
            weight = terms.pop(newest := max(known))
            terms = _sum(terms, self._solved[newest], weight)
        return terms

    def through(
        self, body: Graph, operands: Sequence[Exponent], settings: Mapping[float, Exponent]
    ) -> list[Exponent]:
        """The exponents of a body's results. `settings` are the numbers in it that can change."""
        found: dict[Node, Sequence[Exponent]] = {
            node: [exponent] for node, exponent in zip(body.inputs, operands, strict=True)
        }
        for node in body.nodes:
            if node.op == "call":
                given = [found[x][0] for x in node.inputs]
                found[node] = self.through(node["composite"].body, given, settings)
            elif node.op == "result" and node.inputs[0].op == "call":
                found[node] = [found[node.inputs[0]][node["index"]]]
            elif node.op == "const":
                found[node] = [self._of_constant(node, settings)]
            elif node.op != "input":
                floats = [found[x][0] for x in node.inputs if isinstance(x.dtype, Format)]
                result = self._of_primitive(node, floats) if floats else UNSCALED
                found[node] = [result if isinstance(node.dtype, Format) else UNSCALED]
        return [found[x][0] for x in body.outputs]

    def _of_constant(self, node: Node, settings: Mapping[float, Exponent]) -> Exponent:
        if not isinstance(node.dtype, Format) or node.size != 1:
            return UNSCALED
        value = float(decode(node["value"].data, node.dtype).item())
        is_scale_free = value == 0 or not math.isfinite(value)
        return self.unknown() if is_scale_free else settings.get(value, UNSCALED)

    def _of_primitive(self, node: Node, floats: list[Exponent]) -> Exponent:
        op, combine = node.op, node.attributes.get("combine")
        is_wide = isinstance(node.dtype, Format) and node.dtype.holds(FLOAT32)
        if op in _ALIKE or (combine and combine != "multiply") or (op == "cast" and is_wide):
            return self.equate(*floats)
        if op == "multiply" or (op == "dot" and len(floats) == len(node.inputs) == 2):
            return _sum(floats[0], floats[1])
        if op == "fma":
            return self.equate(_sum(floats[0], floats[1]), floats[2])
        if op == "divide":
            return _sum(floats[0], floats[1], -1)
        if op == "sqrt":
            return _sum(UNSCALED, floats[0], Fraction(1, 2))
        return self.equate(UNSCALED, *floats)

    def freedoms(
        self, operations: Mapping[int, Sequence[Exponent]], constants: Mapping[str, Exponent]
    ) -> list[Freedom]:
        """One for each unknown that is left, the newest first, in its least whole step.

        An operation with several results counts as the one that grows most.
        """
        results: dict[int, dict[int, list[Fraction]]] = defaultdict(dict)
        factors: dict[int, dict[str, Fraction]] = defaultdict(dict)
        for id_, exponents in operations.items():
            for exponent in exponents:
                for unknown, weight in self._resolved(exponent).items():
                    results[unknown].setdefault(id_, []).append(weight)
        for name, exponent in constants.items():
            for unknown, weight in self._resolved(exponent).items():
                factors[unknown][name] = weight
        found = []
        for unknown in sorted(factors, reverse=True):
            weights = itertools.chain(factors[unknown].values(), *results[unknown].values())
            step = math.lcm(*(weight.denominator for weight in weights))
            found.append(
                Freedom(
                    {x: int(step * max(each)) for x, each in results[unknown].items()},
                    {x: int(step * weight) for x, weight in factors[unknown].items()},
                )
            )
        return found


def _sum(first: Exponent, second: Exponent, weight: Fraction | int = 1) -> dict[int, Fraction]:
    total = dict(first)
    for unknown, own in second.items():
        total[unknown] = total.get(unknown, 0) + weight * own
    return {unknown: each for unknown, each in total.items() if each}
