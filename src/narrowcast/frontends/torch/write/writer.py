"""What hooks can make of one module, for one narrowing; and that module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

import torch

from narrowcast.api.program import Program, program_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT32
from narrowcast.frontends.torch.capture.state import State
from narrowcast.frontends.torch.read.module_graph import Reading
from narrowcast.frontends.torch.tensors import HALVES
from narrowcast.frontends.torch.write.code import Script, repaired
from narrowcast.frontends.torch.write.departures import first_departure
from narrowcast.frontends.torch.write.plan import Flow, planned
from narrowcast.ir import Node, Outline, ancestors
from narrowcast.ir.traits import computes
from narrowcast.support.text import grouped_by
from narrowcast.transforms.precision.narrowing import Narrowing
from narrowcast.transforms.precision.recipe import Precision


class ModuleWriter:
    """It is an `api.program.Writer`. A unit is the operations in one submodule's own code."""

    is_exact = False
    unit_reason = "hooks make a whole submodule wide, and it is in or beside one that must be"
    probe = operands_note = None

    def __init__(self, module: torch.nn.Module, narrowing: Narrowing, engine: str | None) -> None:
        _check_writable(narrowing, engine)
        self._module, self.narrowing = module, narrowing
        self.program: Any = program_of(_without_dropout(module)).typed_for(narrowing)
        self.outline, self.computing = Outline([], [], []), set[int]()
        self.units: list[frozenset[int]] = []
        self.constant_sizes: dict[Hashable, int] = {}
        self.unwritable: dict[int, str] = {}
        self.tables: dict[Hashable, set[int]] = {}
        self._flow, self._gives_halves = Flow(), True
        self._paths: dict[int, str] = {}
        """The submodule of each operation that computes."""
        self._lookups: dict[int, str] = {}
        self._code = ""

    def study(self, samples: Iterable[Any]) -> None:
        holders = defaultdict(set)
        for path, part in self.program.original.named_modules():
            for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
                holders[id(tensor)].add(path)
        for sample in samples:
            bound, reading, tensors = self.program.read(sample)
            nodes = ancestors(reading.outputs)
            ids = {x.source.id for x in nodes if x.source and x.op == "call" and computes(x)}
            if ids <= self.computing:
                continue
            self.outline = Outline._make(
                [*a, *b] for a, b in zip(self.outline, bound.outline, strict=True)
            )
            self.computing |= ids
            self._paths |= {x: reading.places[x].path for x in ids}
            self.constant_sizes |= {node: node.size for node in tensors}
            self._flow.add(reading, {x: frozenset(holders[id(y)]) for x, y in tensors.items()})
            self._note_tables(nodes, reading, tensors)
            floats = (x for x in reading.outputs if x.dtype == FLOAT32)
            self._gives_halves &= reading.halves.issuperset(floats)
        self.units = list(map(frozenset, grouped_by(self._paths, self._paths.__getitem__)))

    def _note_tables(
        self, nodes: list[Node], reading: Reading, weights: Mapping[Node, torch.Tensor]
    ) -> None:
        halves = weights.keys() & reading.halves
        for node in nodes:
            is_lookup = node.op == "call" and node["composite"].indices and not computes(node)
            if is_lookup and node.source and node.inputs[0] in halves:
                self.tables.setdefault(node.inputs[0], set()).add(node.source.id)
                self._lookups[node.source.id] = reading.places[node.source.id].path

    def scales(self, graphs: Iterable[object]) -> None:
        """Hooks leave the user's weights as they are."""

    def precisions(self, peaks: Mapping[str, float]) -> dict[int, Precision]:
        return {}

    def completed(self, kept: Set[int]) -> set[int]:
        tables = set(self._lookups.values())
        wide = planned(self._flow, self._wide(kept), tables, autocast=self.narrowing.autocast).wide
        return {x for x, path in self._paths.items() if path in wide}

    def learns_from(self, written: Program, sample: Any) -> bool:
        """What goes wrong becomes wide: first its own operations, then all below it."""
        path = first_departure(self.program.original, written.original, sample)
        if path is None:
            return False
        narrow = {x: other for x, other in self._paths.items() if x not in self.unwritable}
        below = [x for x, other in narrow.items() if other.startswith(path and f"{path}.")]
        found = [x for x, other in narrow.items() if other == path] or below
        self.unwritable |= dict.fromkeys(found, "PyTorch's own run goes wrong with it narrow")
        return bool(found)

    def write(self, overrides: Mapping[int, Precision | None]) -> Program:
        kept = {x for x, precision in overrides.items() if precision is None}
        floats = (x.dtype for x in self._module.parameters() if x.is_floating_point())
        own, autocast = next(floats, torch.float32), self.narrowing.autocast
        results = own if self._gives_halves else torch.promote_types(own, torch.float32)
        names = dict(self._module.named_modules()).keys()
        script = Script(names, own, HALVES[self.narrowing.fmt], results)
        tables = {self._lookups[x] for x, each in overrides.items() if each and each.weights}
        hooks = planned(self._flow, self._wide(kept), tables, autocast=autocast)
        self._code = script.text(hooks, self._flow, autocast=autocast)
        return program_of(repaired(self.program.original, self._code))

    def _wide(self, kept: Set[int]) -> set[str]:
        asked = self.narrowing.recipe(self.outline).kept
        return {self._paths[x] for x in {*kept, *asked, *self.unwritable} if x in self._paths}

    def finished(self, written: Program) -> tuple[Any, str]:
        for new, old in zip(written.original.modules(), self._module.modules(), strict=True):
            new.training = old.training
        return written.original, self._code


def _check_writable(narrowing: Narrowing, engine: str | None) -> None:
    if narrowing.fmt not in HALVES:
        raise ArgumentError(
            f"expected f16 or bf16, in which PyTorch computes; got {narrowing.fmt}. "
            "narrow() runs a module in any other format"
        )
    if (
        engine
        or narrowing.operands
        or narrowing.saturate
        or narrowing.accumulate not in (None, FLOAT32, narrowing.unit)
    ):
        raise ArgumentError(
            "expected no engine, operands, accumulate or saturate for a module, since plain "
            "PyTorch has none of them"
        )


def _without_dropout(module: torch.nn.Module) -> torch.nn.Module:
    """PyTorch's draws are not ours, so a repair is measured with none. Norms go on training."""
    parts = list(module.modules())
    if not any(x.training for x in parts):
        return module
    state = State(module)
    twin = state.twin(state.tensors)
    for part in twin.modules():
        part.training &= isinstance(part, torch.nn.modules.batchnorm._NormBase)
    return twin
