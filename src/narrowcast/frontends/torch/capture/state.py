"""All that a module holds: its tensors, and a key that changes when anything else in it does.

A capture runs a twin of the module, which has stand-ins for the tensors. It is used again only
while the key is the same, and it reads the tensors anew at each call.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.nn.parameter import Parameter, UninitializedTensorMixin

from narrowcast.errors import OperandTypeError
from narrowcast.frontends.torch.capture.nesting import PLAIN, is_record, spelling

_NUMBERS = (bool, int, float)
_TRANSPARENT = ("_parameters", "_buffers", "_modules")
"""What these hold is named as if it were an attribute."""


class State:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        """For each tensor, the first path to it."""
        self._seen: dict[int, int] = {}
        self._foreign: dict[int, Any] = {}
        """What it only refers to, such as a configuration or a trainer. A twin shares those."""
        self._kinds: dict[type, None] = {}
        self._facts: list[object] = []
        self._visit(module, "")
        self.key = (*self._facts, *(x for kind in self._kinds for x in _globals_of(kind)))

    def twin(self, tensors: Iterable[torch.Tensor]) -> torch.nn.Module:
        """A copy of the module that holds these tensors instead."""
        stand_ins = dict(zip(map(id, self.tensors), tensors, strict=True))
        return copy.deepcopy(self.module, self._foreign | stand_ins)

    def spare(self) -> torch.nn.Module:
        """A twin that can be run: it shares the parameters, and has buffers of its own."""
        return self.twin(x if isinstance(x, Parameter) else _copied(x) for x in self.tensors)

    def copy(self) -> torch.nn.Module:
        """A module of its own. `deepcopy` alone refuses a lock, or a weight that was computed."""
        tensors = {id(x): _copied(x) for x in self.tensors if not isinstance(x, Parameter)}
        foreign = {at: copy.copy(x) if is_record(x) else x for at, x in self._foreign.items()}
        return copy.deepcopy(self.module, foreign | tensors)

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, PLAIN):
            self._facts.append(repr(value))
        elif isinstance(value, dict | list | tuple | set):
            self._facts.append(len(value))
            if value and self._is_new(value):
                for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                    self._visit(part, path if key in _TRANSPARENT else f"{path}.{key}")
        elif isinstance(value, MethodType):
            self._facts.append(value.__func__)
            self._visit(value.__self__, path)
        elif self._is_new(value):
            self._visit_object(value, path)

    def _visit_object(self, value: Any, path: str) -> None:
        if isinstance(value, torch.jit.ScriptModule | UninitializedTensorMixin):
            raise OperandTypeError(
                f"expected a module in Python that has its weights; got a {type(value).__name__}"
                f"{f' at {path[1:]}' * bool(path)}. Pass it unscripted, and call a lazy one first"
            )
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self.names.append(path.removeprefix("."))
            self._facts.append((path, value.dtype, value.shape, value.requires_grad))
        elif isinstance(value, torch.nn.Module):
            self._kinds[type(value)] = None
            self._facts.append((path, type(value)))
            self._visit(vars(value), path)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords), path)
        else:
            self._foreign[id(value)] = value
            settings = getattr(value, "__dict__", {}).values()
            self._facts += [id(value), *(repr(x) for x in settings if isinstance(x, PLAIN))]

    def _is_new(self, value: Any) -> bool:
        """The key records what is tied to what."""
        if isinstance(value, tuple):  # It cannot hold itself, and may be a temporary.
            return True
        count = len(self._seen)
        self._facts.append(self._seen.setdefault(id(value), count))
        return len(self._seen) > count


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def numbers_in(module: torch.nn.Module) -> dict[tuple[str, str], Any]:
    """By the path of a submodule and the name of its attribute. A call may count in one."""
    return {
        (path, name): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, _NUMBERS)
    }


def _globals_of(kind: type) -> Iterator[Hashable]:
    """Those that `forward` names."""
    forward = getattr(kind, "forward", None)
    if code := getattr(forward, "__code__", None):
        known = getattr(forward, "__globals__", {})
        yield from (spelling(known[name]) for name in code.co_names if name in known)
