"""Operations: library functions that appear in a graph as one `call` node each.

An operation is a plain function over tracers. Its parameters that are annotated with `Tracer`
are its operands, and the rest are static. Called from a user's code, it is traced into a body of
its own and gets a source id. Called from another operation, it adds to that one's body.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from narrowcast.errors import Error, TraceError, UnsupportedError
from narrowcast.formats import DType
from narrowcast.formats.rounding import decode
from narrowcast.ir import (
    Composite,
    Graph,
    Node,
    Source,
    TensorType,
    current_mode,
    make,
    math_mode,
    placeholder,
    results,
)
from narrowcast.trace.operand import Operand, implements
from narrowcast.trace.tracer import Tracer, active_trace, lift, user_line
from narrowcast.trace.values import check_fits

Role = Literal["compute", "move", "cast"]
Indices = Tracer
"""The annotation of an operand that holds positions rather than data."""

R = TypeVar("R")

_in_body = ContextVar("in_body", default=False)


class Operation(Generic[R]):
    def __init__(self, function: Callable[..., R], role: Role = "compute", name: str = "") -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.role = role
        self.name = name or function.__name__.strip("_")
        self.parameters = inspect.signature(function).parameters
        annotations = {name: str(value.annotation) for name, value in self.parameters.items()}
        self.indices = {name for name, text in annotations.items() if "Indices" in text}
        self.operands = self.indices | {n for n, text in annotations.items() if "Tracer" in text}
        self.sequences = {name for name in self.operands if "Sequence" in annotations[name]}

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        form, operands = self.bind(args, kwargs)
        traced = _in_body.get() or any(isinstance(operand, Tracer) for operand in operands)
        leader = Tracer if traced else next(x for x in operands if isinstance(x, Operand))
        result: R = leader._apply(form, operands)
        return result

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Form, list[Any]]:
        """Split a call's arguments into its operands and all the rest."""
        if len(args) > len(self.parameters):
            raise UnsupportedError(
                f"{self.name} takes {', '.join(self.parameters)}; got {len(args)} arguments"
            )
        layout: list[tuple[str, int | None]] = []
        statics: list[tuple[str, Any]] = []
        operands: list[Any] = []
        for name, value in (*zip(self.parameters, args, strict=False), *kwargs.items()):
            if name not in self.parameters:
                if not (name == "out" and value is None):
                    raise UnsupportedError(f"{self.name} does not support the argument {name!r}")
            elif name not in self.operands or value is None:
                statics.append((name, _frozen(value)))
            else:
                values = list(value) if name in self.sequences else [value]
                layout.append((name, len(values) if name in self.sequences else None))
                operands += values
        return Form(self, tuple(layout), tuple(statics)), operands


def operation(
    *numpy_functions: object, role: Role = "compute"
) -> Callable[[Callable[..., R]], Operation[R]]:
    """Make a function an operation, which also implements the given NumPy functions."""
    return lambda function: implements(*numpy_functions)(Operation(function, role))


class Form(NamedTuple):
    """A call of an operation, without its operands."""

    operation: Operation[Any]
    layout: tuple[tuple[str, int | None], ...]
    """The parameters that take operands, with the length of those that take a sequence."""
    statics: tuple[tuple[str, Any], ...]

    def evaluate(self, operands: Sequence[Tracer]) -> Any:
        remaining = iter(operands)
        arguments = {
            name: next(remaining) if count is None else [next(remaining) for _ in range(count)]
            for name, count in self.layout
        }
        return self.operation.function(**arguments, **dict(self.statics))

    def record(self, operands: Sequence[Tracer], source: Source | None = None) -> Any:
        """Add this call to the graph, and return a tracer for its result or a tuple of them."""
        all_weak = bool(operands) and all(operand.weak for operand in operands)
        if _in_body.get():
            return self.evaluate(operands)
        source = source or _new_source(self.operation.name)
        types = tuple(operand.node.type for operand in operands)
        weak = tuple(operand.weak for operand in operands)
        try:
            composite, is_tuple = _composite(self, types, weak, current_mode())
        except Error as error:
            raise type(error)(f"{source}: {error}") from None
        call = make("call", *(x.node for x in operands), composite=composite, source=source)
        if any(weak):
            _check_numbers(call, source)
        stays_weak = all_weak and composite.role == "compute"
        outputs = tuple(Tracer(node, stays_weak and not node.shape) for node in results(call))
        return outputs if is_tuple else outputs[0]


def _new_source(op: str) -> Source:
    trace = active_trace()
    if trace is None:
        raise TraceError(
            f"{op} at {user_line()}: got a traced value after its function returned. "
            "Return the value from the function instead of storing it"
        )
    return Source(next(trace.source_ids), op, user_line())


@functools.lru_cache(maxsize=2048)
def _composite(
    form: Form, types: tuple[TensorType, ...], weak: tuple[bool, ...], mode: str
) -> tuple[Composite, bool]:
    operands = [Tracer(placeholder(*type_), flag) for type_, flag in zip(types, weak, strict=True)]
    token = _in_body.set(True)
    try:
        with math_mode(mode):
            result = form.evaluate(operands)
    finally:
        _in_body.reset(token)
    outputs = result if isinstance(result, tuple) else (result,)
    body = Graph(tuple(x.node for x in operands), tuple(lift(x).node for x in outputs))

    def retrace(dtypes: tuple[DType, ...]) -> Composite:
        pairs = zip(dtypes, types, strict=True)
        retyped = tuple(TensorType(dtype, old.shape) for dtype, old in pairs)
        return _composite(form, retyped, weak, mode)[0]

    operation = form.operation
    names = [name for name, count in form.layout for _ in range(1 if count is None else count)]
    indices = frozenset(at for at, name in enumerate(names) if name in operation.indices)
    composite = Composite(operation.name, body, operation.role, weak, indices, retrace)
    return composite, isinstance(result, tuple)


def _check_numbers(call: Node, source: Source) -> None:
    """Check each Python number against the type that the call rounds it to."""
    composite: Composite = call["composite"]
    triples = zip(composite.body.inputs, call.inputs, composite.weak, strict=True)
    numbers = {inner: outer for inner, outer, weak in triples if weak}
    for node in composite.body.nodes if composite.role != "cast" else ():
        if node.op == "cast" and node.inputs[0] in numbers and "rounding" not in node.attributes:
            number = numbers[node.inputs[0]]
            if number.op == "const":
                check_fits(decode(number["value"].data, number.dtype).item(), node.dtype, source)
            elif trace := active_trace():
                trace.demands.append((number, node.dtype, source))


def _frozen(value: Any) -> Any:
    """A static argument as a hashable value."""
    if isinstance(value, np.ndarray | Operand):
        value = np.asarray(value).tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
