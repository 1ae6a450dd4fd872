"""A repair as a few lines of Python, and the module that those lines make.

The module is made by running the very code that the user gets, and needs only PyTorch.
"""

from __future__ import annotations

import copy
import glob
import re
from collections.abc import Iterable, Set
from fnmatch import fnmatchcase
from typing import Any

import torch

from narrowcast.errors import OperandTypeError
from narrowcast.frontends.torch.write.plan import Flow, Hooks

_CASTS = """\
from fnmatch import fnmatchcase
from functools import partial{}

import torch
from torch.utils._pytree import {}tree_map_only


def cast(values, dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def takes(dtype, module, args, kwargs):
    return cast((args, kwargs), dtype)


def gives(dtype, module, args, result):
    return cast(result, dtype)

"""
_AUTOCAST = """
def autocast(enabled, forward, /, *args, **kwargs):
    device = next(x.device.type for x in tree_leaves((args, kwargs)) if torch.is_tensor(x))
    with torch.autocast(device, {}, enabled):
        return forward(*args, **kwargs)

"""
_REPAIR = '''
def repair(module):
    """Change `module` in place, as `module.half()` does, and return it."""
    for name, part in module.named_modules():
        among = lambda *patterns: any(fnmatchcase(name, x) for x in patterns)
'''
_HOOKS = {
    "takes": "part.register_forward_pre_hook(partial(takes, {}), with_kwargs=True)",
    "gives": "part.register_forward_hook(partial(gives, {}))",
}
_WRAPPED = "part.forward = update_wrapper(partial(autocast, {}, part.forward), part.forward)"
_LINE = 100


class Script:
    def __init__(self, names: Set[str], half: torch.dtype, *, autocast: bool) -> None:
        """`names` are those of all the submodules."""
        self._names, self._half, self._autocast = names, half, autocast

    def text(self, hooks: Hooks, flow: Flow, types: tuple[torch.dtype, torch.dtype]) -> str:
        """`types` are the one that the module has, and the one that its results have."""
        own, results = types
        widening = {side: {x.path for x in hooks.widening if x.side == side} for side in _HOOKS}
        widening["takes"].update([""] * (own not in (torch.float32, self._half)))
        if self._autocast:
            plain = hooks.wide & flow.products
            widening["takes"] |= plain
            again = {y for x in plain for y in flow.children[x]} | {""}
            widening["gives"] |= {x for x in plain if flow.children[x]}
            lines = self._when(plain, _WRAPPED.format(False))
            lines += self._when(again - plain, _WRAPPED.format(True))
            lines[:0] = ["part._apply(partial(cast, dtype=torch.float32), False)"] * (
                own != torch.float32
            )
        else:
            lines = [f"dtype = {self._half}", *self._when(hooks.wide, "dtype = torch.float32")]
            lines += ["part._apply(partial(cast, dtype=dtype), recurse=False)"]
        for side, hook in _HOOKS.items():
            lines += self._when(widening[side], hook.format(torch.float32))
            rounding = {x.path for x in hooks.rounding if x.side == side}
            lines += self._when(rounding, hook.format(self._half))
        body = "".join(f"        {line}\n" for line in lines)
        end = f"    {_HOOKS['gives'].format(results).replace('part.', 'module.')}\n    return module\n"
        imports = (", update_wrapper", "tree_leaves, ") if self._autocast else ("", "")
        start = _CASTS.format(*imports) + _AUTOCAST.format(self._half) * self._autocast
        return start + _REPAIR + body + end

    def _when(self, paths: Set[str], statement: str) -> list[str]:
        patterns = list(map(repr, self._patterns(paths)))
        if len(short := f"if among({', '.join(patterns)}):") + 8 <= _LINE:
            return [short, f"    {statement}"] * bool(paths)
        return ["if among(", *(f"    {x}," for x in patterns), "):", f"    {statement}"]

    def _patterns(self, paths: Set[str]) -> Iterable[str]:
        """With a star for a layer's number, where that matches no other submodule."""
        found: dict[str, None] = {}
        for path in (name for name in self._names if name in paths):
            exact = glob.escape(path)
            starred = (re.sub(r"(?<![^.])\d+(?![^.])", "*", exact, count=n) for n in (0, 1))
            fitting = (
                x for x in starred if len(self._matches(x)) > 1 and self._matches(x) <= paths
            )
            found[next(fitting, exact)] = None
        return found

    def _matches(self, pattern: str) -> set[str]:
        return {name for name in self._names if fnmatchcase(name, pattern)}


def repaired(module: torch.nn.Module, code: str) -> torch.nn.Module:
    try:
        twin = copy.deepcopy(module)
    except (TypeError, RuntimeError) as error:
        raise OperandTypeError(f"expected a module that can be copied; got {error}") from error
    namespace: dict[str, Any] = {"__name__": "repair"}
    exec(compile(code, "<repair>", "exec"), namespace)
    for name in ("takes", "gives", "autocast"):
        if name in namespace:
            namespace[name] = _Portable(namespace[name], code)
    return namespace["repair"](twin)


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
