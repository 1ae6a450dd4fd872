"""A program at each step of the pipeline, for reading, and for linking into a C program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from narrowcast.backends.c_names import ExportNames
from narrowcast.backends.llvm import machine_code
from narrowcast.backends.protocol import TargetCode
from narrowcast.backends.registry import backend_for
from narrowcast.backends.stablehlo import to_stablehlo
from narrowcast.driver.pipeline import prepare
from narrowcast.ir import Graph
from narrowcast.schedule.access import Strides
from narrowcast.schedule.products import plan_products
from narrowcast.support.float_mode import in_default_mode
from narrowcast.targets import Target


class Lowered:
    def __init__(
        self, graph: Graph, strides: Sequence[Strides], target: Target, names: ExportNames
    ) -> None:
        self._source, self._strides, self._target, self._names = graph, strides, target, names

    def named(self, name: str) -> Lowered:
        """The same program, with another name for its C function."""
        return Lowered(self._source, self._strides, self._target, self._names.choosing(name))

    @cached_property
    @in_default_mode
    def graph(self) -> str:
        """The graph of primitives, after inlining and simplification, with products' plans."""
        methods = backend_for(self._target).methods
        return str(plan_products(self._graph, methods, self._target))

    @cached_property
    @in_default_mode
    def stablehlo(self) -> str:
        """The graph as an MLIR module, which is the same for every target."""
        return to_stablehlo(self._graph)

    @cached_property
    @in_default_mode
    def llvm(self) -> str:
        """A GPU's kernels, or a CPU's whole program but for its weights, as LLVM IR."""
        return self._code.llvm

    @cached_property
    @in_default_mode
    def asm(self) -> str:
        return machine_code.to_assembly(self.llvm, self._target)

    @cached_property
    @in_default_mode
    def object(self) -> bytes:
        """For a CPU, the whole program with its weights, as the function that `header` declares."""
        return self._code.object

    @cached_property
    @in_default_mode
    def header(self) -> str:
        return self._code.header

    @cached_property
    def _graph(self) -> Graph:
        return prepare(self._source)

    @cached_property
    def _code(self) -> TargetCode:
        return backend_for(self._target).lower(
            self._graph, self._strides, self._target, self._names
        )
