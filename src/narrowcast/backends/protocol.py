"""What a back end is. All that lies above `backends` uses one through this, and `registry`.

Its results have the interpreter's bits in `pedantic` mode, and do not depend on which thread asks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from narrowcast.backends.c_names import ExportNames
from narrowcast.backends.device import Device
from narrowcast.backends.weights import WeightStore
from narrowcast.formats import Data
from narrowcast.ir import Graph
from narrowcast.schedule.access import Strides
from narrowcast.schedule.methods import ProductMethod
from narrowcast.targets import Target

Runnable = Callable[[Sequence[Data]], list[Data]]
"""From arguments to results, all in stored form."""


class General(Protocol):
    """A program whose sizes vary."""

    @property
    def sizes(self) -> Sequence[int]:
        """Those that it must be told."""

    def at(self, values: Sequence[int]) -> Runnable:
        """For values of `sizes` that follow from dimensions which pass their scope's guards."""


class TargetCode(Protocol):
    """A program for a target that this machine need not be able to run."""

    @property
    def llvm(self) -> str: ...

    @property
    def object(self) -> bytes: ...

    @property
    def header(self) -> str: ...


class CompilerBackend(ABC):
    is_oracle = False
    """Whether it takes a graph as it was written, with no pass but inlining."""
    takes_sizes = False
    """Whether it has `compile_general`. Any other compiles for each shape."""

    passes: Sequence[Callable[[Graph], Graph]] = ()
    """What a program that it is to run goes through, after the passes that all share."""

    methods: Sequence[ProductMethod] = ()
    """Its table of methods for a product."""

    @abstractmethod
    def compile(
        self, graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore | None
    ) -> Runnable:
        """A prepared graph, for arguments with these strides.

        Without a weight store, expressions of constants may be part of the program.
        """

    def compile_general(
        self, graph: Graph, strides: Sequence[Strides], weights: WeightStore
    ) -> General:
        """The same, where shapes and strides have sizes of the scope that is open.

        An output that is made in place has no memory of its own, and comes back empty.
        """
        raise NotImplementedError

    def lower(
        self, graph: Graph, strides: Sequence[Strides], target: Target, names: ExportNames
    ) -> TargetCode:
        """Only a back end that is listed with targets has this."""
        raise NotImplementedError

    def open(self, device: str) -> Device:
        """Only a back end that is listed with memory of its own has this."""
        raise NotImplementedError
