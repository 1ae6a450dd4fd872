"""Python's branches on a tensor's value, such as `if not torch.isfinite(x).all()`.

A capture sees no values. So it guesses each branch, and gives the conditions as further results.
Where a run shows that a guess was wrong, the module is captured again with what that run showed.

Invariant: the conditions are right up to the first wrong guess, so each try settles one more.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch

from narrowcast.errors import UnsupportedError

MOST_BRANCHES = 256
"""In one call. A loop whose end is guessed wrongly stops here."""


class Branch(NamedTuple):
    line: str
    is_taken: bool


class Guesses:
    """Each line goes the ways that it was `seen` to go, and then the last of those."""

    def __init__(self, seen: Sequence[Branch] = ()) -> None:
        self._ahead: dict[str, list[bool]] = defaultdict(list)
        for line, is_taken in seen:
            self._ahead[line].append(is_taken)
        self.branches: list[Branch] = []
        self.conditions: list[torch.Tensor] = []

    def agree_with(self, branches: Sequence[Branch]) -> bool:
        return all(self._next(*branch) == branch.is_taken for branch in branches)

    def guess(self, condition: torch.Tensor, line: str, *, is_likely: bool) -> bool:
        if len(self.branches) == MOST_BRANCHES:
            raise UnsupportedError(
                f"expected up to {MOST_BRANCHES} branches on the values of tensors in one call; "
                f"got another at {line}. Pass a submodule that is inside the loop"
            )
        self.branches.append(Branch(line, self._next(line, is_likely)))
        self.conditions.append(condition.detach().reshape(()).bool())
        return self.branches[-1].is_taken

    def _next(self, line: str, otherwise: bool) -> bool:
        ahead = self._ahead[line] or [otherwise]
        return ahead.pop(0) if len(ahead) > 1 else ahead[0]

    def guarded(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """With NaN after a wrong guess, so that a trial which would branch otherwise fails."""
        if not self.branches:
            return results
        pairs = zip(self.conditions, self.branches, strict=True)
        holds = reduce(torch.logical_and, (x if each.is_taken else ~x for x, each in pairs))
        return [
            torch.where(holds, x, torch.full_like(x, math.nan)) if x.is_floating_point() else x
            for x in results
        ]


def is_condition(function: object, args: Sequence[torch.Tensor]) -> bool:
    """Whether a call asks for the truth of a tensor whose value a capture cannot know."""
    is_item = function is torch.Tensor.item and args[0].dtype == torch.bool
    if not (is_item or function is torch.Tensor.__bool__):
        return False
    return bool(args[0].numel() == 1) and getattr(args[0], "constant", True) is None
