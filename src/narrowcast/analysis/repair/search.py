"""Find a small set of operations that, kept wide, brings the error within a target."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from narrowcast.analysis.repair.ranking import ranked
from narrowcast.analysis.repair.sensitivity import Rounding

Passes = Callable[[Set[int]], bool]
"""Whether the model meets the target with these operations wide. Each call is a costly trial."""

PRUNINGS = 40
FAILED_PRUNINGS = 12
"""After this many attempts to narrow a part of the set again, or failed ones, the rest stays."""


class Candidates(NamedTuple):
    suspects: Set[int]
    """What the diagnosis blames. They are tried first, since they need no estimates."""
    others: Mapping[int, float]
    """Every operation that could be kept and is not a product, with the price of keeping it."""
    products: Mapping[int, float]
    """The work that each does."""
    roundings: Callable[[], list[Rounding]]


def fewest(required: Set[int], candidates: Candidates, passes: Passes) -> set[int] | None:
    """`required`, and as little else as passes. None if even all the candidates do not."""
    if passes(required):
        return set(required)
    suspects = (candidates.suspects & candidates.others.keys()) - required
    if passes(required | suspects):
        return _pruned(required, sorted(suspects), passes)
    others = candidates.others.keys() - required
    everything = required | others | candidates.products.keys()
    if not passes(required | others):
        if not passes(everything):
            return None
        products = {x: work for x, work in candidates.products.items() if x not in required}
        order = ranked(products, required | others, candidates.roundings())
        required = required | (_enough(required | others, order, passes) - others)
    # A fault that turns a value to zero or NaN is beyond a first-order estimate.
    prices = {x: candidates.others[x] for x in others - suspects}
    rest = ranked(prices, required | suspects, candidates.roundings())
    return _enough(required, [*sorted(suspects), *rest], passes)


def _enough(required: Set[int], order: list[int], passes: Passes) -> set[int]:
    """Bisect for the shortest start of `order` that passes, given that the whole of it does."""
    length = bisect_left(range(len(order)), True, key=lambda n: passes(required | set(order[:n])))
    return _pruned(required, order[:length], passes)


def _pruned(required: Set[int], chosen: list[int], passes: Passes) -> set[int]:
    """Narrow again whatever can be spared: halves of `chosen`, then quarters, and so on."""
    kept, failures = {*required, *chosen}, 0
    parts = deque(_halves(chosen))
    for _ in range(PRUNINGS):
        if not parts or failures >= FAILED_PRUNINGS:
            break
        part = parts.popleft()
        if passes(kept - set(part)):
            kept -= set(part)
            failures = max(failures - 2, 0)  # Where some could go, more often can.
        else:
            failures += 1
            parts += _halves(part)
    return kept


def _halves(ids: list[int]) -> list[list[int]]:
    middle = len(ids) // 2
    return [ids[middle:], ids[:middle]] if middle else []
