"""Find a small set of operations that, kept wide, brings the error within a target."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice

import numpy as np

from narrowcast.analysis.search.ranking import ranked
from narrowcast.analysis.search.sensitivity import RoundingCost

FAILED_PRUNINGS = 12
"""After this many failed attempts to narrow a part of the set again, the rest stays."""

NEAR_MISS = 2
"""Roundings can cancel, so a miss by less than this factor does not show that fewer nodes miss."""

FORESEEN = 4
"""How many of the parts that wait to be narrowed again are tried side by side."""


@dataclass(frozen=True)
class Search:
    error: Callable[[Set[int]], float]
    """With these operations wide. Each new call is a costly trial."""
    target: float
    can_refine: Callable[[], bool]
    """Whether there is time for a trial that could only make a good set smaller."""
    roundings: Callable[[], list[RoundingCost]]
    foresee: Callable[[Iterable[Set[int]]], None] = lambda _: None
    """Is told the set that is tried next, and then some that may follow. It changes no answer."""
    takes_chances: bool = False
    """Whether a set that passes because roundings cancel will do, rather than one with a product.
    Such a set is a repair for these samples, but says nothing of what is to blame."""

    def passes(self, kept: Set[int]) -> bool:
        return self.error(kept) <= self.target

    def fewest(
        self,
        required: Set[int],
        suspects: Set[int],
        others: Mapping[int, float],
        products: Mapping[int, float],
    ) -> set[int] | None:
        """`required`, and as little else as passes. None if even all the candidates do not.

        `suspects` are tried first, since they need no estimates. `others` and `products` have the
        price of keeping each, and a product is kept only if all the others are not enough.
        """
        first = sorted(suspects - required)
        start = {*required, *first}
        self.foresee([required, start])
        if self.passes(required):
            return set(required)
        if self.passes(start):
            return self.pruned(required, first)
        cheap = {x: price for x, price in others.items() if x not in start}
        dear = {x: price for x, price in products.items() if x not in start}
        order = ranked(cheap, start, self.roundings())
        if length := self._enough(start, order) or self._enough_by_chance(start, order):
            return self.pruned(required, [*first, *order[:length]])
        last_resort = ranked(dear, start | cheap.keys(), self.roundings())
        if (length := self._enough(start | cheap.keys(), last_resort)) is None:
            return None
        needed = self.pruned(start | cheap.keys(), last_resort[:length]) - cheap.keys()
        if self.passes(needed - set(first)):
            return needed - set(first)
        order = ranked(cheap, needed, self.roundings())
        length = 0 if self.passes(needed) else self._enough(needed, order)
        return self.pruned(needed - set(first), [*first, *order[:length]])

    def _enough(self, start: Set[int], order: list[int]) -> int | None:
        """How much of the start of `order` passes with `start`, which by itself does not.

        The estimates say what share of the squared error each length leaves. They are trusted for
        as long as they halve the lengths in doubt at least every other time.
        """
        left = _left(start, order, self.roundings())
        short, long, bisects = 0, len(order) + 1, False
        while long - short > 1 and (long > len(order) or self.can_refine()):
            error = min(self.error(start | set(order[:short])), 1)
            fitting = np.flatnonzero(
                left <= left[short] * (0.97 * self.target / max(error, 1e-300)) ** 2
            )
            guess = int(fitting[0]) if fitting.size and left[short] else long
            if long > len(order):
                length = min(max(guess, 2 * short, 1), len(order))
            elif bisects or not short < guess < long:
                length = (short + long) // 2
            else:
                length = guess
            bisects = not bisects
            longer = (length + long) // 2 if long <= len(order) else min(2 * length, len(order))
            self.foresee(start | set(order[:x]) for x in (length, (short + length) // 2, longer))
            if self.passes(start | set(order[:length])):
                long = length
            else:
                short = length
        return long if long <= len(order) else None

    def _enough_by_chance(self, start: Set[int], order: list[int]) -> int | None:
        """A length that passes although the whole of `order` has narrowly missed."""
        if not self.takes_chances or self.error(start | set(order)) > NEAR_MISS * self.target:
            return None
        lengths = [len(order) * eighths // 8 for eighths in (7, 6, 5, 4)]
        self.foresee(start | set(order[:x]) for x in lengths)
        return next((x for x in lengths if x and self.passes(start | set(order[:x]))), None)

    def pruned(self, required: Set[int], chosen: Sequence[int]) -> set[int]:
        """Narrow again what can be spared of `chosen`, which cannot be as a whole: by halves."""
        kept, failures = {*required, *chosen}, 0
        needed = deque([chosen])
        while needed and failures < FAILED_PRUNINGS and self.can_refine():
            halves = _halves(needed.popleft())
            if halves:
                later = (half for part in islice(needed, FORESEEN - 1) for half in _halves(part))
                self.foresee([kept - set(half) for half in (*halves, *later)])
            if spare := next((half for half in halves if self.passes(kept - set(half))), None):
                kept -= set(spare)
                halves.remove(spare)
            # Where some could go, more often can.
            failures = max(failures - 2, 0) if spare else failures + len(halves)
            needed += halves
        return kept


def _left(start: Set[int], order: list[int], roundings: Iterable[RoundingCost]) -> "np.ndarray":
    """The estimated squared error with each start of `order` wide, from none of it to all."""
    needs = dict.fromkeys(start, 0) | {x: length for length, x in enumerate(order, start=1)}
    saved = np.zeros(len(order) + 2)
    for operations, cost in roundings:
        saved[min(max(needs.get(x, math.inf) for x in operations), len(order) + 1)] += cost  # type: ignore[index]
    return np.cumsum(saved[::-1])[::-1][1:]


def _halves(ids: Sequence[int]) -> list[Sequence[int]]:
    middle = len(ids) // 2
    return [ids[middle:], ids[:middle]] if middle else []
