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

from narrowcast.errors import UnsupportedError
from narrowcast.frontends.torch.operators.registry import OPERATORS
from narrowcast.frontends.torch.read.arguments import name_of
from narrowcast.frontends.torch.read.calls import mapped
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
    tracers: list[Tracer] = []
    mapped(lambda x: isinstance(x, Tracer) and tracers.append(x), list(arguments.values()))

    def call(*tensors: torch.Tensor) -> Any:
        # A copy, since the operator may be one that writes.
        remaining = (x.clone() for x in tensors)
        values = mapped(
            lambda x: next(remaining) if isinstance(x, Tracer) else x, [*arguments.values()]
        )
        return overload(**dict(zip(arguments, values, strict=True)))

    own = {overload: _all()[overload]} if overload in _all() else {}
    blanks = [
        torch.empty(tuple(map(int, x.shape)), dtype=getattr(torch, str(x.dtype))) for x in tracers
    ]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            graph = make_fx(call, _of_missing() | own, tracing_mode="fake")(*blanks)
    except Exception as error:
        raise unsupported(overload) from error
    return graph, tracers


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
