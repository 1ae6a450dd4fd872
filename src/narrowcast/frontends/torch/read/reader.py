"""Walk a captured graph, and record each ATen call as a source operation.

A module that was captured in a narrow type becomes a graph in float32, in which each source says
whether PyTorch would have rounded there. So one capture serves any format, and a trial can keep any
operation wide. A type that the module has of its own stays what it is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from narrowcast.errors import Error, UnsupportedError
from narrowcast.formats import BOOL, FLOAT32, DType, promote
from narrowcast.frontends.torch.capture.export import DEPENDS_ON_VALUES
from narrowcast.frontends.torch.capture.places import Place, place_of
from narrowcast.frontends.torch.operators.registry import OPERATORS, AtenOperator
from narrowcast.frontends.torch.read.arguments import draws, name_of, named, operator_for
from narrowcast.frontends.torch.read.calls import Call, Slot, mapped, spelled
from narrowcast.frontends.torch.read.decompositions import decomposed, unsupported
from narrowcast.frontends.torch.read.memory import Contents, Held, Viewpoint
from narrowcast.frontends.torch.read.sources import Sources
from narrowcast.frontends.torch.tensors import our_type
from narrowcast.ir import Node, Source, Trait
from narrowcast.ir.graph import Typing
from narrowcast.ops import control
from narrowcast.ops.core import convert, primitive, reshaped
from narrowcast.trace import Indices, Tracer, lift

_ON_SIZES = {torch.sym_max: max, torch.sym_min: min, torch.sym_float: float, torch.sym_int: int}
_REGIONS = {
    "wrap_with_set_grad_enabled": 1,
    "wrap_with_autocast": 4,
    "tag_activation_checkpoint": 0,
}
"""The position of each one's graph, which its operands follow. The nodes know the rest."""
_STREAMS_APART = 0x9E3779B97F4A7C15


class Reader:
    def __init__(
        self, carrier: torch.dtype | None, seed: Tracer | None, *, has_gradient: bool = True
    ) -> None:
        """Without `has_gradient`, nothing is detached, so that a search can follow every path."""
        self._carrier, self._seed, self._has_gradient = carrier, seed, has_gradient
        self._streams, self._place = itertools.count(), Place()
        self.sources = Sources()
        self.halves: set[Node] = set()
        """The values that are of the carrier's type."""

    def held(self, tracer: Tracer, dtype: torch.dtype, *, is_rounded: bool = False) -> Held:
        tracer = convert(tracer, self._type(dtype))
        self.halves.update([tracer.node] * (dtype == self._carrier))
        return Held(Contents(tracer, is_rounded), dtype)

    def run(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values: dict[torch.fx.Node, Any] = {}
        given, outside = iter(inputs), self._place
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                break
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = self._attribute(getattr(module, node.target))
            else:
                self._place = place_of(node) or self._place
                values[node] = self._located(node, args, dict(kwargs))
        self._place = outside
        return tree_leaves(args[0])

    def rounded(self, value: Held, typing: Typing = "narrow") -> Tracer:
        """As it would lie in memory."""
        tracer, is_rounded = value.contents
        if is_rounded or value.dtype != self._carrier:
            return tracer
        return self._cast(tracer, value.dtype, "to", typing).contents.tracer

    def limit(self, tracer: Tracer, first_reader: torch.fx.Node) -> Held:
        """A constant that holds the limits of float32, where the capture had the carrier's."""
        self._place = place_of(first_reader) or Place()
        return self._cast(tracer, self._carrier, "finfo", "clamped")

    def _type(self, dtype: torch.dtype) -> DType:
        return FLOAT32 if dtype == self._carrier else our_type(dtype)

    def _attribute(self, value: Any) -> Any:
        return self.held(lift(value), value.dtype) if isinstance(value, torch.Tensor) else value

    def _located(self, node: torch.fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._node(node, args, kwargs)
        except Error as error:
            if str(self._place) not in str(error):
                error.args = (f"{getattr(node.target, '__name__', '')} at {self._place}: {error}",)
            raise

    def _node(self, node: torch.fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        target, declared = node.target, node.meta.get("val")
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._region(target, args, declared)
        if not isinstance(target, torch._ops.OpOverload):  # It picks a result, or works on sizes.
            return _ON_SIZES.get(target, target)(*args, **kwargs)
        if not (
            node.users or target._schema.is_mutable or draws(target, {}) or "norm" in str(target)
        ):
            return None
        if name_of(target) in ("sym_size", "sym_numel"):
            return args[0].shape[args[1]] if args[1:] else math.prod(args[0].shape)
        leaves = tree_leaves(declared)
        if has_free_unbacked_symbols(declared):
            raise UnsupportedError(DEPENDS_ON_VALUES)
        if not all(isinstance(x, torch.Tensor) for x in leaves) or not leaves:
            raise unsupported(target)
        values, written = named(target, args, kwargs)
        outs = [values.pop(x.name) for x in target._schema.arguments if x.is_out]
        first = (
            node.args[0].meta.get("val")
            if isinstance(node.args and node.args[0], torch.fx.Node)
            else None
        )
        is_view = isinstance(first, torch.Tensor) and torch._C._is_alias_of(leaves[0], first)
        results = self._call(target, values, [x.dtype for x in leaves], is_view and not written)
        if torch.Tag.inplace_view in target.tags and name_of(target) != "detach":
            return results[0]
        for old, new in zip(outs or [values[name] for name in written], results, strict=False):
            old.write(new.contents)
        return tree_unflatten(
            outs or [values[name] for name in written] or results, tree_flatten(declared)[1]
        )

    def _region(self, target: Any, args: Any, declared: Any) -> list[Held]:
        name = target.name()
        if name in _REGIONS:
            return self.run(args[_REGIONS[name]], args[_REGIONS[name] + 1 :])
        if name != "cond":
            raise unsupported(target)
        flag, if_true, if_false, operands = args
        if not isinstance(flag, Held):
            return self.run(if_true if flag else if_false, operands)

        def branch(graph: torch.fx.GraphModule) -> list[Tracer]:
            return list(map(self.rounded, self.run(graph, operands)))

        for each in operands:  # A view is taken again outside the branches.
            _ = isinstance(each, Held) and each.contents
        chosen = reshaped(convert(flag.contents.tracer, BOOL), ())
        results = control.cond(chosen, partial(branch, if_true), partial(branch, if_false))
        pairs = zip(results, tree_leaves(declared), strict=True)
        return [self.held(x, own.dtype, is_rounded=True) for x, own in pairs]

    def _call(
        self, overload: Any, values: dict[str, Any], dtypes: list[torch.dtype], is_view: bool
    ) -> list[Held]:
        name, first = name_of(overload), next(iter(values.values()), None)
        is_drawing = draws(overload, values)
        if (
            isinstance(first, Held)
            and first.dtype == dtypes[0]
            and self._changes_nothing(name, is_drawing)
        ):
            return [first.alias() if is_view else Held(first.contents, first.dtype)]
        operator, arguments = operator_for(overload, values) or _decomposition(overload, values)
        if operator.role == "cast":
            is_narrow = self._carrier in (first.dtype, dtypes[0])
            return [self._cast(first.contents.tracer, dtypes[0], name, self._typing(is_narrow))]
        if is_drawing and self._seed is not None:
            offset = lift(np.uint64(next(self._streams) * _STREAMS_APART % 2**64))
            arguments["seed"] = primitive("add", self._seed, offset)
        return self._operation(name, operator, arguments, dtypes, first if is_view else None)

    def _changes_nothing(self, name: str, is_drawing: bool) -> bool:
        is_cast = name in OPERATORS and OPERATORS[name].role == "cast"
        is_idle = (name.endswith("dropout") and name != "native_dropout" and not is_drawing) or (
            name == "detach" and not self._has_gradient
        )
        return (is_cast or is_idle) and (self._place.has_gradient or not self._has_gradient)

    def _typing(self, is_narrow: bool) -> Typing | None:
        return self._carrier and ("narrow" if is_narrow else "wide")

    def _source(self, op: str, typing: Typing | None, computes: bool, traits: Trait) -> Source:
        return self.sources.new(op, self._place, typing, computes=computes, traits=traits)

    def _is_detached(self) -> bool:
        return self._has_gradient and not self._place.has_gradient

    def _cast(self, x: Tracer, dtype: torch.dtype, name: str, typing: Typing | None) -> Held:
        slot, types = {"x": Slot(False, 0)}, (self._type(dtype),)
        call = Call(name, OPERATORS["to"], "cast", (*slot.items(),), (), types, self._is_detached())
        source = self._source(name, typing, typing != "wide", Trait.NONE)
        return self.held(call.recorded([x], [], source)[0], dtype, is_rounded=True)

    def _operation(
        self,
        name: str,
        operator: AtenOperator,
        arguments: dict[str, Any],
        dtypes: list[torch.dtype],
        base: Held | None,
    ) -> list[Held]:
        tensors = [x for x in tree_leaves(list(arguments.values())) if isinstance(x, Held)]
        work = _working_type(tensors, dtypes[0], operator)
        is_narrow = work is not None and work == self._carrier
        operands = _Operands(self, work, is_narrow)
        slots = {key: operands.placed(key, x, operator) for key, x in arguments.items()}
        role = "compute" if operands.has_numbers and base is None else operator.role
        own = promote(*(x.dtype for x in operands.data)) if operands.data else None
        types = [work if x.is_floating_point and work else x for x in dtypes]
        following = tuple(None if self._type(x) == own else self._type(x) for x in types)
        call = Call(
            name,
            operator,
            role,
            tuple(slots.items()),
            spelled(slots),
            following,
            self._is_detached(),
            tuple(operands.checked),
        )
        typing: Typing | None = "clamped" if operands.has_limit else self._typing(is_narrow)
        computes = role == "compute" and work is not None
        source = self._source(name, typing, computes, operator.traits)
        tracers = call.recorded(operands.data, operands.indices, source)
        is_rounded = role == "compute" or (bool(operands.data) and operands.are_rounded)
        updated = [arguments[key] for key in operator.updates if arguments.get(key) is not None]
        results = []
        for at, tracer in enumerate(tracers):
            wanted = (dtypes + [x.dtype for x in updated])[at]
            result = self.held(
                tracer, types[at] if at < len(types) else types[0], is_rounded=is_rounded
            )
            if result.dtype != wanted:
                result = self._cast(tracer, wanted, name, self._typing(wanted == self._carrier))
            elif base is not None:
                result = Held(result.contents, wanted, self._viewpoint(base, call, at, typing))
            results.append(result)
        for old, new in zip(updated, results[len(dtypes) :], strict=False):
            old.write(new.contents)
        return results[: len(dtypes)]

    def _viewpoint(self, base: Held, call: Call, at: int, typing: Typing | None) -> Viewpoint:
        def noted(x: Tracer) -> Tracer:
            return self.held(x, base.dtype).contents.tracer

        def source() -> Source:
            return self._source(call.name, typing, False, Trait.NONE)

        return Viewpoint(
            base,
            lambda x: noted(call.recorded([x], [], source())[at]),
            lambda x, values: noted(call.written(x, at, values, source())),
        )


class _Operands:
    """The tensors of one call, as they are gathered from its arguments."""

    def __init__(self, reader: Reader, work: torch.dtype | None, is_narrow: bool) -> None:
        self._reader, self._work, self._is_narrow = reader, work, is_narrow
        self.data: list[Tracer] = []
        self.indices: list[Tracer] = []
        self.checked: list[int] = []
        self.are_rounded, self.has_limit, self.has_numbers = True, False, False

    def placed(self, name: str, argument: Any, operator: AtenOperator) -> Any:
        """The argument, with a slot for each tensor in it."""
        signature = operator.signature
        is_index = name in signature.indices or name not in signature.parameters

        def slot(x: Any) -> Any:
            if isinstance(x, Tracer) or (
                isinstance(x, Held) and is_index and not x.dtype.is_floating_point
            ):
                self.indices.append(x.contents.tracer if isinstance(x, Held) else x)
                return Slot(True, len(self.indices) - 1)
            if isinstance(x, Held):
                return self._data(self._tensor(x))
            is_number = type(x) in (int, float) and name in signature.operands and self._work
            return self._number(x, name in operator.fills) if is_number else x

        return mapped(slot, argument)

    def _data(self, tracer: Tracer) -> Slot:
        self.data.append(tracer)
        return Slot(False, len(self.data) - 1)

    def _tensor(self, x: Held) -> Tracer:
        tracer = x.contents.tracer if self._is_narrow else self._reader.rounded(x)
        self.are_rounded &= x.contents.is_rounded and x.dtype == self._work
        is_converted = self._work is not None and x.dtype.is_floating_point
        return convert(tracer, self._reader._type(self._work)) if is_converted else tracer

    def _number(self, number: float, fills: bool) -> Any:
        """`torch.finfo` gave the carrier's limit, which stands for that of any format."""
        reader, carrier = self._reader, self._reader._carrier
        self.has_numbers |= bool(number)
        largest = torch.finfo(carrier).max if carrier else math.inf
        if abs(number) == largest < math.inf:
            limit = lift(np.float32(math.copysign(FLOAT32.max, number)))
            self.has_limit |= self._is_narrow
            if not self._is_narrow:
                limit = reader._cast(limit, carrier, "finfo", "clamped").contents.tracer
            return self._data(convert(limit, reader._type(self._work)))
        if fills and self._is_narrow and largest < abs(number) <= FLOAT32.max:
            self.checked.append(len(self.data))
            return self._data(lift(np.float32(number)))
        return number


def _working_type(
    tensors: Sequence[Held], result: torch.dtype, operator: AtenOperator
) -> torch.dtype | None:
    """The float type of a call. One that reads wider tensors than it gives is wide, and then cast.

    That is a sum in place, say, or a batch norm under autocast, whose statistics stay in float32.
    """
    floats = [x for x in tensors if x.dtype.is_floating_point]
    types = [x.dtype for x in floats if x.shape]
    if result.is_floating_point:
        types = [result] if operator.multiplies else [result, *types]
    types = types or [x.dtype for x in floats]
    return reduce(lambda a, b: a if a == b else torch.promote_types(a, b), types) if types else None


def _decomposition(overload: Any, values: dict[str, Any]) -> tuple[AtenOperator, dict[str, Any]]:
    arguments = {f"_{name}": x for name, x in values.items() if name not in ("generator", "device")}
    return _decomposing(overload), arguments


@cache
def _decomposing(overload: Any) -> AtenOperator:
    def function(dtype: DType, seed: Indices | None = None, **named: Any) -> list[Tracer]:
        arguments = {name[1:]: x for name, x in named.items()}
        if arguments.get("dtype") is not None:
            arguments["dtype"] = getattr(torch, str(dtype))
        graph, tracers = decomposed(overload, arguments)
        if any(x.target is overload for x in graph.graph.nodes):
            raise unsupported(overload)
        reader = Reader(None, seed)
        inputs = [reader.held(x, getattr(torch, str(x.dtype))) for x in tracers]
        try:
            return [x.contents.tracer for x in reader.run(graph, inputs)]
        except UnsupportedError as error:
            raise unsupported(overload) from error

    return AtenOperator(function, "move" if overload.is_view else "compute")
