"""What surveys saw of each operation: in one sample, or added up over many."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from narrowcast.analysis.diagnose.hazards import Hazards
from narrowcast.analysis.measure.metric import worst
from narrowcast.analysis.report.records import Operation
from narrowcast.ir import Graph, subgraphs
from narrowcast.ir.traits import product_work

THIN = 4
"""A product with no more terms than this only pairs coordinates with frequencies, or the like."""


def effort(work: int, elements: int) -> float:
    """About the seconds that an operation takes by itself. It is no clock, so results repeat."""
    return 1e-4 + work / 5e10 + elements / 2e9


class Observations:
    def __init__(self) -> None:
        self.operations: dict[int, Operation] = {}
        self.readers: defaultdict[int, set[int]] = defaultdict(set)
        """For each operation, the narrow ones that compute with its results."""
        self.hazards = Hazards()
        self.constants: dict[int, float] = {}
        """The magnitude of a single number that an operation rounds."""
        self.deciding: set[int] = set()
        """The operations that give only integers or bools."""
        self.inexact: set[int] = set()
        """Those of them that read a constant which their format does not hold."""
        self.thin: set[int] = set()
        self.rows = Counter[int]()
        """How many vectors each operation has given: one for each token, in a transformer."""
        self.ramps: set[int] = set()
        """The operations that take a part of a stored table of positions."""
        self.positions: set[frozenset[int]] = set()
        """The chains of operations that must be wide for greater lengths."""
        self.effort = 0.0
        """Of one run, on the largest sample."""
        self.skipped_trips = False

    @property
    def narrow(self) -> set[int]:
        return {each.id for each in self.operations.values() if each.fmt}

    @property
    def products(self) -> dict[int, float]:
        """The work of each narrow product that is worth keeping narrow."""
        found = (self.operations[x] for x in self.narrow - self.thin)
        return {each.id: each.work for each in found if each.work}

    def record(self, new: Operation) -> None:
        old = self.operations.get(new.id) or replace(new, work=0)
        self.operations[new.id] = replace(
            new,
            fmt=old.fmt or new.fmt,
            work=old.work + new.work,
            peak=max(old.peak, new.peak),
            smallest=least([old.smallest, new.smallest]),
            operand_peak=max(old.operand_peak, new.operand_peak),
            own_error=worst([old.own_error, new.own_error]),
            inherited_error=worst([old.inherited_error, new.inherited_error]),
            total_error=worst([old.total_error, new.total_error]),
        )

    def add_work(self, graph: Graph) -> None:
        """Count the products of a trip that was not watched. Both sides of a branch count."""
        for node in graph.nodes:
            if node.op != "call":
                for inner in subgraphs(node):
                    self.add_work(inner)
            elif node.source and (known := self.operations.get(node.source.id)):
                self.record(replace(known, work=product_work(node["composite"])))

    def add(self, later: "Observations") -> None:
        for operation in later.operations.values():
            self.record(operation)
        for maker, readers in later.readers.items():
            self.readers[maker] |= readers
        for hazard in later.hazards.found.values():
            self.hazards.note(hazard)
        self.constants |= later.constants
        self.deciding |= later.deciding
        self.inexact |= later.inexact
        self.thin |= later.thin
        self.rows += later.rows
        self.positions |= later.positions
        self.effort = max(self.effort, later.effort)
        self.skipped_trips |= later.skipped_trips


def least(magnitudes: Iterable[float]) -> float:
    """The smallest above zero, or 0 if there is none."""
    return min(filter(None, magnitudes), default=0.0)
