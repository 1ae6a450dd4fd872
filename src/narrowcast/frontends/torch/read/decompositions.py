"""A rarer operator as a graph of commoner ones, from PyTorch's own tables.

The graph becomes the body of one operation, which works wide and rounds once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowcast.errors import UnsupportedError
from narrowcast.frontends.torch.operators.registry import OPERATORS
from narrowcast.frontends.torch.read.schemas import name_of
from narrowcast.frontends.torch.tensors import their_type
from narrowcast.trace import Tracer


def unsupported(overload: Any) -> UnsupportedError:
    return UnsupportedError(
        f"expected an operator that narrowcast has, or that PyTorch can decompose; got {overload}. "
        "Write it with other operators, or pass a submodule that does not contain it"
    )


def decomposed(
    overload: Any, arguments: dict[str, Any]
) -> tuple[torch.fx.GraphModule, list[Tracer]]:
    """The graph for these arguments, and the tracers among them, which are its inputs."""
    tracers = list(filter(_is_tracer, tree_leaves(arguments)))

    def call(*tensors: torch.Tensor) -> Any:
        # A copy, since the operator may be one that writes.
        remaining = (x.clone() for x in tensors)
        return overload(**tree_map_only(_is_tracer, lambda _: next(remaining), arguments))

    own = {overload: _all()[overload]} if overload in _all() else {}
    blanks = [torch.empty([*map(int, x.shape)], dtype=their_type(x.dtype)) for x in tracers]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            graph = make_fx(call, _of_missing() | own, tracing_mode="fake")(*blanks)
    except Exception as error:
        raise unsupported(overload) from error
    if any(node.target is overload for node in graph.graph.nodes):
        raise unsupported(overload)
    return graph, tracers


def _is_tracer(value: object) -> bool:
    return isinstance(value, Tracer)


@cache
def _all() -> dict[Any, Callable[..., Any]]:
    return {**decomposition_table, **core_aten_decompositions()}


@cache
def _of_missing() -> dict[Any, Callable[..., Any]]:
    return {
        overload: function
        for overload, function in _all().items()
        if hasattr(overload, "overloadpacket") and name_of(overload) not in OPERATORS
    }
