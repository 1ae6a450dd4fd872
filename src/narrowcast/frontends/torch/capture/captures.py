"""The captures of one module, each made when a call first needs it.

The first holds for its own shapes. Once a second shape arrives, the axes that have differed are
left open, so that a new length seldom needs another.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from narrowcast.errors import Error
from narrowcast.frontends.torch.capture.branches import Branch, Guesses
from narrowcast.frontends.torch.capture.export import Capture, Casting, captured
from narrowcast.frontends.torch.capture.nesting import Flat
from narrowcast.frontends.torch.capture.state import State
from narrowcast.support import forking

KEPT = 16
"""How many kinds of call are remembered, and how many captures of each."""

_lock = forking.lock()
"""`torch.export` patches PyTorch while it runs."""


@dataclass
class _Kind:
    """Calls that differ only in their sizes."""

    first: list[torch.Size]
    captures: list[Capture] = field(default_factory=list)
    varying: set[tuple[int, int]] = field(default_factory=set)
    can_vary: bool = True


class Captures:
    def __init__(self) -> None:
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Captures, ()

    def find(
        self, state: State, given: Flat, casting: Casting, seen: Sequence[Branch] = ()
    ) -> Capture:
        """It takes the branches that a run has `seen`, or else those of the latest call."""
        types = tuple((x.dtype, x.ndim, x.requires_grad) for x in given.tensors)
        key = (casting, torch.is_grad_enabled(), state.key, given.nesting.key, types)
        with _lock:
            kind = self._kinds.setdefault(key, _Kind([x.shape for x in given.tensors]))
            self._kinds.move_to_end(key)
            if len(self._kinds) > KEPT:
                self._kinds.popitem(last=False)
            agreeing = (x for x in kind.captures if Guesses(seen).agree_with(x.branches))
            found = next((x for x in agreeing if x.fits(given.tensors)), None)
            found = found or _new(kind, state, given, casting, seen)
            kind.captures = [found, *(x for x in kind.captures if x is not found)][:KEPT]
            return found


def _new(
    kind: _Kind, state: State, given: Flat, casting: Casting, seen: Sequence[Branch]
) -> Capture:
    for at, (first, tensor) in enumerate(zip(kind.first, given.tensors, strict=True)):
        kind.varying |= {(at, x) for x in range(tensor.ndim) if first[x] != tensor.shape[x]}
    if kind.varying and kind.can_vary:
        with suppress(Error):  # Code that was never meant for symbolic sizes fails in many ways.
            capture = captured(state, given, casting, Guesses(seen), kind.varying)
            if not capture.refusal:
                return capture
    capture = captured(state, given, casting, Guesses(seen))
    kind.can_vary &= not kind.varying or bool(capture.refusal)
    return capture
