"""Where PyTorch's own run of a repaired module goes wrong, although its simulation did not.

Its kernels are not ours: one may keep its scores narrow, or lack the type on this machine, and the
CPU's autocast rounds more than CUDA's. So the two modules are run side by side, and watched.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from narrowcast.frontends.torch.capture.nesting import arguments_of, flattened
from narrowcast.frontends.torch.capture.state import State

_GROSS = 0.1
"""A relative error that rounding alone seldom reaches."""
_MASKED = 1e30


class _Departed(Exception):
    pass


def first_departure(original: torch.nn.Module, written: torch.nn.Module, sample: Any) -> str | None:
    """The path of the first submodule that raises an error, or gives a result that is far off."""
    expected: defaultdict[str, deque[list[torch.Tensor]]] = defaultdict(deque)
    _watched(original, sample, lambda path, results: expected[path].append(results))

    def compare(path: str, results: list[torch.Tensor]) -> None:
        if expected[path] and any(map(_is_far, results, expected[path].popleft())):
            raise _Departed

    return _watched(written, sample, compare)


def _watched(
    module: torch.nn.Module, sample: Any, watch: Callable[[str, list[torch.Tensor]], None]
) -> str | None:
    """The submodule that was running when an error came, if one did."""
    twin, running = State(module).spare(), list[str]()

    def leave(path: str, part: Any, args: Any, result: Any) -> None:
        watch(path, [x.to(torch.float32, copy=True) for x in flattened(result).tensors])
        running.pop()

    for path, part in twin.named_modules():
        part.register_forward_pre_hook(lambda *_, path=path: running.append(path), prepend=True)
        part.register_forward_hook(partial(leave, path))
    args, kwargs = flattened(arguments_of(sample)).copied()
    with torch.no_grad(), suppress(_Departed, RuntimeError):
        twin(*args, **kwargs)
    return running[-1] if running else None


def _is_far(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    if found.shape != wanted.shape:
        return True
    counts = wanted.abs() < _MASKED
    return not (found - wanted)[counts].norm() <= _GROSS * wanted[counts].norm()
