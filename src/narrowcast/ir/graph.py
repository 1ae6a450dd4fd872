"""Nodes and graphs.

A node is immutable and is equal only to itself. Its serial number is larger than those of its
inputs, so sorting by it gives an order of evaluation, and nothing recurses over a graph's depth.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from narrowcast.formats import Data, DType
from narrowcast.ir.mode import Mode
from narrowcast.ir.sizes import has_sizes

Shape = tuple[int, ...]


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Trait(enum.Flag):
    """What an operation is, as it declares. Nothing may be concluded from its name."""

    NONE = 0
    CONTINUOUS = enum.auto()
    """It means the same for a value between two of its format's, unlike `nextafter`."""
    READS_FORMAT = enum.auto()
    """In a wider format it would mean something else, rather than be more precise."""
    EXACT_INTEGERS = enum.auto()
    """It takes a Python integer whole, where others round it to their format."""
    ABSORBS_MASKS = enum.auto()
    """It matters little to its result just how hugely negative an operand is."""

    SUM = enum.auto()
    DIFFERENCE = enum.auto()
    PRODUCT = enum.auto()
    QUOTIENT = enum.auto()
    POWER = enum.auto()
    ROOT = enum.auto()
    EXPONENTIAL = enum.auto()
    PERIODIC = enum.auto()
    SCALING = enum.auto()
    """It multiplies each element by a fixed number, or by its own sign."""
    WHOLE = enum.auto()
    """It rounds to whole numbers, or to decimal places."""
    COMPARISON = enum.auto()
    CHOICE = enum.auto()
    """Each element of its result is one of those that it was given."""
    TOTAL = enum.auto()
    RUNNING_TOTAL = enum.auto()
    SAMPLING = enum.auto()
    """Its later operands are places at which it reads the first."""
    COUNT = enum.auto()
    """It gives a length or a position."""
    RAMP = enum.auto()
    """It gives evenly spaced values, which may be floats."""
    LIMIT = enum.auto()
    """It gives the largest value of whichever format it is in, or the lowest."""


Typing = Literal["wide", "narrow", "clamped"]
"""How an operation rounds in a program that was captured in a narrow type. `clamped` is `narrow`
with constants that stand for the limits of the format, whichever that is."""


class Source(NamedTuple):
    """An operation as the user wrote it: a NumPy call, an ONNX node or an ATen call."""

    id: int
    """It tells the program's operations apart, and is the same for every shape and format."""
    op: str
    name: str
    """The ONNX node's name, or `file:line`, after a submodule's path if it has one."""
    callers: tuple[Source, ...] = ()
    """The calls of a model's own functions that it stands inside, the outermost first."""
    layer: str = ""
    """The path of the part of the model that it belongs to, such as `encoder/layer.2/output`."""
    traits: Trait = Trait.NONE
    typing: Typing | None = None
    """None unless the program itself decides. Otherwise the rules of `narrow` do."""

    def __str__(self) -> str:
        return f"{self.op} at {self.name}" if self.name else self.op


@dataclass(frozen=True, eq=False)
class Constant:
    """Data that the program owns, in stored form. Nobody writes to it."""

    data: Data

    @cached_property
    def key(self) -> object:
        """Scalars are the same constant if their bits are; arrays only if they are one object."""
        return self.data.tobytes() if self.data.size == 1 else self


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    op: str
    inputs: tuple[Node, ...]
    attributes: Mapping[str, Any]
    dtype: DType
    shape: Shape
    mode: Mode
    source: Source | None = None
    loose: bool = False
    """Whether fusion may skip the rounding between this node and another loose one."""
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"

    def key(self, inputs: tuple[object, ...]) -> object:
        """Equal for nodes that compute the same thing, given keys that identify their inputs."""
        if self.op == "input":
            return self
        if self.op == "const":
            return self.dtype, self.shape, self["value"].key
        return self.op, inputs, tuple(self.attributes.items()), self.mode, self.loose

    def with_inputs(self, inputs: Sequence[Node], source: Source | None = None) -> Node:
        """The same operation on other inputs of the same types."""
        inputs, source = tuple(inputs), source or self.source
        if inputs == self.inputs and source == self.source:
            return self
        return Node(
            self.op, inputs, self.attributes, self.dtype, self.shape, self.mode, source, self.loose
        )


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that the outputs need, in order of evaluation."""
        return ancestors(self.outputs)


@dataclass(frozen=True, eq=False)
class Composite:
    """What a `call` node calls: one operation of the library, for given operand types."""

    name: str
    body: Graph
    role: Literal["compute", "move", "cast"]
    """Whether it computes new values, only moves the ones it is given, or is a written cast."""
    weak: tuple[bool, ...]
    """Which operands are Python numbers, which take their partner's format."""
    indices: frozenset[int]
    """Which operands are indices rather than data."""
    retrace: Callable[[tuple[DType, ...]], Composite]
    """The same operation for operands of other element types."""
    form: Any = None
    """The library's own description of the call, if the body was traced from one."""
    traits: Trait = Trait.NONE


def depends_on_sizes(node: Node) -> bool:
    """Whether its own shape or attributes have a size that varies."""
    return has_sizes(node.shape) or has_sizes(tuple(node.attributes.values()))


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they read, in order of evaluation, not looking past `stop` nodes."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for operand in node.inputs:
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
    return sorted(seen, key=attrgetter("serial"))
