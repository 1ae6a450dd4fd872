"""Order operations by how much it helps to keep them wide.

Keeping one operation seldom helps, since its neighbours round the same values. So the order is
found backward: with all of them wide, narrow the one that adds the least error, and repeat. What
is left last are the runs of neighbours that matter.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Set

from narrowcast.analysis.search.sensitivity import RoundingCost


def ranked(prices: Mapping[int, float], kept: Set[int], roundings: list[RoundingCost]) -> list[int]:
    """The operations that have a price, the best value first. Only they and `kept` can be wide."""
    avoidable: dict[int, dict[int, RoundingCost]] = defaultdict(dict)
    for number, rounding in enumerate(roundings):
        if all(each in prices or each in kept for each in rounding.operations):
            for each in rounding.operations:
                avoidable[each][number] = rounding

    def entry(operation: int) -> tuple[float, int]:
        saved = sum(rounding.cost for rounding in avoidable[operation].values())
        return saved / prices[operation], operation

    queue = sorted(map(entry, prices))
    narrowed: dict[int, None] = {}
    while queue:
        _, operation = heapq.heappop(queue)
        if operation in narrowed:  # An entry from before a neighbour was narrowed.
            continue
        narrowed[operation] = None
        for number, rounding in avoidable.pop(operation).items():
            for neighbour in rounding.operations - {operation}:
                del avoidable[neighbour][number]
                if neighbour in prices:
                    heapq.heappush(queue, entry(neighbour))
    return list(reversed(narrowed))


def shares(roundings: list[RoundingCost], kept: Set[int]) -> dict[int, float]:
    """Each operation's part of the squared error of a model in which only `kept` are wide."""
    parts: dict[int, float] = defaultdict(float)
    for rounding in roundings:
        narrow = rounding.operations - kept
        for each in narrow:
            parts[each] += rounding.cost / len(narrow)
    total = sum(parts.values())
    return {each: part / total for each, part in parts.items() if part}
