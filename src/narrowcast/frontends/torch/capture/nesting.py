"""Arguments and results as flat lists of tensors.

Besides PyTorch's own containers, plain objects are taken apart, such as a language model's cache.
So no tensor is lost, and a capture never writes its stand-ins into an object of the user's.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import astuple
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from narrowcast.api.arrays.array import Array
from narrowcast.errors import OperandTypeError
from narrowcast.frontends.torch.tensors import tensor_of
from narrowcast.trace import stored

PLAIN = (bool, int, float, str, bytes, type(None), Enum, torch.dtype, torch.device, slice)
"""The values that their text identifies."""
_DEEPEST = 4


class Setting(NamedTuple):
    value: Any


class Nesting(NamedTuple):
    """All of a value but its tensors."""

    kind: type | None
    """That of the object whose attributes `spec` describes, or None for a container."""
    spec: Any
    parts: tuple[Nesting | Setting | None, ...]
    """None stands for a tensor."""

    @property
    def key(self) -> Hashable:
        """Equal for values that a module cannot tell apart, except by their tensors."""
        parts = (x and (x.key if isinstance(x, Nesting) else spelling(x.value)) for x in self.parts)
        return self.kind, repr(self.spec), *parts

    def filled(self, tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        built = pytree.tree_unflatten([_filled(x, remaining) for x in self.parts], self.spec)
        if self.kind is None:
            return built
        made: Any = object.__new__(self.kind)
        vars(made).update(built)
        return made


class Flat(NamedTuple):
    tensors: list[torch.Tensor]
    paths: list[tuple[str, ...]]
    """The keys, positions and attributes that lead to each."""
    nesting: Nesting

    def copied(self) -> Any:
        """The value again, for a module that may write to it."""
        return self.nesting.filled(x.detach().clone() for x in self.tensors)


def flattened(value: Any) -> Flat:
    tensors: list[torch.Tensor] = []
    paths: list[tuple[str, ...]] = []
    return Flat(tensors, paths, _nesting(value, None, (), 0, tensors, paths))


def spelling(value: Any) -> Hashable:
    """It tells 1 from 1.0. Whoever keeps the identity of an object must also keep that alive."""
    return repr(value) if isinstance(value, PLAIN) else id(value)


def is_record(value: Any) -> bool:
    """Whether it is an object that only holds its attributes."""
    is_special = callable(value) or isinstance(value, (*PLAIN, ModuleType, torch.Tensor))
    has_own_memory = any("__new__" in vars(kind) for kind in type(value).__mro__[:-1])
    return hasattr(value, "__dict__") and not (is_special or has_own_memory)


def arguments_of(sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return sample if isinstance(sample, tuple) else (sample,), {}


def _nesting(
    value: Any,
    kind: type | None,
    path: tuple[str, ...],
    depth: int,
    tensors: list[torch.Tensor],
    paths: list[tuple[str, ...]],
) -> Nesting:
    leaves, spec = pytree.tree_flatten_with_path(value)
    parts: list[Nesting | Setting | None] = []
    for keys, leaf in leaves:
        own = (*path, *(str(*astuple(key)) for key in keys))
        if isinstance(leaf, torch.Tensor | np.ndarray | Array):
            tensors.append(leaf if torch.is_tensor(leaf) else tensor_of(stored(leaf)))
            paths.append(own)
            parts.append(None)
        elif isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise OperandTypeError("expected tensors as results; got a size, or a tensor's item()")
        elif is_record(leaf) and depth < _DEEPEST:
            parts.append(_nesting(vars(leaf), type(leaf), own, depth + 1, tensors, paths))
        else:
            parts.append(Setting(leaf))
    return Nesting(kind, spec, tuple(parts))


def _filled(part: Nesting | Setting | None, tensors: Iterator[Any]) -> Any:
    if part is None:
        return next(tensors)
    return part.filled(tensors) if isinstance(part, Nesting) else part.value
