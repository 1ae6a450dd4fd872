"""Run a sample many times side by side, to see what rounding can do to each of its values.

The *centre* rounds nothing but constants. The *real* run rounds as an engine may at its harshest.
Each *random* run adds, at every operation, the error that the real run made there and some for
another order of adding, with signs of its own. No engine's bits can be matched, since one flipped
rounding soon changes them all. But its values are one more draw from about this distribution.

An inner value that was observed replaces ours in every run. So each is judged only on the
operations since those before it, and a fault shows where it is and not downstream.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from narrowcast.analysis.measure.statistics import as_numbers, converted
from narrowcast.analysis.observed.spread import Distance, of_floats, of_integers
from narrowcast.analysis.run.steps import Stepper, step_through
from narrowcast.analysis.run.versions import CONTROL, NARROW, InKernel, Trial, held
from narrowcast.errors import IndexRangeError
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Data, DType, Format
from narrowcast.formats.units import MatrixUnit
from narrowcast.ir import Graph, Node, Trait
from narrowcast.ir.traits import computes, is_elementwise
from narrowcast.trace import Stored, stored
from narrowcast.transforms.precision.engines import COARSEST_UNIT
from narrowcast.transforms.precision.grouping import Grouping
from narrowcast.transforms.precision.recipe import Kernel, Products

RUNS = 8
LOUD = (4, 4, 8, 8)
"""If integers were observed, further runs have errors this many times larger, to find near ties."""

ORDERS = 3.0
"""Another order of adding may have this many times the error of ours."""

ULPS = 1.5
"""What another library's functions, and its fused multiply-adds, change in a float32 result."""

_OLDEST_UNIT = MatrixUnit("v100")
"""It takes only f16, and cuts off more of that than any later one."""

_UNROUNDED = Kernel(None, is_open=True, products=Products(ignores_bytes=True))


class Arithmetic(NamedTuple):
    """One thing that an engine may have done."""

    grouping: Grouping | None
    """None is one rounding after each operation."""
    jumps: bool
    """Whether it overflows, and cuts positions to whole numbers, where the real run does."""


class Runs(NamedTuple):
    """One value."""

    centre: Stored
    real: Stored
    random: Sequence[Stored]


class Ensemble:
    """An evaluator. `observed` has each of the stepper's outputs, or None if it was not."""

    def __init__(
        self, stepper: Stepper, observed: Mapping[str, Stored | None], arithmetic: Arithmetic
    ) -> None:
        self._stepper, self._versions, self._outputs = stepper, stepper.versions, list(observed)
        self._observed = {name: x for name, x in observed.items() if x is not None}
        self._arithmetic, self._generator = arithmetic, np.random.default_rng(0)
        outline = stepper.bound.outline
        everything = dict.fromkeys(outline.sources, NARROW)
        self._real = self._versions.on_engine(everything, arithmetic.grouping)
        self._exact, self._finer, self._coarser = (
            dict.fromkeys(everything, InKernel(NARROW, replace(_UNROUNDED, sums=sums)))
            for sums in (FLOAT32 if self._has_accumulator else None, FLOAT64, FLOAT32)
        )
        valued = outline.after(outline.inputs, lambda x: (*x.data, *x.indices, *x.sizes))
        self._valued = outline.writers(valued)
        has_integers = not all(isinstance(x.dtype, Format) for x in self._observed.values())
        self._gains = [1] * RUNS + [*LOUD] * has_integers
        last, _ = stepper.graphs[-1]
        pairs = zip(observed, last.outputs, strict=True)
        self._nodes = {name: x for name, x in pairs if name in self._observed}
        self._names = {
            (x.inputs[0], x["index"]) if x.op == "result" else (x, 0): name
            for name, x in self._nodes.items()
        }
        self._found: dict[str, Distance] = {}
        self.has_jumped = False
        """Whether `jumps` made any difference."""

    @property
    def _has_accumulator(self) -> bool:
        return bool(self._versions.narrowing and self._versions.narrowing.accumulate)

    def distances(self) -> dict[str, Distance]:
        """In order of evaluation."""
        with np.errstate(all="ignore"):
            values = dict(zip(self._outputs, self._stepper.bound.run(self), strict=True))
            for name in self._observed:
                if name not in self._found:
                    self._compared(name, values[name])
        order = sorted(self._nodes, key=lambda name: self._nodes[name].serial)
        return {name: self._found[name] for name in order}

    def maker(self, name: str) -> Node:
        node = self._nodes[name]
        return node.inputs[0] if node.op == "result" else node

    def given(self, array: Stored) -> Runs:
        wide = held(array)
        return Runs(wide, wide, [wide] * len(self._gains))

    def array(self, value: Runs) -> Stored:
        return value.centre

    def run(self, graph: Graph, arguments: list[Runs]) -> list[Runs]:
        constants = self._versions.constants(graph)

        def step(node: Node, operands: list[Runs]) -> Sequence[Runs]:
            values = self._operation(node, operands, constants)
            names = (self._names.get((node, at)) for at in range(len(values)))
            return [self._compared(x, y) if x else y for x, y in zip(names, values, strict=True)]

        return step_through(graph, arguments, self.given, step)

    def _operation(self, node: Node, operands: list[Runs], constants: set[Node]) -> list[Runs]:
        given = [x.centre for x in operands]
        centre = self._versions.run(node, given, constants, self._exact)

        def results(pick: Callable[[Runs], Stored], trial: Trial) -> list[Stored]:
            own = list(map(pick, operands))
            if trial is self._exact and all(x is y for x, y in zip(own, given, strict=True)):
                return centre
            try:
                return self._versions.run(node, own, constants, trial)
            except IndexRangeError:
                return centre

        unrounded = results(lambda x: x.real, self._exact)
        random = [
            results(lambda x, at=at: x.random[at], self._exact)  # type: ignore[misc]
            for at in range(len(self._gains))
        ]
        if not (node.op in CONTROL or computes(node) or self._versions.recipe.packs(node)):
            return list(map(Runs, centre, unrounded, zip(*random, strict=True)))
        real = results(lambda x: x.real, self._real_trial(node))
        is_double = any(x.dtype == FLOAT64 for x in centre)
        reordered = centre
        if node.op != "call" or not is_elementwise(node["composite"]):
            reordered = results(lambda x: x.centre, self._coarser if is_double else self._finer)
        values = map(Runs, centre, real, zip(*random, strict=True))
        return [
            self._shaken(node, *each) for each in zip(values, unrounded, reordered, strict=True)
        ]

    def _real_trial(self, node: Node) -> Trial:
        """A product that can go to a matrix unit does, since those drop bits that others keep."""
        grouping, versions = self._arithmetic.grouping, self._versions
        unit = grouping.engine.unit if grouping else COARSEST_UNIT
        if self._has_accumulator or not (unit and node.op == "call" and node.source):
            return self._real
        found = self._real.get(node.source.id)
        harms, kernel = found if isinstance(found, InKernel) else (NARROW, Kernel())
        precision = versions.recipe.precision_of(node)
        floats = {x.dtype for x in node.inputs if isinstance(x.dtype, Format)}
        types = {precision.fmt} if precision else floats
        fmt = next((x for x in (FLOAT16, BFLOAT16) if types == {x}), kernel.products.factors)
        is_settled = kernel.products.accumulate or (precision and precision.operands)
        if is_settled or not fmt or FLOAT64 in types:
            return self._real
        unit = _OLDEST_UNIT if fmt == FLOAT16 else unit
        products = kernel.products._replace(factors=fmt, accumulate=unit)
        return {node.source.id: InKernel(harms, replace(kernel, products=products))}

    def _shaken(self, node: Node, value: Runs, unrounded: Stored, reordered: Stored) -> Runs:
        """With this operation's errors. `unrounded` is its exact result for the real operands."""
        source, dtype = node.source, value.centre.dtype
        is_whole = not isinstance(dtype, Format) or bool(source and source.traits & Trait.WHOLE)
        if is_whole and source and source.id not in self._valued:
            return self._agreed(value)
        if not isinstance(dtype, Format):
            return value
        centre, real, exact, other = map(as_numbers, (*value[:2], unrounded, reordered))
        random = list(map(as_numbers, value.random))
        if (overflows := np.isfinite(exact) & ~np.isfinite(real)).any():
            self.has_jumped = True
            if self._arithmetic.jumps:
                centre, *random = (np.where(overflows, real, x) for x in (centre, *random))
            else:
                real = np.where(overflows, exact, real)
        epsilon = 2.0**-dtype.mantissa_bits
        errors = (
            real - exact,
            (other - centre) * (ORDERS * epsilon / 2.0**-FLOAT32.mantissa_bits),
            np.where(_looks_rounded(centre), centre * (ULPS * epsilon), 0),
        )
        size = reduce(np.hypot, (np.where(np.isfinite(x), x, 0) for x in errors))
        return Runs(stored(centre), stored(real), self._around(random, size, centre))

    def _agreed(self, value: Runs) -> Runs:
        """A position that is cut to a whole number is the same for every draw, right or wrong."""
        self.has_jumped |= not np.array_equal(value.centre.data, value.real.data)
        return self.given(value.real if self._arithmetic.jumps else value.centre)

    def _around(self, values: Sequence[Data], size: Data, centre: Data) -> list[Stored]:
        """An error of the other sign must not take a run to a pole that the real one has missed."""
        is_finite, shaken = np.isfinite(centre), []
        for gain, x in zip(self._gains, values, strict=True):
            signs = self._generator.integers(2, size=size.shape, dtype=np.int8) * (2 * gain) - gain
            moved = x + signs * size
            moved = np.where(np.isfinite(moved) & is_finite, moved, centre)
            shaken.append(stored(moved.astype(centre.dtype, copy=False)))
        return shaken

    def _compared(self, name: str, runs: Runs) -> Runs:
        """Note how far the observed value lies, and give the runs that go on from it."""
        observed, dtype = self._observed[name], runs.centre.dtype
        expected, arrived = runs.centre.data.shape, observed.data.shape
        if expected != arrived:
            place = f"it has shape {arrived}, and the program gives {expected}"
            self._found[name] = Distance(None, 0.0, math.inf, place)
            return runs
        numbers, centre, real, *random = map(as_numbers, (held(observed), *runs[:2], *runs.random))
        if not isinstance(dtype, Format):
            self._found[name] = of_integers(numbers, centre, [real, *random])
            return runs
        fmt = self._storage(name, observed.dtype, dtype)
        stores = self._around(random, _rounding(real, fmt), centre)[:RUNS]
        self._found[name] = of_floats(numbers, centre, [real, *map(as_numbers, stores)], fmt.max)
        # The engine may have gone on from the value as it was before it was rounded, or overflowed.
        is_lost = np.isinf(numbers) & (abs(centre) > fmt.max / 2)
        forced = [np.where(is_lost, x, numbers).astype(x.dtype) for x in (centre, real, *random)]
        onward = self._around(forced[2:], _rounding(centre, fmt), forced[0])
        return Runs(stored(forced[0]), stored(forced[1]), onward)

    def _storage(self, name: str, arrived: DType, own: Format) -> Format:
        """The coarsest format that the value has been through, on its way to the user."""
        types = [own, arrived, self._nodes[name].dtype]
        if name not in self._stepper.bound.outline.outputs:
            types += filter(None, [self._versions.format_of(self.maker(name))])
        return min((x for x in types if isinstance(x, Format)), key=lambda x: x.mantissa_bits)


def _looks_rounded(x: Data) -> Data:
    """A count, a zero or a mask's fill is exact in any engine. Its last bits tend to show that."""
    is_ragged = x.view(f"u{x.itemsize}") & 0xFF != 0
    return np.asarray(is_ragged & (abs(x) < 1e30))


def _rounding(x: Data, fmt: Format) -> Data:
    value = stored(x)
    error = as_numbers(converted(converted(value, fmt), value.dtype)) - x
    return np.asarray(np.nan_to_num(error, posinf=0, neginf=0))
