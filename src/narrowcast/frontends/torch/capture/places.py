"""Where each ATen call was made: in which calls of which submodules, and on which line.

`torch.export` keeps only the lines of functions named `forward`. The submodules here are those
whose hooks ran, which are the places at which a repair can act.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx.traceback import annotate

from narrowcast.frontends.torch.capture.branches import Guesses, is_condition
from narrowcast.support import package

_LIBRARIES = tuple(
    folder + os.sep for folder in (os.path.dirname(torch.__file__), package.FOLDER)
) + tuple(sys.modules[name].__file__ or "" for name in ("contextlib", "copy"))


class Visit(NamedTuple):
    """One call of a submodule."""

    path: str
    kind: str
    """The name of its class."""
    number: int


class Place(NamedTuple):
    visits: tuple[Visit, ...] = ()
    """The outermost first."""
    line: str = ""
    stretch: int = 0
    """How many times a submodule has been entered or left before."""
    has_gradient: bool = True
    """Whether autograd was on."""
    has_autocast: bool = False

    @property
    def path(self) -> str:
        return self.visits[-1].path if self.visits else ""

    def __str__(self) -> str:
        return f"{self.path} ({self.line})" if self.path and self.line else self.path or self.line


def place_of(node: torch.fx.Node) -> Place | None:
    place: Place | None = node.meta.get("custom", {}).get("place")
    return place


def line_of(error: BaseException) -> str:
    """The user's innermost line on the way to an error."""
    return _first_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, number in frames:
        name = frame.f_code.co_filename
        if frame.f_code is _outermost.__code__:
            break
        if not name.startswith(_LIBRARIES):
            return f"{os.path.basename(name)}:{number}"
    return ""


def _outermost(function: Callable[[], Any]) -> Any:
    """No line outside this frame is the module's."""
    return function()


class Surveyor(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Marks the nodes that are recorded while it runs a module, and guesses its branches."""

    def __init__(self, guesses: Guesses) -> None:
        super().__init__()
        self._guesses, self._latest = guesses, ""
        self.place = Place()
        """After an error, it has the submodules that were running."""

    def run(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        for path, part in module.named_modules():
            part.register_forward_pre_hook(partial(self._enter, path), prepend=True)
            part.register_forward_hook(self._leave)
        with self, torch.fx.traceback.preserve_node_meta():
            return _outermost(partial(module, *args, **kwargs))

    def guarded(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.fx.traceback.preserve_node_meta(), annotate({"place": self.place}):
            return self._guesses.guarded(results)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It traces the branches of `torch.cond`.
            return function(*args, **(kwargs or {}))
        line = _first_line(traceback.walk_stack(sys._getframe(1)))
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        with annotate({"place": Place(self.place.visits, line, self.place.stretch, *modes)}):
            if is_condition(function, args):  # Most are checks: that all is well, and none amiss.
                return self._guesses.guess(args[0], line, is_likely=self._latest == "all")
            self._latest = getattr(function, "__name__", "")
            return function(*args, **(kwargs or {}))

    def _enter(self, path: str, part: torch.nn.Module, args: Any) -> None:
        visits, stretch = self.place.visits, self.place.stretch
        visit = Visit(path, type(part).__name__, stretch)
        self.place = Place((*visits, visit), stretch=stretch + 1)

    def _leave(self, part: torch.nn.Module, args: Any, result: Any) -> None:
        self.place = Place(self.place.visits[:-1], stretch=self.place.stretch + 1)
