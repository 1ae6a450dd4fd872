"""A model's graphs once they have been read, and the values that flow through them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from narrowcast.formats import Data, DType, storage
from narrowcast.formats.rounding import decode
from narrowcast.ir import Node, Shape, Source, constant

Name = str | tuple[int, str]
"""A value of the main graph has its ONNX name. Any other also has a number, to make it unique."""

ABSENT: Name = ""
"""The name of an optional input or output that is left out."""

SEED: Name = (-1, "seed")
"""A uint64 that no model declares, and that each call gives anew to the random nodes."""

SourceValue = Node | tuple[Node, ...] | None
"""A tensor, a sequence of tensors, or nothing: an absent input or an empty optional."""


class ValueType(NamedTuple):
    """A declared type. A dynamic dimension is its name or None; an unknown rank is no shape."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None

    def admits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        fixed = all(size == given for size, given in pairs if isinstance(size, int))
        return fixed and len(self.shape) == len(shape)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if x is None else x for x in self.shape]
        return f"{self.dtype}[{', '.join(map(str, sizes))}]"


@dataclass(frozen=True)
class KnownTensor:
    """A tensor that the importer has been told. It is equal to any other with the same bits."""

    dtype: DType
    shape: Shape
    bits: bytes

    @staticmethod
    def of(data: Data, dtype: DType) -> KnownTensor:
        return KnownTensor(dtype, data.shape, data.tobytes())

    def as_constant(self) -> Node:
        data = np.frombuffer(self.bits, storage(self.dtype))
        return constant(data.reshape(self.shape), self.dtype)


def numbers(value: Node) -> Any:
    """A constant as a Python number, or as nested lists of them."""
    return decode(value["value"].data, value.dtype).tolist()


@dataclass(frozen=True, eq=False)
class SourceNode:
    source: Source
    run: Callable[[Any, SourceNode], Sequence[SourceValue] | None]
    """Given the `Binder`, it gives the node's results, or schedules the work that defines them."""
    inputs: tuple[Name, ...]
    outputs: tuple[Name, ...]
    attributes: Mapping[str, Any]
    positions: frozenset[int] = frozenset()
    """Which inputs it reads only as shapes, indices or sizes."""
    indices: frozenset[int] = frozenset()
    """Those of them that its operator takes as `Indices`."""
    opset: int = 0
    """The version of its domain. A node from one of the model's functions has that function's."""
    counters: tuple[Name, ...] = ()
    """The values with which a random node's draws change: `SEED`, and the trips around it."""

    @cached_property
    def bodies(self) -> list[SourceBody]:
        return [value for value in self.attributes.values() if isinstance(value, SourceBody)]

    @cached_property
    def reads(self) -> frozenset[Name]:
        """Its inputs and counters, and what its subgraphs read from outside."""
        free = (body.free for body in self.bodies)
        return frozenset(self.inputs).union(self.counters, *free) - {ABSENT}


@dataclass(frozen=True, eq=False)
class SourceBody:
    """The main graph, a subgraph, or one of ONNX's functions."""

    inputs: tuple[Name, ...]
    constants: Mapping[Name, Node]
    nodes: Sequence[SourceNode]
    outputs: tuple[Name, ...]
    declared: tuple[ValueType | None, ...] = ()
    """The types of the outputs, where the model gives them."""
    reads_bits: bool = False
    """Whether it reinterprets bits, so that its floats must not be widened."""
    trip: Name = ABSENT
    """If a node runs it repeatedly, the number of the trip. Only a `Loop`'s is among `inputs`."""

    @cached_property
    def free(self) -> frozenset[Name]:
        """The values that it reads from the graphs around it."""
        return frozenset(
            live(self.nodes, self.outputs) - {self.trip, *self.inputs, *self.constants}
        )


def live(nodes: Sequence[SourceNode], outputs: Iterable[Name] = ()) -> set[Name]:
    """The values that must exist before `nodes` run, if `outputs` are to exist afterward."""
    names = set(outputs)
    for node in reversed(nodes):
        names.difference_update(node.outputs)
        names.update(node.reads)
    return names - {ABSENT}


def needed(nodes: Sequence[SourceNode], outputs: Iterable[Name]) -> list[SourceNode]:
    """The nodes that `outputs` depend on."""
    wanted, found = set(outputs) - {ABSENT}, []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            found.append(node)
    return found[::-1]
