"""Walk a captured graph: its calls, its writes, its regions and its arithmetic on sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from narrowcast.errors import Error, UnsupportedError
from narrowcast.formats import BOOL, DType
from narrowcast.frontends.torch.capture.export import DEPENDS_ON_VALUES
from narrowcast.frontends.torch.capture.places import place_of
from narrowcast.frontends.torch.operators.registry import AtenOperator
from narrowcast.frontends.torch.read import schemas
from narrowcast.frontends.torch.read.decompositions import decomposed, unsupported
from narrowcast.frontends.torch.read.memory import Held
from narrowcast.frontends.torch.read.recorder import Recorder
from narrowcast.frontends.torch.tensors import their_type
from narrowcast.ops import control
from narrowcast.ops.core import convert, primitive, reshaped
from narrowcast.trace import Indices, Tracer, lift

_ON_SIZES: dict[Any, Callable[..., Any]] = {
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_float: float,
    torch.sym_int: int,
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: math.prod(x.shape),
}
_REGIONS = {
    "wrap_with_set_grad_enabled": 1,
    "wrap_with_autocast": 4,
    "tag_activation_checkpoint": 0,
}
"""The position of each one's graph, which its operands follow. The nodes know the rest."""
_STREAMS_APART = 0x9E3779B97F4A7C15


class Reader:
    def __init__(self, recorder: Recorder, seed: Tracer | None) -> None:
        self._recorder, self._seed, self._streams = recorder, seed, itertools.count()

    def run(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[Held]:
        values: dict[torch.fx.Node, Any] = {}
        recorder, given = self._recorder, iter(inputs)
        outside = recorder.place
        for node in _needed(module.graph):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                x = getattr(module, node.target)
                values[node] = recorder.held(lift(x), x.dtype) if torch.is_tensor(x) else x
            elif node.op != "output":
                recorder.place = place_of(node) or recorder.place
                values[node] = self._located(node, args, dict(kwargs))
        recorder.place = outside
        return list(tree_leaves(args))

    def _located(self, node: torch.fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        target = node.target
        try:
            if isinstance(target, torch._ops.HigherOrderOperator):
                return self._region(target, args, node.meta.get("val"))
            if target in _ON_SIZES or not isinstance(target, torch._ops.OpOverload):
                return _ON_SIZES.get(target, target)(*args, **kwargs)
            return self._aten(node, args, kwargs)
        except Error as error:
            if (place := str(self._recorder.place)) not in str(error):
                error.args = (f"{target.__name__.partition('.')[0]} at {place}: {error}",)
            raise

    def _aten(self, node: torch.fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        overload, (declared, nesting) = node.target, tree_flatten(node.meta.get("val"))
        if has_free_unbacked_symbols(declared):
            raise UnsupportedError(DEPENDS_ON_VALUES)
        if not (declared and all(map(torch.is_tensor, declared))):
            raise unsupported(overload)
        values, written = schemas.named(overload, args, kwargs)
        first = node.all_input_nodes[0].meta.get("val") if node.all_input_nodes else None
        is_view = torch.is_tensor(first) and torch._C._is_alias_of(declared[0], first)
        changes_shape = torch.Tag.inplace_view in overload.tags and "detach" not in str(overload)
        written = [] if changes_shape else written
        if written and len(written) != len(declared):  # It writes to what it does not return.
            raise unsupported(overload)
        results = self._call(overload, values, [x.dtype for x in declared], is_view and not written)
        for old, new in zip(written, results, strict=False):
            old.write(new.contents)
        return tree_unflatten(written or results, nesting)

    def _call(
        self, overload: Any, values: dict[str, Any], dtypes: list[torch.dtype], is_view: bool
    ) -> list[Held]:
        recorder, name = self._recorder, schemas.name_of(overload)
        first: Any = next(iter(values.values()), None)
        operator, arguments = schemas.operator_for(overload, values) or _decomposition(
            overload, values
        )
        draws = schemas.draws(overload, values)
        is_idle = (
            (operator.role == "cast" and first.dtype == dtypes[0])
            or (name.endswith("dropout") and len(dtypes) == 1 and not draws)
            or (name == "detach" and not recorder.has_gradient)
        )
        if is_idle and not recorder.is_detaching:
            return [first.alias() if is_view else Held(first.contents, first.dtype)]
        if operator.role == "cast":
            return [recorder.cast(name, first, dtypes[0])]
        if draws and self._seed is not None:
            offset = lift(np.uint64(next(self._streams) * _STREAMS_APART % 2**64))
            arguments["seed"] = recorder.held(primitive("add", self._seed, offset), torch.uint64)
        base = first if is_view and isinstance(first, Held) else None
        return recorder.operation(name, operator, arguments, dtypes, base)

    def _region(self, target: Any, args: Any, declared: Any) -> list[Held]:
        if (at := _REGIONS.get(target.name())) is not None:
            return self.run(args[at], args[at + 1 :])
        if target.name() != "cond":
            raise unsupported(target)
        flag, if_true, if_false, operands = args
        if not isinstance(flag, Held):
            return self.run(if_true if flag else if_false, operands)
        # A view is taken again now, outside the branches.
        given = [Held(x.contents, x.dtype) if isinstance(x, Held) else x for x in operands]

        def branch(graph: torch.fx.GraphModule) -> list[Tracer]:
            return list(map(self._recorder.rounded, self.run(graph, given)))

        chosen = reshaped(convert(flag.contents.tracer, BOOL), ())
        results = control.cond(chosen, partial(branch, if_true), partial(branch, if_false))
        pairs = zip(results, tree_leaves(declared), strict=True)
        return [self._recorder.held(x, own.dtype, is_rounded=True) for x, own in pairs]


def _needed(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """All but what only assertions read, which is of no concern, and may be beyond us."""
    needed: dict[torch.fx.Node, None] = {}
    for node in reversed(graph.nodes):
        target = node.target
        is_region = isinstance(target, torch._ops.HigherOrderOperator)
        writes = isinstance(target, torch._ops.OpOverload) and schemas.writes(target)
        is_read = not needed.keys().isdisjoint(node.users)
        if node.op != "call_function" or is_region or writes or is_read:
            needed[node] = None
    return [*reversed(needed)]


def _decomposition(overload: Any, values: dict[str, Any]) -> tuple[AtenOperator, dict[str, Any]]:
    """An underscore keeps the arguments' names apart from those that an operator is given."""
    arguments = {f"_{name}": x for name, x in values.items() if name not in ("generator", "device")}
    return _decomposing(overload), arguments


@cache
def _decomposing(overload: Any) -> AtenOperator:
    def function(dtype: DType, seed: Indices | None = None, **named: Any) -> list[Tracer]:
        arguments = {name[1:]: x for name, x in named.items()}
        if arguments.get("dtype") is not None:
            arguments["dtype"] = their_type(dtype)
        graph, tracers = decomposed(overload, arguments)
        recorder = Recorder(None, has_gradient=True)
        inputs = [recorder.held(x, their_type(x.dtype)) for x in tracers]
        try:
            return [x.contents.tracer for x in Reader(recorder, seed).run(graph, inputs)]
        except UnsupportedError as error:
            raise unsupported(overload) from error

    return AtenOperator(function, "move" if overload.is_view else "compute")
