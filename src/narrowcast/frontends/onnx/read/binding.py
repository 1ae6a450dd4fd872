"""Import nodes one at a time, for inputs of given types.

A `Binder` is a stack of nodes to import and the values so far. Inlining a branch or unrolling a
loop pushes more nodes, so the whole state of an import is plain data. When a node needs a value
that depends on the inputs, `Needed` stops the import. Whoever started it finds the value, puts it
in, and runs the same node again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from narrowcast.errors import AllocationError, Error, ModelError, UnsupportedError
from narrowcast.formats import DType, Format, storage
from narrowcast.formats.rounding import decode, encode
from narrowcast.frontends.onnx.read.extent import MOST_NODES
from narrowcast.frontends.onnx.read.nodes import (
    ABSENT,
    Name,
    SourceBody,
    SourceNode,
    SourceValue,
    live,
)
from narrowcast.ir import Node, Source, ancestors, constant, make
from narrowcast.ops.core import full
from narrowcast.support.limits import require_at_most
from narrowcast.trace import Operation
from narrowcast.transforms.size_values import values_of

QUESTIONS: Name = (-1, "questions")
"""The values that the current node has asked for, which outlast an interruption."""

_MISUSE = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""What an operator's function may raise when it is given what ONNX does not allow."""

_MOST_NUMBERS = 2**20
"""In a value that must be known, such as a shape or a list of axes."""

_imported = ContextVar[Iterator[int]]("imported")
"""Counts the nodes of one import, with those of the imports inside it."""


class Needed(Exception):
    """The import cannot go on without the values of these nodes, which depend on the inputs."""

    def __init__(self, nodes: Sequence[Node], reader: Source, *, of_data: bool = False) -> None:
        self.nodes, self.reader = tuple(dict.fromkeys(nodes)), reader
        self.of_data = of_data
        """Whether they describe data, as a count or a condition does, and so follow its format."""


class Binder:
    def __init__(
        self,
        values: Mapping[Name, SourceValue],
        nodes: Sequence[SourceNode] = (),
        *,
        wide: bool = False,
    ) -> None:
        """If `wide`, every 16-bit float is widened as soon as it is defined."""
        self.values: dict[Name, SourceValue] = {ABSENT: None, QUESTIONS: (), **values}
        self.pending = list(reversed(nodes))
        self.wide = wide
        self.node: SourceNode
        self._asked = 0

    def run(self) -> None:
        """Import the pending nodes. After `Needed`, this goes on from the node that raised it."""
        token = _imported.set(imported := _imported.get(None) or itertools.count(1))
        try:
            self._run(imported)
        finally:
            _imported.reset(token)

    def _run(self, imported: Iterator[int]) -> None:
        while self.pending:
            self.node = node = self.pending.pop()
            self._asked = 0
            try:
                with _blaming(node.source):
                    require_at_most(MOST_NODES, next(imported), "nodes, once loops are unrolled")
                    results = node.run(self, node)
                    if results is not None and any(node.outputs[len(results) :]):
                        raise UnsupportedError(f"only {len(results)} outputs are supported")
            except Needed:
                self.pending.append(node)
                raise
            self.values[QUESTIONS] = ()
            self.define(node.outputs, results or ())

    def read(self, names: Iterable[Name]) -> list[SourceValue]:
        return [self.values[name] for name in names]

    def define(self, names: Iterable[Name], values: Iterable[SourceValue]) -> None:
        for name, value in zip(names, values, strict=False):
            if name != ABSENT:
                self.values[name] = _mapped(_widened, value) if self.wide else value

    def enter(
        self, body: SourceBody, arguments: Sequence[SourceValue], *afterward: SourceNode
    ) -> None:
        """Schedule `body` to be imported next, in line, and then the nodes `afterward`."""
        self.define(body.constants, body.constants.values())
        self.define(body.inputs, arguments)
        self.pending += [*reversed(afterward), *reversed(body.nodes)]

    def nested(self, body: SourceBody, arguments: Sequence[SourceValue]) -> list[SourceValue]:
        """The outputs of `body`, which is imported now. It leaves this import as it was."""
        inner = Binder({name: self.values[name] for name in body.free}, wide=self.wide)
        inner.enter(body, arguments)
        inner.run()
        return inner.read(body.outputs)

    def apply(self, operation: Operation[Any], *arguments: Any) -> Any:
        """Call a function of the library on behalf of the current node."""
        form, operands = operation.bind(arguments, {})
        return form.record(operands, self.node.source)

    def known(self, *nodes: Node, of_data: bool = False) -> list[Node]:
        """These values as constants, found by running the graph so far. May raise `Needed`."""
        self._require_known(nodes, of_data)
        return list(map(evaluated, nodes))

    def sizes(self, *nodes: Node) -> list[Any]:
        """Like `known`, as Python's numbers in nested lists. Sizes among them may go on varying."""
        self._require_known(nodes, of_data=False)
        pairs = zip(map(values_of, nodes), nodes, strict=True)
        return [(x if x.dtype == object else decode(x, node.dtype)).tolist() for x, node in pairs]

    def _require_known(self, nodes: Sequence[Node], of_data: bool) -> None:
        for node in nodes:
            require_at_most(_MOST_NUMBERS, node.size, "numbers in a shape, a size or an option")
        if unknown := [node for node in nodes if varies(node)]:
            raise Needed(unknown, self.node.source, of_data=of_data)

    def ask(self, question: Callable[[], Node], *, of_data: bool = True) -> Node:
        """Like `known`, for a value that the current node itself builds, and only once."""
        return self.known(self.posed(question, of_data=of_data))[0]

    def posed(self, question: Callable[[], Node], *, of_data: bool = True) -> Node:
        """The node that `ask` gives the value of. It does not vary, or this raises `Needed`."""
        if self._asked == len(self.questions):
            self.values[QUESTIONS] = (*self.questions, _detached(question()))
        self._asked += 1
        self._require_known([node := self.questions[self._asked - 1]], of_data)
        return node

    @property
    def questions(self) -> tuple[Node, ...]:
        questions = self.values[QUESTIONS]
        assert isinstance(questions, tuple)
        return questions

    def live_values(self, outputs: Iterable[Name]) -> dict[Name, SourceValue]:
        """What the rest of the import will read. The order is the same in every process."""
        names = live(self.pending[::-1], outputs) | {QUESTIONS}
        return {name: value for name, value in self.values.items() if name in names}


def substituted(
    values: Mapping[Name, SourceValue], new: Mapping[Node, Node]
) -> dict[Name, SourceValue]:
    return {name: _mapped(lambda x: new.get(x, x), value) for name, value in values.items()}


def tensors_in(values: Iterable[SourceValue]) -> list[Node]:
    groups = ((value,) if isinstance(value, Node) else value or () for value in values)
    return list(dict.fromkeys(node for group in groups for node in group))


def tensor(value: SourceValue) -> Node:
    if not isinstance(value, Node):
        raise ModelError(f"expected a tensor; got {'nothing' if value is None else 'a sequence'}")
    return value


def varies(node: Node) -> bool:
    """Whether a value depends on those of the inputs."""
    return node.op != "const" and any(each.op == "input" for each in ancestors([node]))


def evaluated(node: Node) -> Node:
    """A value that does not vary, as a constant."""
    if node.op == "const":
        return node
    return constant(values_of(node).astype(storage(node.dtype), copy=False), node.dtype)


def is_half(dtype: DType) -> bool:
    """Whether ONNX computes in this type, and it is narrow. Floats of 8 bits are only storage."""
    return isinstance(dtype, Format) and dtype.bits == 16


def _detached(result: Node) -> Node:
    """A call's result, with zeros for the operands that it ignores, so that it may be known."""
    if result.op != "result" or (call := result.inputs[0]).op != "call":
        return result
    body = call["composite"].body
    read = set(body.nodes)
    operands = [
        outer if inner in read else full(outer.shape, 0, outer.dtype).node
        for inner, outer in zip(body.inputs, call.inputs, strict=True)
    ]
    return result.with_inputs([call.with_inputs(operands)])


def _widened(node: Node) -> Node:
    if not (isinstance(node.dtype, Format) and is_half(node.dtype)):
        return node
    wide = node.dtype.wide
    if node.op == "const" and node.size == 1:  # Operators treat a scalar constant specially.
        return constant(encode(decode(node["value"].data, node.dtype), wide), wide)
    return make("cast", node, dtype=wide)


def _mapped(function: Callable[[Node], Node], value: SourceValue) -> SourceValue:
    if isinstance(value, tuple):
        return tuple(map(function, value))
    return None if value is None else function(value)


@contextmanager
def _blaming(source: Source) -> Iterator[None]:
    """Make whatever goes wrong one of our errors, with the node's name."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(f"{source}:"):
            error.args = (f"{source}: {error}",)
        raise
    except MemoryError:
        raise AllocationError(f"{source}: its constants do not fit in memory") from None
    except _MISUSE as error:
        raise ModelError(f"{source}: its inputs or attributes are not valid: {error!r}") from error
