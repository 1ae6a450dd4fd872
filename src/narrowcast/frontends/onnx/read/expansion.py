"""Import a node whose operator is defined by one of ONNX's standard functions.

The node is one source operation, like any other. Its body runs wide, and its results are rounded
once. A body may need the values of things that it computes from its operands. Each such value is
then a call of its own, whose answer is a static argument of the next attempt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from narrowcast.formats import DType, Format, wide
from narrowcast.frontends.onnx.read.binding import (
    Binder,
    Needed,
    evaluated,
    is_half,
    substituted,
    tensor,
    tensors_in,
)
from narrowcast.frontends.onnx.read.calls import FOLD_LIMIT, recorded
from narrowcast.frontends.onnx.read.nodes import KnownTensor, SourceBody, SourceNode, SourceValue
from narrowcast.ir import Node, Source, TensorType
from narrowcast.ops.core import convert
from narrowcast.trace import Form, Indices, Operation, Tracer
from narrowcast.transforms.size_values import is_size_tensor

InputFacts = TensorType | KnownTensor | None
"""What a body knows of an input: its type, its value if that may be a shape, or its absence."""


@dataclass(frozen=True, eq=False)
class StandardFunction:
    """A function with its attributes filled in, which every node that calls it so can share."""

    name: str
    body_for: Callable[[tuple[TensorType | None, ...]], SourceBody]
    """ONNX writes some bodies for the types of their inputs."""
    positions: frozenset[int]
    """Which inputs feed only shapes, indices and sizes."""

    def operand_order(self, arguments: Sequence[InputFacts]) -> list[int]:
        """The inputs that are operands of the call: first the data, and then the positions."""
        traced = (at for at, argument in enumerate(arguments) if isinstance(argument, TensorType))
        return sorted(traced, key=self.positions.__contains__)

    def run(self, binder: Binder, node: SourceNode) -> Sequence[SourceValue]:
        values = [None if x is None else tensor(x) for x in binder.read(node.inputs)]
        arguments = tuple(map(_argument, values))
        order = self.operand_order(arguments)
        operands = [Tracer(tensor(values[at])) for at in order]
        count = len(self.positions.intersection(order))
        layout = (("data", len(order) - count), ("positions", count))
        answers: list[KnownTensor] = []

        def attempt(source: Source, asking: bool) -> list[Node]:
            statics = {"function": self, "arguments": arguments, "answers": tuple(answers)}
            form = Form(_operation(self.name), layout, (*statics.items(), ("asking", asking)))
            return recorded(form, operands, source)

        def question(of_data: bool) -> Node:
            # A float that only feeds a shape stays wide, and no format is assigned to the id -1.
            return attempt(node.source if of_data else node.source._replace(id=-1), True)[0]

        while True:
            try:
                return attempt(node.source, False)
            except Needed as needed:
                answer = binder.ask(partial(question, needed.of_data), of_data=needed.of_data)
                answers.append(KnownTensor.of(answer["value"].data, answer.dtype))


def _argument(value: Node | None) -> InputFacts:
    if value is None:
        return None
    if is_size_tensor(value) and not isinstance(value.dtype, Format) and value.size <= FOLD_LIMIT:
        return KnownTensor.of(evaluated(value)["value"].data, value.dtype)
    return value.type


@lru_cache(maxsize=256)
def _operation(name: str) -> Operation[tuple[Tracer, ...]]:
    return Operation(_expand, name=name)


def _expand(
    data: Sequence[Tracer],
    positions: Sequence[Indices],
    function: StandardFunction,
    arguments: tuple[InputFacts, ...],
    answers: tuple[KnownTensor, ...],
    asking: bool,
) -> tuple[Tracer, ...]:
    """The function's results, or if `asking`, the first value that it needs and has not got."""
    operands = dict(zip(function.operand_order(arguments), (*data, *positions), strict=True))
    remaining = iter(answers)
    try:
        # As it is written, the body says which types the results have.
        written, has_halves = _run(function, _inputs(operands, arguments, False), remaining, False)
        if not has_halves:
            return tuple(written)
        results, _ = _run(function, _inputs(operands, arguments, True), remaining, True)
    except Needed as needed:
        if asking:
            return (Tracer(needed.nodes[0]),)
        raise
    declared = {at: argument.dtype for at, argument in enumerate(arguments) if argument}
    if any(operand.dtype != declared[at] for at, operand in operands.items()):
        return tuple(results)  # `narrow` traced this again, and rounds to its own format.
    return tuple(convert(x, like.dtype) for x, like in zip(results, written, strict=True))


def _inputs(
    operands: Mapping[int, Tracer], arguments: tuple[InputFacts, ...], widened: bool
) -> list[Node | None]:
    """`narrow` may have changed the operands' formats, which the body knows nothing of."""

    def working(dtype: DType) -> DType:
        return wide(dtype) if widened and is_half(dtype) else dtype

    def value(at: int, argument: InputFacts) -> Node | None:
        if isinstance(argument, TensorType):
            return convert(operands[at], working(argument.dtype)).node
        return argument.as_constant() if argument else None

    return [value(at, argument) for at, argument in enumerate(arguments)]


def _run(
    function: StandardFunction,
    inputs: list[Node | None],
    answers: Iterator[KnownTensor],
    widened: bool,
) -> tuple[list[Tracer], bool]:
    """The body's results, and whether it would be more precise if it were widened."""
    body = function.body_for(tuple(x.type if x else None for x in inputs))
    binder = Binder({}, wide=widened)
    binder.enter(body, inputs)
    while binder.pending:
        try:
            binder.run()
        except Needed as needed:
            if (answer := next(answers, None)) is None:
                raise
            binder.values = substituted(binder.values, {needed.nodes[0]: answer.as_constant()})
    has_halves = any(is_half(x.dtype) for x in tensors_in(binder.values.values()))
    results = [Tracer(tensor(value)) for value in binder.read(body.outputs)]
    return results, has_halves and not body.reads_bits
