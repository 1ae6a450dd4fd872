"""A repair as a few lines of Python, and the module that those lines make.

The module is made by running the very code that the user gets, and needs only PyTorch.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

import torch

from narrowcast.frontends.torch.capture.state import State
from narrowcast.frontends.torch.write.plan import Border, Flow, Hooks

_IMPORTS = """\
import functools
import re

import torch
from torch.utils import _pytree as pytree
"""
_FUNCTIONS = {
    "cast": """\
def cast(dtype, values):
    is_float = lambda x: torch.is_tensor(x) and x.is_floating_point()
    return pytree.tree_map_only(is_float, lambda x: x.to(dtype), values)
""",
    "takes": """\
def takes(dtype, module, args, kwargs):
    return cast(dtype, (args, kwargs))
""",
    "gives": """\
def gives(dtype, module, args, result):
    return cast(dtype, result)
""",
    "autocast": """\
def autocast(dtype, forward, /, *args, **kwargs):
    first = next(filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))))
    with torch.autocast(first.device.type, dtype, enabled=dtype is not None):
        return forward(*args, **kwargs)
""",
}
_START = '''\
def repair(module):
    """Change `module` in place, as `module.half()` does, and return it."""
'''
_PARTS = '''
    def parts(*patterns):
        """A star stands for the first number in a name."""
        starred = lambda name: re.sub("[0-9]+", "*", name, count=1)
        return [x for name, x in module.named_modules() if {name, starred(name)} & {*patterns}]

'''
_HOOKS = {
    "takes": "part.register_forward_pre_hook(functools.partial(takes, {}), with_kwargs=True)",
    "gives": "part.register_forward_hook(functools.partial(gives, {}))",
}
_WIDTH = 96


@dataclass(frozen=True)
class Script:
    names: Set[str]
    """Of all the submodules, in their order."""
    own: torch.dtype
    """The type that the module has."""
    half: torch.dtype
    results: torch.dtype

    def text(self, hooks: Hooks, flow: Flow, *, autocast: bool) -> str:
        widening = set(hooks.widening)
        if self.own != torch.float32 and (autocast or self.own != self.half):
            widening.add(Border("", "takes"))
        if autocast:
            plain = hooks.wide & flow.products
            widening |= {Border(x, "takes") for x in plain}
            widening |= {Border(x, "gives") for x in plain if flow.children[x]}
            narrow = {"", *(child for x in plain for child in flow.children[x])} - plain
            lines = ["module.float()"] * (self.own != torch.float32)
            lines += [*self._wrapped(plain, None), *self._wrapped(narrow, self.half)]
        else:
            lines = list(self._converted(hooks.wide))
        for borders, dtype in ((widening, torch.float32), (hooks.rounding, self.half)):
            for side, hook in _HOOKS.items():
                paths = {x.path for x in borders if x.side == side}
                lines += self._for_each(paths, hook.format(dtype))
        lines += [_HOOKS["gives"].format(self.results).replace("part.", "module."), "return module"]
        body = "".join(f"    {line}\n" for line in lines)
        repair = _START + _PARTS * ("parts(" in body) + body
        used = (
            text for name, text in _FUNCTIONS.items() if name == "cast" or f"({name}," in repair
        )
        return "\n\n".join([_IMPORTS, *used, repair])

    def _converted(self, wide: Set[str]) -> Iterator[str]:
        """A wide weight must never pass through the narrow type."""
        if not wide:
            yield f"module.to({self.half})"
            return
        yield from self._listed("wide = parts(", wide, ")")
        yield "for part in module.modules():"
        yield f"    dtype = torch.float32 if part in wide else {self.half}"
        yield "    part._apply(functools.partial(cast, dtype), recurse=False)"

    def _wrapped(self, paths: Set[str], dtype: torch.dtype | None) -> list[str]:
        return self._for_each(
            paths,
            f"forward = functools.partial(autocast, {dtype}, part.forward)",
            "part.forward = functools.update_wrapper(forward, part.forward)",
        )

    def _for_each(self, paths: Set[str], *statements: str) -> list[str]:
        loop = self._listed("for part in parts(", paths, "):")
        return [*loop, *(f"    {x}" for x in statements)] if paths else []

    def _listed(self, start: str, paths: Set[str], end: str) -> list[str]:
        patterns = dict.fromkeys(repr(self._pattern(x, paths)) for x in self.names if x in paths)
        if len(line := start + ", ".join(patterns) + end) <= _WIDTH:
            return [line]
        return [start, *(f"    {x}," for x in patterns), end]

    def _pattern(self, path: str, paths: Set[str]) -> str:
        """With a star for a layer's number, if it is meant for every layer."""
        matches = {name for name in self.names if _starred(name) == _starred(path)}
        return _starred(path) if len(matches) > 1 and matches <= paths else path


def _starred(name: str) -> str:
    return re.sub("[0-9]+", "*", name, count=1)


def repaired(module: torch.nn.Module, code: str) -> torch.nn.Module:
    namespace: dict[str, Any] = {"__name__": "repair"}
    exec(compile(code, "<repair>", "exec"), namespace)
    for name in namespace.keys() & {*_HOOKS, "autocast"}:
        namespace[name] = _Portable(namespace[name], code)
    return namespace["repair"](State(module).copy())


class _Portable:
    """One of the code's functions. A pickle holds the code, and so loads without narrowcast."""

    def __init__(self, function: Any, code: str) -> None:
        self._function, self._code = function, code

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> _Portable:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        names = {"code": self._code, "name": self._function.__name__}
        return eval, ("exec(code, globals()) or globals()[name]", names)
