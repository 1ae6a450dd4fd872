"""One call of a module: its capture, and the tensors that are the capture's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from narrowcast.api.compiling.draws import shared_seed
from narrowcast.errors import UnsupportedError
from narrowcast.frontends.torch.capture.branches import Branch
from narrowcast.frontends.torch.capture.captures import Captures
from narrowcast.frontends.torch.capture.export import Casting
from narrowcast.frontends.torch.capture.nesting import flattened
from narrowcast.frontends.torch.capture.state import State
from narrowcast.frontends.torch.tensors import carrier_of
from narrowcast.transforms.precision.narrowing import Narrowing


def casting_for(narrowing: Narrowing | None) -> Casting:
    if narrowing is None or narrowing.widens:
        return Casting()
    carrier = carrier_of(narrowing.fmt)
    return Casting(carrier, narrowing.autocast and carrier != torch.float32)


class Calling:
    def __init__(
        self, module: torch.nn.Module, arguments: Any, casting: Casting, captures: Captures
    ) -> None:
        """`arguments` are the positional ones and the named ones."""
        self.state, self.given = State(module), flattened(arguments)
        self._casting, self._captures = casting, captures
        self._follow(())

    def _follow(self, seen: Sequence[Branch]) -> None:
        self.capture = self._captures.find(self.state, self.given, self._casting, seen)
        self.tensors = [*self.capture.constants, *self.state.tensors, *self.given.tensors]
        self.first_argument = len(self.tensors) - len(self.given.tensors)

    def confirms(self, outputs: Sequence[torch.Tensor]) -> bool:
        """Whether a run went the ways that the capture guessed. If not, there is a new capture."""
        guessed = self.capture.branches
        conditions = outputs[len(outputs) - len(guessed) :]
        seen = [Branch(x.line, bool(y)) for x, y in zip(guessed, conditions, strict=True)]
        if seen != guessed:
            self._follow(seen)
        elif self.capture.refusal:
            raise self.capture.refusal
        return seen == guessed

    @cached_property
    def seed(self) -> int:
        """From PyTorch's generator, so that `torch.manual_seed` repeats it."""
        shared = shared_seed()
        return int(torch.randint(2**62, ())) if shared is None else shared

    @property
    def names(self) -> list[str]:
        """Of the tensors. An argument has its keyword or its position."""
        arguments = (".".join(path[1:]) for path in self.given.paths)
        own = (f"argument {name}" if name[0].isdigit() else name for name in arguments)
        return [*[""] * len(self.capture.constants), *self.state.names, *own]

    @property
    def float_type(self) -> torch.dtype:
        """The one that the module computes in as it is."""
        tensors = (*self.state.module.parameters(), *self.given.tensors)
        return next((x.dtype for x in tensors if x.is_floating_point()), torch.float32)

    @property
    def device(self) -> torch.device:
        return next((x.device for x in (*self.given.tensors, *self.state.tensors)), "cpu")

    def require_derivative(self) -> None:
        if name := self.capture.custom_derivative:
            raise UnsupportedError(
                f"expected operators whose derivatives a capture keeps; got {name}, a "
                "torch.autograd.Function, whose backward it drops. Write that with detach, as in "
                "x + (y - x).detach(), or checkpoint with use_reentrant=False"
            )
