"""One choice for each weight, with the least total cost for a total size."""

from collections.abc import Sequence

import numpy as np

STEPS = 2**14
"""The room above the smallest mix is counted in this many steps. Each choice is rounded up to
them, so a mix always fits, and wastes less than a step for each weight."""


def cheapest(menus: Sequence[Sequence[tuple[int, float]]], budget: int) -> list[int]:
    """The position of the choice in each menu of sizes and costs, whose smallest comes first."""
    room = budget - sum(menu[0][0] for menu in menus)
    if room >= sum(menu[-1][0] - menu[0][0] for menu in menus):
        return [len(menu) - 1 for menu in menus]
    step = max(-(-room // STEPS), 1)
    steps = max(room // step, 0) + 1
    extras = [[-(-(size - menu[0][0]) // step) for size, _ in menu] for menu in menus]
    best, chosen = np.zeros(steps), []
    for menu, extra in zip(menus, extras, strict=True):
        totals = np.full((len(menu), steps), np.inf)
        for total, needed, (_, cost) in zip(totals, extra, menu, strict=True):
            total[needed:] = best[: max(steps - needed, 0)] + cost
        chosen.append(totals.argmin(axis=0).astype(np.uint8))
        best = totals.min(axis=0)
    left, mix = steps - 1, []
    for choices, extra in zip(reversed(chosen), reversed(extras), strict=True):
        mix.append(int(choices[left]))
        left -= extra[mix[-1]]
    return mix[::-1]
