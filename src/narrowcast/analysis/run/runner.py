"""A program's outputs for a sample, wide and narrow, each got in the way that suits the program."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from narrowcast.analysis.run.contents import contents_of
from narrowcast.analysis.run.steps import Stepper
from narrowcast.analysis.run.versions import NARROW, WIDE, InKernel, OperationPrograms
from narrowcast.api.program import Program
from narrowcast.formats.units import MatrixUnit
from narrowcast.transforms.precision.engines import NO_ENGINE, Engine
from narrowcast.transforms.precision.grouping import Grouping
from narrowcast.transforms.precision.narrowing import WIDENING, Narrowing, on_engine
from narrowcast.transforms.precision.recipe import Kernel, Products

LARGE = 2**30
"""Bytes of weights. A compiled program holds a packed copy of them, so a larger one is stepped."""


class Subject:
    """It keeps what it has compiled."""

    def __init__(
        self,
        program: Program,
        narrowing: Narrowing | None,
        engine: Engine | None = None,
        card: MatrixUnit | None = None,
    ) -> None:
        self.program, self.narrowing = program.typed_for(narrowing), narrowing
        self.grouping: Grouping | None = None
        if engine or card:
            self.grouping = program.grouping(engine or NO_ENGINE, narrowing)._replace(card=card)
        self.programs = OperationPrograms()

    @cached_property
    def narrowed(self) -> Program:
        narrowing = on_engine(self.narrowing, self.grouping) if self.grouping else self.narrowing
        return self.program.narrowed(narrowing) if narrowing else self.program

    @cached_property
    def widened(self) -> Program:
        return self.program.narrowed(WIDENING)


class Run:
    """A program with one sample."""

    def __init__(self, runner: Subject, sample: Any) -> None:
        self._runner, self.sample, self.program = runner, sample, runner.program
        bound = runner.program.bound(sample)
        self.stepper = Stepper(bound, runner.narrowing, runner.programs, runner.grouping)
        self.contents = contents_of(self.stepper)
        is_large = self.program.packs_weights and self.contents.weight_bytes > LARGE
        self._is_stepped = is_large or self.stepper.bound.has_drawn

    def wide(self) -> Any:
        """A narrow program is widened step by step, so that no output or split rounds a value."""
        if self._runner.grouping and self.contents.is_quantized:  # Only an engine rounds to int8.
            exact = InKernel(WIDE, Kernel(products=Products(ignores_bytes=True)))
            return self.stepper.outputs(dict.fromkeys(self.stepper.bound.outline.sources, exact))
        if self.contents.formats or self._is_stepped:
            return self.stepper.outputs({})
        return self.program(self.sample)

    def narrow(self) -> Any:
        if self.stepper.has_loops or self._is_stepped:  # Only stepping stops an endless loop.
            outputs = self.stepper.outputs(self.stepper.everywhere(NARROW))
        return outputs if self._is_stepped else self._runner.narrowed(self.sample)

    @property
    def timed(self) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """Wide and narrow, as fast as they go."""
        if self._is_stepped:
            return self.wide, self.narrow
        wide = self._runner.widened if self.contents.formats else self.program
        return partial(wide, self.sample), partial(self._runner.narrowed, self.sample)
