"""Where the classes and functions that stored pickles name are today.

`pickle` imports a module by the name that it had when the pickle was written. For the names here,
which no longer exist, it gets an empty module that looks each attribute up in its present homes.
A class whose fields have changed since fills them in, in its `__setstate__`.
"""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

HOMES = {
    "analysis.conversion": ["analysis.report.conversion"],
    "analysis.report": ["analysis.report.records", "analysis.report.report"],
    "api.array": ["api.arrays.array"],
    "api.backend": ["frontends.onnx.backend"],
    "api.blocks": ["api.arrays.blocks"],
    "api.control": ["api.transformations.control"],
    "api.creation": ["api.arrays.creation"],
    "api.custom": ["api.transformations.custom"],
    "api.derivatives": ["api.transformations.derivatives"],
    "api.exchange": ["api.interop.exchange"],
    "api.jit": ["api.compiling.jit"],
    "api.model": ["frontends.onnx.model"],
    "api.narrow": ["api.transformations.narrow", "frontends.numpy.program"],
    "api.programs": ["api.compiling.programs"],
    "api.ranges": ["api.arrays.ranges"],
    "api.shortcuts": ["api.compiling.shortcuts"],
    "api.vmap": ["api.transformations.vmap"],
    "api.wrapper": ["api.compiling.wrapper"],
    "importer": [],
    "importer.external": ["frontends.onnx.read.external"],
    "importer.nodes": ["frontends.onnx.read.nodes"],
    "importer.source_graph": ["frontends.onnx.read.source_graph"],
    "passes": [],
    "passes.assign": ["transforms.precision.narrowing"],
    "runtime": [],
    "runtime.pool": ["support.threads"],
}
"""For each module of version 1, without the package's own name."""


def moved(module: str, name: str) -> Any:
    """A class or a function that `module` once defined."""
    for home in [] if name.startswith("__") else HOMES[module.removeprefix("narrowcast.")]:
        found = getattr(importlib.import_module(f"narrowcast.{home}"), name, None)
        if getattr(found, "__module__", None) == f"narrowcast.{home}":
            return found
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Finder:
    """It comes last, so it is asked only for what no file provides."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        is_known = package == "narrowcast" and inner in HOMES
        return ModuleSpec(name, self, is_package=True) if is_known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(moved, module.__name__)


def install() -> None:
    sys.meta_path.append(_Finder())
