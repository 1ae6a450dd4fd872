"""A module as a `Program`. A sample is a tensor, a tuple of arguments, or a dict of named ones.

Its wide outputs are PyTorch's own, so no verdict rests on our reading of the module alone.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from narrowcast.api.arrays.array import as_arrays
from narrowcast.api.compiling.draws import next_seed
from narrowcast.api.compiling.programs import Programs
from narrowcast.api.program import Bound, Program, Trainable, Writer
from narrowcast.errors import ArgumentError
from narrowcast.formats import UINT64
from narrowcast.frontends.torch.calling import Calling, casting_for
from narrowcast.frontends.torch.capture.captures import Captures
from narrowcast.frontends.torch.capture.export import Casting
from narrowcast.frontends.torch.capture.nesting import arguments_of, flattened
from narrowcast.frontends.torch.capture.places import line_of
from narrowcast.frontends.torch.capture.state import State
from narrowcast.frontends.torch.narrowed import NarrowedModule, settled
from narrowcast.frontends.torch.read.module_graph import Reading, read_capture
from narrowcast.frontends.torch.tensors import stored_tensor
from narrowcast.frontends.torch.write.writer import ModuleWriter
from narrowcast.ir import Graph, Node, constant, placeholder
from narrowcast.ir.outline import outline_of
from narrowcast.trace import Stored, tracing
from narrowcast.trace.tree import Structure, flatten, unflatten
from narrowcast.transforms.precision.engines import Engine
from narrowcast.transforms.precision.narrowing import WIDENING, Narrowing


class ModuleProgram(Program):
    original: torch.nn.Module
    has_writer = True
    packs_weights = False

    def __init__(
        self,
        module: torch.nn.Module,
        casting: Casting = Casting(),  # noqa: B008
        captures: Captures | None = None,
    ) -> None:
        self.original, self._casting, self._captures = module, casting, captures or Captures()
        self._wide_programs = Programs()

    def __call__(self, sample: Any) -> Any:
        arguments = flattened(arguments_of(sample)).copied()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if isinstance(self.original, NarrowedModule):
                result = self.original.run(arguments, has_effects=False)
            else:
                result = _by_pytorch(self.original, arguments)
        tensors, paths, _ = flattened(result)
        return unflatten(as_arrays([*map(stored_tensor, tensors)], "cpu"), _structure(paths))

    def is_sample(self, inputs: Any) -> bool:
        return isinstance(inputs, Mapping | tuple)

    def feeds(self, sample: Any) -> Mapping[str, Any]:
        args, kwargs = arguments_of(sample)
        named = {str(at): x for at, x in enumerate(args)} | kwargs
        with suppress(TypeError, ValueError):
            named = inspect.signature(self.original.forward).bind(*args).arguments | kwargs
        tensors, paths, _ = flattened(named)
        arrays = as_arrays([*map(stored_tensor, tensors)], "cpu")
        return {path[-1]: x for path, x in zip(paths, arrays, strict=True)}

    def bound(self, sample: Any) -> Bound:
        return self.read(sample)[0]

    def read(self, sample: Any) -> tuple[Bound, Reading, dict[Node, torch.Tensor]]:
        """Also the module's own tensors, by the constants that share their memory."""
        with torch.no_grad():
            calling = self._calling(sample)
        given = range(calling.first_argument, len(calling.tensors))
        (graph, arguments, _, structure), reading, nodes = _traced(calling, given)
        bound = Bound(
            outline_of(graph),
            dict(zip(graph.inputs, arguments, strict=True)),
            lambda evaluator: evaluator.run(graph, list(map(evaluator.given, arguments))),
            structure,
            has_drawn=nodes[-1] in graph.nodes,
        )
        return bound, reading, dict(zip(nodes[: calling.first_argument], calling.tensors))  # noqa: B905

    def trainable(self, sample: Any) -> Trainable:
        """Whatever requires a gradient is learned."""
        with torch.enable_grad():
            calling = self._calling(sample)
        calling.require_derivative()
        tensors = enumerate(calling.tensors)
        given = [at for at, x in tensors if x.requires_grad or at >= calling.first_argument]
        return _traced(calling, given)[0]

    def typed_for(self, narrowing: Narrowing | None) -> ModuleProgram:
        return ModuleProgram(self.original, casting_for(narrowing), self._captures)

    def narrowed(self, narrowing: Narrowing) -> Program:
        return ModuleProgram(NarrowedModule(self._plain(), narrowing, self._captures))

    def unnarrowed(self) -> tuple[Program, Narrowing | None]:
        if isinstance(module := self.original, NarrowedModule):
            return ModuleProgram(module.module), module.narrowing
        return self, None

    def writer(self, narrowing: Narrowing, engine: Engine | None) -> Writer:
        return ModuleWriter(self._plain(), narrowing, engine)

    def _plain(self) -> torch.nn.Module:
        for path, part in self.original.named_modules():
            if isinstance(part, NarrowedModule):
                raise ArgumentError(
                    f"expected a plain module; got a narrowed one{f' at {path}' * bool(path)}. "
                    "Pass the original, which is its attribute `module`"
                )
        return self.original

    def _calling(self, sample: Any) -> Calling:
        """With the branches that the sample takes when nothing is rounded."""
        calling = Calling(self._plain(), arguments_of(sample), self._casting, self._captures)
        if calling.capture.branches:
            settled(calling, WIDENING, self._wide_programs)
        return calling


def _traced(calling: Calling, given: Sequence[int]) -> tuple[Trainable, Reading, list[Node]]:
    """The tensors at `given` are the graph's inputs, and the rest constants. The seed is last."""
    arrays, inputs = [*map(stored_tensor, calling.tensors), Stored(next_seed(), UINT64)], set(given)
    nodes = [
        placeholder(dtype, data.shape)
        if at in inputs
        else constant(np.require(data, None, "C"), dtype)
        for at, (data, dtype, _) in enumerate(arrays)
    ]
    with tracing():
        reading = read_capture(calling.capture, nodes[:-1], nodes[-1])
    # What follows the result are the arguments that the call has changed.
    paths = [path[1:] for path in calling.capture.paths if path[0] == "0"]
    graph = Graph(tuple(nodes[at] for at in given), tuple(reading.outputs[: len(paths)]))
    names = calling.names
    learned = {names[x]: at for at, x in enumerate(given) if calling.tensors[x].requires_grad}
    return (
        Trainable(graph, [arrays[at] for at in given], learned, _structure(paths)),
        reading,
        nodes,
    )


def _structure(paths: Sequence[tuple[str, ...]]) -> Structure:
    """One tensor and a tuple of them stay that. Anything else is a dict, by the path to each."""
    if list(paths) == [()]:
        return None
    if list(paths) == [(str(at),) for at in range(len(paths))]:
        return flatten((0,) * len(paths))[1]
    return flatten(dict.fromkeys(map(".".join, paths), 0))[1]


def _by_pytorch(module: torch.nn.Module, arguments: Any) -> Any:
    twin, (args, kwargs) = State(module).spare(), arguments
    try:
        return twin(*args, **kwargs)
    except Exception as error:
        line = line_of(error)
        raise ArgumentError(
            f"expected a sample that PyTorch can run the module on; got {type(error).__name__}"
            f"{f' at {line}' * bool(line)}: {error}"
        ) from error
