"""Operations: library functions that appear in a graph as one `call` node each.

An operation is a plain function over tracers. Its parameters that are annotated with `Tracer`
are its operands, and the rest are static. Called from a user's code, it is traced into a body of
its own and gets a source id. Called from another operation, it adds to that one's body, as a
call of its own only if it has its own derivative.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    TypeVar,
    cast,
    get_args,
    get_origin,
)
from weakref import WeakSet

import numpy as np

from narrowcast.errors import Error, OperandTypeError, TraceError, UnsupportedError
from narrowcast.formats import Data, DType, kind
from narrowcast.formats.rounding import decode
from narrowcast.ir import (
    Composite,
    Graph,
    Node,
    Shape,
    Source,
    TensorType,
    Trait,
    current_mode,
    make,
    math_mode,
    placeholder,
    results,
)
from narrowcast.ir.sizes import scoped_cache
from narrowcast.support.float_mode import default_mode
from narrowcast.trace.context import in_body, user_line
from narrowcast.trace.layouts import result_strides
from narrowcast.trace.operand import Operand, implements, registrar
from narrowcast.trace.tracer import Tracer, active_trace, lift, tracer_hooks
from narrowcast.trace.values import check_fits

Role = Literal["compute", "move", "cast"]
_POSITIONS = object()
Indices = Annotated[Tracer, _POSITIONS]
"""The annotation of an operand that holds positions rather than data."""

R = TypeVar("R")
Entrance = Callable[["Form", Sequence[Tracer]], Any]

_ENTRANCES: dict[object, Entrance] = {}
_as_written: WeakSet[Graph] = WeakSet()
"""The bodies that are just what a user's call traces to."""

_ONLY_FOR_VALUES = ("dtype", "accumulate", "ddof", "correction", "n")
"""The arguments that have no bearing on how a result is laid out."""


class Operation(Generic[R]):
    def __init__(
        self,
        function: Callable[..., R],
        role: Role = "compute",
        name: str = "",
        *,
        in_numpy: Callable[..., Any] | None = None,
        reorders: bool = False,
        own_derivative: bool = False,
        traits: Trait = Trait.NONE,
    ) -> None:
        functools.update_wrapper(self, function)
        self.in_numpy = in_numpy
        """The same call on NumPy's arrays, which shows how its result is laid out."""
        self.reorders = reorders
        """Whether NumPy's result may be out of row-major order although no operand is."""
        self.function = function
        self.role, self.traits = role, traits
        self.name = name or function.__name__.strip("_")
        self.own_derivative = own_derivative
        """Whether differentiating the body would be wrong. `autodiff.rules` then has its rule."""

    # The signature is read at the first use, so that importing the library reads none.
    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function, eval_str=True).parameters

    @functools.cached_property
    def positional(self) -> list[str]:
        return [name for name, x in self.parameters.items() if x.kind != x.KEYWORD_ONLY]

    def annotated_with(self, part: object) -> set[str]:
        return {name for name, x in self.parameters.items() if _mentions(x.annotation, part)}

    @functools.cached_property
    def operands(self) -> set[str]:
        return self.annotated_with(Tracer)

    @functools.cached_property
    def indices(self) -> set[str]:
        return self.annotated_with(_POSITIONS)

    @functools.cached_property
    def sequences(self) -> set[str]:
        return self.operands & self.annotated_with(Sequence)

    @functools.cached_property
    def _plain_forms(self) -> dict[int, Form]:
        """The forms of the usual calls, which pass only operands, by their number."""
        single = itertools.takewhile((self.operands - self.sequences).__contains__, self.positional)
        layout = tuple((name, None) for name in single)
        return {at + 1: Form(self, layout[: at + 1], ()) for at in range(len(layout))}

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        form, operands = self.bind(args, kwargs)
        leader = None
        for operand in operands:
            if type(operand) is Tracer:
                break
        else:
            for value in () if in_body.get() else (*operands, *args, *kwargs.values()):
                if isinstance(value, Operand):
                    leader = value
                    break
        result: R = form.apply(leader, operands)
        return result

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Form, list[Any]]:
        """Split a call's arguments into its operands and all the rest."""
        if not kwargs and (form := self._plain_forms.get(len(args))):
            operands = [x for x in args if x is not None]
            if len(operands) == len(args):
                return form, operands
        if len(args) > len(self.positional):
            raise UnsupportedError(
                f"{self.name} takes {', '.join(self.positional)} by position, and the rest by "
                f"name; got {len(args)} positional arguments"
            )
        layout: list[tuple[str, int | None]] = []
        statics: list[tuple[str, Any]] = []
        operands = []
        given = dict(zip(self.positional, args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs):
            raise OperandTypeError(f"{self.name} got an argument by position and again by name")
        if kwargs:  # Operands are always in the order of the parameters.
            given = {name: given[name] for name in self.parameters if name in given} | given
        for name, value in given.items():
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


def _mentions(annotation: object, part: object) -> bool:
    if annotation is part or get_origin(annotation) is part:
        return True
    return any(_mentions(argument, part) for argument in get_args(annotation))


def operation(
    *numpy_functions: Any,
    role: Role = "compute",
    reorders: bool = False,
    own_derivative: bool = False,
    traits: Trait = Trait.NONE,
) -> Callable[[Callable[..., R]], Operation[R]]:
    """Make a function an operation, which also implements the given NumPy functions."""
    in_numpy = next(filter(callable, numpy_functions), None)
    return lambda function: implements(*numpy_functions)(
        Operation(
            function,
            role,
            in_numpy=in_numpy,
            reorders=reorders,
            own_derivative=own_derivative,
            traits=traits,
        )
    )


def traits_of(function: object) -> Trait:
    """For an operation that only spells a library function differently."""
    return function.traits if isinstance(function, Operation) else Trait.NONE


def entrance_of(*operations: Operation[Any]) -> Callable[[Entrance], Entrance]:
    """Register what a user's call of these operations does, in place of `form.evaluate(operands)`.

    It holds the rules for the operands that users mix. The library's own calls do not pass it.
    """
    return registrar(_ENTRANCES, operations)


class Eager(Protocol):
    """Every `Operand` but a tracer has values, and so runs a call at once."""

    def _apply(self, form: Form, operands: list[Any]) -> Any: ...


class Form(NamedTuple):
    """A call of an operation, without its operands."""

    operation: Operation[Any]
    layout: tuple[tuple[str, int | None], ...]
    """The parameters that take operands, with the length of those that take a sequence."""
    statics: tuple[tuple[str, Any], ...]

    @property
    def indices(self) -> frozenset[int]:
        """Which operands are indices rather than data."""
        names = [name for name, count in self.layout for _ in range(1 if count is None else count)]
        return frozenset(at for at, name in enumerate(names) if name in self.operation.indices)

    def arguments(self, operands: Sequence[Any]) -> dict[str, Any]:
        remaining = iter(operands)
        arguments = {
            name: next(remaining) if count is None else [next(remaining) for _ in range(count)]
            for name, count in self.layout
        }
        return arguments | dict(self.statics)

    def evaluate(self, operands: Sequence[Tracer]) -> Any:
        return self.operation.function(**self.arguments(operands))

    def in_numpy(self, arrays: Sequence[Data]) -> Any:
        """NumPy's result, or None. It has other names for the leading operands, or none."""
        operation, arguments = self.operation, self.arguments(arrays)
        named = {name: x for name, x in arguments.items() if name not in _ONLY_FOR_VALUES}
        leading = []
        for name in operation.positional:
            if name not in named or name not in operation.operands:
                break
            leading.append(named.pop(name))
        return operation.in_numpy and operation.in_numpy(*leading, **named)

    def apply(self, leader: Operand | None, operands: list[Any]) -> Any:
        """Run this call if `leader` has values, and otherwise record it."""
        if leader is None or type(leader) is Tracer:
            return self.record([lift(operand) for operand in operands])
        return cast("Eager", leader)._apply(self, operands)

    def record(self, operands: Sequence[Tracer], source: Source | None = None) -> Any:
        """Add this call to the graph, and return a tracer for its result or a tuple of them."""
        if in_body.get() and not self.operation.own_derivative:
            return self.evaluate(operands)
        source = (
            None
            if in_body.get()
            else source or new_source(self.operation.name, self.operation.traits)
        )
        types = tuple(operand.node.type for operand in operands)
        on_numbers = bool(source and operands) and self.operation.role == "compute"
        on_numbers = on_numbers and all(x.weak or x._from_numpy for x in operands)
        weak = tuple(on_numbers or operand.weak for operand in operands)
        try:
            composite, is_tuple = _composite(self, types, weak, current_mode(), bool(source))
        except Error as error:
            raise (type(error)(f"{source}: {error}") if source else error) from None
        nodes = [operand.node for operand in operands]
        for position, dtype in rounded_numbers(composite) if source and not on_numbers else ():
            nodes[position] = _checked(nodes[position], dtype, source)
        call = make("call", *nodes, composite=composite, source=source)
        outputs = tuple(map(_numpy_number if on_numbers else Tracer, results(call)))
        if source and (self.operation.reorders or any(x._strides is not None for x in operands)):
            moves = self.operation.role == "move"
            for output in outputs:
                output._strides = result_strides(self, operands, output.shape, moves=moves)
        return outputs if is_tuple else outputs[0]


def _numpy_number(node: Node) -> Tracer:
    number = Tracer(node, weak=not node.shape and kind(node.dtype) == "f")
    number._from_numpy = not node.shape
    return number


def new_source(op: str, traits: Trait = Trait.NONE) -> Source:
    trace = active_trace()
    if trace is None:
        raise TraceError(
            f"{op} at {user_line()}: got a traced value after its function returned. "
            "Return the value from the function instead of storing it"
        )
    return Source(next(trace.source_ids), op, user_line(), traits=traits)


@contextmanager
def inside_body() -> Iterator[None]:
    token = in_body.set(True)
    try:
        yield
    finally:
        in_body.reset(token)


@scoped_cache(2048)
def _composite(
    form: Form, types: tuple[TensorType, ...], weak: tuple[bool, ...], mode: str, is_source: bool
) -> tuple[Composite, bool]:
    operands = [Tracer(placeholder(*type_), flag) for type_, flag in zip(types, weak, strict=True)]
    evaluate = _ENTRANCES.get(form.operation, Form.evaluate) if is_source else Form.evaluate
    with inside_body(), math_mode(mode):
        result = evaluate(form, operands)
    outputs = result if isinstance(result, tuple) else (result,)
    body = Graph(tuple(x.node for x in operands), tuple(lift(x).node for x in outputs))

    if is_source:
        _as_written.add(body)

    def retrace(dtypes: tuple[DType, ...]) -> Composite:
        pairs = zip(dtypes, types, strict=True)
        retyped = tuple(TensorType(dtype, old.shape) for dtype, old in pairs)
        return _composite(form, retyped, weak, mode, is_source)[0]

    operation = form.operation
    composite = Composite(
        operation.name, body, operation.role, weak, form.indices, retrace, form, operation.traits
    )
    return composite, isinstance(result, tuple)


def resized(call: Node, shapes: Sequence[Shape]) -> Node:
    """A user's call of an operation, traced anew for other shapes. Python's numbers are kept."""
    old: Composite = call["composite"]
    operands = [
        x if weak and x.op == "const" else placeholder(x.dtype, shape)
        for x, weak, shape in zip(call.inputs, old.weak, shapes, strict=True)
    ]
    composite, _ = _composite(old.form, tuple(x.type for x in operands), old.weak, call.mode, True)
    with math_mode(call.mode):
        return make("call", *operands, composite=composite, source=call.source)


def can_be_resized(node: Node) -> bool:
    """Whether it is such a call, whose body nothing has rewritten."""
    if node.op != "call" or not (node.source and node["composite"].form):
        return False
    composite: Composite = node["composite"]
    return composite.body in _as_written


def rounded_numbers(composite: Composite) -> list[tuple[int, DType]]:
    """The position of each Python number that an operation converts, and the type that it gets."""
    if composite.role == "cast" or not any(composite.weak):
        return []
    numbers = {x: at for at, x in enumerate(composite.body.inputs) if composite.weak[at]}
    casts = (x for x in composite.body.nodes if x.op == "cast" and "rounding" not in x.attributes)
    return [(numbers[x.inputs[0]], x.dtype) for x in casts if x.inputs[0] in numbers]


def _checked(number: Node, dtype: DType, source: Source | None) -> Node:
    """A Python number, checked against `dtype` as soon as its value is known."""
    trace = active_trace()
    if number.op == "const":
        check_fits(decode(number["value"].data, number.dtype).item(), dtype, source)
    elif trace and source and number in trace.inputs:
        trace.demands.append((trace.inputs[number], dtype, source))
    elif kind(number.dtype) in "iu" and kind(dtype) in "iu":
        with inside_body():
            fitted = tracer_hooks.fitting(Tracer(number), dtype, source)
        return make("cast", fitted.node, dtype=number.dtype)
    return number


def _frozen(value: Any) -> Any:
    """A static argument as a hashable value."""
    if isinstance(value, np.ndarray | Operand):
        with default_mode():
            value = np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if not isinstance(value, Hashable):
        raise OperandTypeError(f"expected a number, a name or a sequence; got {value!r}")
    return value
