"""Tracers: arrays without values, which build a graph as a function computes with them."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Concatenate, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from narrowcast.errors import ArgumentError, CompilerError, Error, OperandTypeError, TraceError
from narrowcast.formats import Data, DType, kind
from narrowcast.ir import (
    Constant,
    Graph,
    Node,
    Shape,
    Source,
    ancestors,
    make,
    placeholder,
    replay,
    rewrite,
    with_subgraphs,
)
from narrowcast.ir.sizes import examples, fix_all
from narrowcast.trace.context import in_body, is_ours, locate, refusals_surfaced, user_line
from narrowcast.trace.disguise import Disguised
from narrowcast.trace.operand import Operand, dispatch
from narrowcast.trace.regions import Region, unless_row_major
from narrowcast.trace.values import is_number, is_scalar, stored

_scope: ContextVar[object] = ContextVar("scope", default=None)
"""Stands for the innermost function that `trace_nested` is tracing, if there is one."""


class View(NamedTuple):
    """The part of another tracer whose memory a tracer shares."""

    owner: Tracer
    region: Region
    indices: tuple[Node, ...]
    """The traced index on each of the region's `traced_axes`."""


class _TracerHooks:
    """What tracing needs from the library, which lies above it and sets these as it is imported."""

    read_view: Callable[[Tracer, Sequence[Tracer], Region], Tracer]
    write_view: Callable[[Tracer, Sequence[Tracer], Tracer, Region], Tracer]
    """Both are in `ops.moving.view_access`."""
    python_operator: Callable[Concatenate[Callable[..., Any], ...], Any]
    fitting: Callable[[Tracer, Any, Source | None], Tracer]
    """Both are in `ops.numpy.python_numbers`."""
    to_bits: Callable[[Tracer], Tracer]
    """In `ops.casts`."""


tracer_hooks = _TracerHooks()


class Tracer(Operand, metaclass=Disguised):
    """Stands for an array while a function is traced.

    Nodes never change, so a write gives the tracer a new node. A view writes through to its owner,
    and reads from it again once the owner's node is no longer the one that it last saw.
    """

    __slots__ = (
        "_from_numpy",
        "_may_share",
        "_node",
        "_origin",
        "_scope",
        "_seen",
        "_strides",
        "_view",
        "weak",
    )

    def __init__(self, node: Node, weak: bool = False) -> None:
        self._node = self._seen = node
        self.weak = weak
        self._from_numpy = False
        """Whether a NumPy function made it from Python's numbers. Only a float is then weak."""
        self._scalar = not node.shape
        self._scope = _scope.get()
        self._view: View | None = None
        self._may_share = False
        """Whether a view was asked of it, or it of another, so that its layout may matter."""
        self._origin: View | None = None
        """For an argument, the caller's memory that it is a copy of."""
        self._strides: tuple[int, ...] | None = None
        """Those that it would have in NumPy, unless they are row-major."""

    @property
    def node(self) -> Node:
        """The present value."""
        if self._view is None or self._view.owner.node is self._seen:
            return self._node
        owner, region, indices = self._view
        node = tracer_hooks.read_view(owner, list(map(Tracer, indices)), region).node
        if self._scope is _scope.get():  # A node of an inner graph must not outlive that graph.
            self._node, self._seen = node, owner.node
        return node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @staticmethod
    def _operate(function: Any, /, *operands: Any) -> Any:
        if in_body.get() or not all(map(_is_pythons, operands)):
            return dispatch(function, *operands)
        if not all(map(_is_python_number, operands)):
            return NotImplemented  # `[0] * n` repeats the list, and `n == [1]` is False.
        try:
            return tracer_hooks.python_operator(function, *operands)
        except Error as error:
            locate(error, function.__name__)
            raise

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is None and self.weak:
            return tracer_hooks.python_operator(round, self)
        function = round if _is_python_number(self) else np.round
        return dispatch(function, self, 0 if ndigits is None else operator.index(ndigits))

    def to_bits(self) -> Tracer:
        return tracer_hooks.to_bits(self)

    def _like(self, node: Node) -> Tracer:
        """A tracer of `node`, which has this one's type, that behaves as this one does."""
        other = Tracer(node, self.weak)
        other._from_numpy, other._scalar = self._from_numpy, self._scalar
        other._strides = self._strides
        return other

    def _memory(self) -> View:
        return self._view or View(self, Region.whole(examples(self.shape)), ())

    def _layout(self) -> Region:
        """Where its elements would lie in NumPy, which decides between a view and a copy."""
        shape = examples(self.shape)
        return Region(shape, self._strides) if self._strides else Region.whole(shape)

    def _share(self, view: View, layout: Region) -> None:
        """Become a view. The present value must be that of its elements."""
        self._view, self._seen, self._scalar = view, view.owner.node, False
        view.owner._may_share = True
        self._strides = unless_row_major(layout.shape, layout.strides)

    def _write(self, value: Tracer) -> None:
        """Replace every element, by a value of the same type and shape."""
        owner, region, indices = self._memory()
        if in_body.get():
            raise CompilerError("an operation wrote to an array; its body must be pure")
        if not region.writable:
            raise ArgumentError(
                "expected an array to write to; got a read-only view. Copy it first"
            )
        if owner._may_share:  # Regions are those of the example, and only a write can show them.
            fix_all()
        node = value.node
        if owner is not self:
            owner._write(tracer_hooks.write_view(owner, list(map(Tracer, indices)), value, region))
            self._seen = owner._node
        elif self._scope is not _scope.get():
            raise TraceError(
                "cannot write to an array from outside the function being traced. "
                "Write to a copy and return it, or pass the array as an argument"
            )
        self._node = node

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """To `isinstance` in a user's code, it is of the type that it stands for."""
        return Tracer if is_ours(sys._getframe(1)) else self._plain_type()

    def _plain_type(self) -> Any:
        if _is_python_number(self):
            return {"b": bool, "f": float}.get(kind(self.dtype), int)
        return self.dtype.type if self._scalar else np.ndarray

    def __repr__(self) -> str:
        return f"Tracer({self._node.type})"

    def _refuse(self, use: str, remedy: str) -> NoReturn:
        if _trace.get() is None and not in_body.get():
            remedy = "Its function has returned; return the value from it instead of storing it"
        elif self.weak:
            remedy += ". Python numbers are traced, unless named in static_argnames"
        raise TraceError(
            f"{user_line()}: {use} needs a concrete value; got a traced {self._node.type}. {remedy}"
        )

    def __bool__(self) -> bool:
        self._refuse("a branch", "Use np.where or nc.cond for `if`, and nc.while_loop for `while`")

    def __index__(self) -> int:
        remedy = "Write x[i + np.arange(n)] for x[i : i + n], and nc.fori_loop for range(n)"
        self._refuse("a size, axis, slice bound or list index", remedy)

    def __int__(self) -> int:
        self._refuse("a Python integer", "Write x.astype(np.int64)")

    def __float__(self) -> float:
        remedy = "Use NumPy's functions, not the math module's, and assign to np.zeros_like(x)"
        self._refuse("a Python float", remedy)

    def __trunc__(self) -> int:
        self._refuse("a Python integer", "Write np.trunc(x)")

    def __hash__(self) -> int:
        if not self._scalar:
            raise OperandTypeError(f"{user_line()}: expected a hashable key; got an array")
        self._refuse("a key of a dict or a set", "Write nc.asarray(values)[i], or np.where")

    def __str__(self) -> str:
        return self._text(sys._getframe(1))

    def __format__(self, spec: str) -> str:
        if spec:
            self._refuse("formatting", "Return it, and print it then")
        return self._text(sys._getframe(1))

    def _text(self, caller: FrameType) -> str:
        """The text of a number may become a name, as in `f"layer{n}"`. An array's is only shown."""
        may_name = _is_python_number(self) or (self._scalar and kind(self.dtype) != "f")
        if may_name and not is_ours(caller):
            self._refuse("the text of a number", "Return it, or print repr(x) to see its type")
        return repr(self)

    def item(self, *index: Any) -> NoReturn:
        self._refuse("item()", "Compute with the array of rank 0 itself")

    def tolist(self) -> NoReturn:
        self._refuse("tolist()", "Write list(x) for a list of traced rows")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        remedy = (
            "Write np.stack([a, b]) for np.array([a, b]), nc.asarray(a) for np.asarray(a), and "
            "nc.asarray(table)[i] for table[i]. Make an array to assign to with np.zeros_like(a) "
            "or np.zeros(shape, like=a)"
        )
        self._refuse("a NumPy array", remedy)


def _is_python_number(value: object) -> bool:
    if isinstance(value, Tracer):
        return value.weak and not value._from_numpy
    return is_number(value) and not isinstance(value, np.generic)


def _is_pythons(value: object) -> bool:
    return _is_python_number(value) or isinstance(value, list | tuple | str)


@dataclass
class Trace:
    """The state that lasts while one whole program is traced."""

    source_ids: Iterator[int] = field(default_factory=itertools.count)
    copies: dict[int, Node] = field(default_factory=dict)
    """The constant made from each closed-over array, by its `id`, so that it is copied once."""
    inputs: dict[Node, int] = field(default_factory=dict)
    """The position of each of the program's arguments."""
    demands: list[tuple[int, DType, Source]] = field(default_factory=list)
    """The types that arguments which are Python numbers are given. Each call checks them."""
    written: set[int] = field(default_factory=set)
    """The arguments whose copies are written to."""
    evaluated: set[Constant] = field(default_factory=set)
    """The constants of the programs that were compiled meanwhile, to find a model's shapes."""


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
active_trace = _trace.get
_shared_copies: WeakValueDictionary[object, Constant] = WeakValueDictionary()


@contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace()
    token = _trace.set(trace)
    try:
        with refusals_surfaced():
            yield trace
    finally:
        _trace.reset(token)


@contextmanager
def _new_scope() -> Iterator[None]:
    token = _scope.set(object())
    try:
        yield
    finally:
        _scope.reset(token)


def lift(value: Any, copies: dict[int, Node] | None = None) -> Tracer:
    """A tracer of what `value` holds now, which shares no memory. Data becomes a constant.

    That is kept in `copies`, which are by default the trace's, so that an array is copied once.
    """
    if isinstance(value, Tracer):
        return value._like(value.node)
    if hasattr(type(value), "_lifted"):
        return value._lifted()  # type: ignore[no-any-return]
    data, dtype, weak = stored(value)
    is_shared = copies is None and not data.flags.writeable and data.size > 1
    if copies is None:
        copies = trace.copies if data.size > 1 and (trace := _trace.get()) else {}
    known = copies.get(id(value))
    if known is None or known.dtype != dtype or not np.array_equal(known["value"].data, data):
        copy = _shared_copy(data) if is_shared else Constant(np.array(data, order="C"))
        known = copies[id(value)] = make("const", value=copy, dtype=dtype)
    return tracer_like(known, data, weak)


def _shared_copy(data: Data) -> Constant:
    """Every program takes the same copy of a read-only array, so that it is packed once."""
    key = data.ctypes.data, data.dtype, data.shape, data.strides
    known = _shared_copies.get(key)
    if known is None or not np.array_equal(known.data, data):
        known = _shared_copies[key] = Constant(np.array(data, order="C"))
    return known


def tracer_like(node: Node, data: Data, weak: bool) -> Tracer:
    """A tracer of `node` that is laid out as `data` is."""
    tracer = Tracer(node, weak)
    if data.shape:
        strides = tuple(stride // data.itemsize for stride in data.strides)
        tracer._strides = unless_row_major(data.shape, strides)
    return tracer


def copy_of(value: Any, node: Node | None = None) -> Tracer:
    """`value` as a function's own argument. `node` takes the place of its present value."""
    if not isinstance(value, Tracer):
        copy = lift(value)
        copy._scalar = is_scalar(value)
        return copy
    copy = value._like(node or value.node)
    copy._origin = value._memory()
    return copy


def trace_nested(
    function: Callable[..., Sequence[Tracer]], like: Sequence[Tracer]
) -> tuple[Graph, list[Node]]:
    """Trace `function` into a graph of its own, on arguments of the same types as `like`.

    Also returns the outer nodes that it closed over. They are further inputs of the graph. It
    may write to its arguments, which are copies, but not to the tracers that it closes over.
    """
    boundary = placeholder(np.dtype(bool), ()).serial
    parameters = [placeholder(value.dtype, value.shape) for value in like]
    with _new_scope():
        arguments = [copy_of(x, node) for node, x in zip(parameters, like, strict=True)]
        outputs = [output.node for output in function(*arguments)]

    def is_outer(node: Node) -> bool:
        return node.serial < boundary and node.op != "const"

    nodes = ancestors(outputs, stop=is_outer)
    captured = {node: placeholder(node.dtype, node.shape) for node in nodes if is_outer(node)}
    inner = dict(captured)
    for node in nodes:
        if node not in captured:
            inner[node] = node.with_inputs([inner[operand] for operand in node.inputs])
    inputs = (*parameters, *captured.values())
    return Graph(inputs, tuple(inner[output] for output in outputs)), list(captured)


def splice(graph: Graph, arguments: Sequence[Node]) -> list[Tracer]:
    """Add `graph` to the program being traced. Its source operations get new ids there."""
    trace = _trace.get() or Trace()

    def renumbered(node: Node, inputs: list[Node]) -> Node:
        if node.op == "call" and node.source:
            return node.with_inputs(inputs, node.source._replace(id=next(trace.source_ids)))
        return with_subgraphs(node, inputs, lambda inner: rewrite(inner, renumbered))

    return [Tracer(output) for output in replay(graph, arguments, renumbered)]
