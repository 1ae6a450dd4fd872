"""Tensors that share memory, over a graph in which nothing ever changes.

A view remembers how it was taken. A write to it goes on to its base, and it is taken again once
its base has changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from narrowcast.ir import Shape
from narrowcast.trace import Tracer


class Contents(NamedTuple):
    tracer: Tracer
    is_rounded: bool
    """Whether a narrow operation computed it. A weight is only rounded when it is first read."""


class Viewpoint(NamedTuple):
    base: Held
    take: Callable[[Tracer], Tracer]
    put: Callable[[Tracer, Tracer], Tracer]
    """From the base and the view's new values to the new base."""


class Held:
    """One tensor of a captured graph."""

    def __init__(
        self, contents: Contents, dtype: torch.dtype, view: Viewpoint | None = None
    ) -> None:
        self._contents, self.dtype, self._view = contents, dtype, view
        self._seen = view and view.base.contents

    @property
    def shape(self) -> Shape:
        return self._contents.tracer.shape

    @property
    def contents(self) -> Contents:
        if self._view and (now := self._view.base.contents) is not self._seen:
            self._contents, self._seen = Contents(self._view.take(now.tracer), now.is_rounded), now
        return self._contents

    def write(self, contents: Contents) -> None:
        if self._view:
            base, _, put = self._view
            old, was_rounded = base.contents
            base.write(Contents(put(old, contents.tracer), was_rounded and contents.is_rounded))
            self._seen = base.contents
        self._contents = contents

    def alias(self) -> Held:
        return Held(self.contents, self.dtype, Viewpoint(self, lambda x: x, lambda _, new: new))
