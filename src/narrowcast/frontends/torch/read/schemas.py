"""What an ATen overload's schema says of a call, and which of our operators takes it."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import torch

from narrowcast.frontends.torch import operators  # noqa: F401
from narrowcast.frontends.torch.operators.registry import OPERATORS, AtenOperator

_RENAMED = {"self": "x", "input": "x", "a": "x", "inp": "x", "from": "from_"}
_NO_BEARING = {
    *("dtype", "out_dtype", "half_to_float", "layout", "device", "pin_memory", "memory_format"),
    *("non_blocking", "copy", "cudnn_enable", "cudnn_enabled", "implicit", "generator"),
    *("sparse", "sparse_grad", "output_dtype", "output_size"),
}
"""The arguments that change no value, or only the type of the result, which is known anyway."""


def name_of(overload: Any) -> str:
    """`add` for `add_.Tensor`, and `__and__` for `__iand__`."""
    name: str = overload.overloadpacket.__name__
    if name.endswith("__"):
        return re.sub("^__i", "__", name)
    return name.removesuffix("_")


def named(
    overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], list[Any]]:
    """What a call reads, by the names in its schema, and the tensors that get its results."""
    schema = overload._schema.arguments
    values = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
    written = [values[x.name] for x in schema if x.alias_info and x.alias_info.is_write]
    return {x.name: values[x.name] for x in schema if x.name in values and not x.is_out}, written


def writes(overload: Any) -> bool:
    operator = OPERATORS.get(name_of(overload))
    return bool(overload._schema.is_mutable or (operator and operator.updates))


def draws(overload: Any, values: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in overload.tags:
        return False
    settings = _defaults(overload) | values
    shares = ("dropout", "dropout_p", *["p"] * ("dropout" in name_of(overload)))
    return all(settings.get(name, True) for name in ("train", "training", *shares))


def operator_for(
    overload: Any, values: dict[str, Any]
) -> tuple[AtenOperator, dict[str, Any]] | None:
    """With the arguments that it takes. None if there is none, or it lacks an option in use."""
    if (operator := OPERATORS.get(name_of(overload))) is None:
        return None
    parameters, defaults = operator.signature.parameters, _defaults(overload)
    arguments = {}
    for name, value in values.items():
        own = "dim" if name == "dims" and name not in parameters else _RENAMED.get(name, name)
        if (measured := {"x": "like", "other": "other_shape"}.get(own)) in parameters:
            arguments[str(measured)] = value.shape
        elif own in parameters and own != "dtype":
            arguments[own] = value
        elif not (name in _NO_BEARING or operator.role == "cast" or _is(value, defaults, name)):
            return None
    needed = {name for name, x in parameters.items() if x.default is x.empty}
    return (operator, arguments) if needed <= {*arguments, "dtype", "seed"} else None


def _is(value: Any, defaults: dict[str, Any], name: str) -> bool:
    return (
        name in defaults and type(value) in (type(defaults[name]), int) and value == defaults[name]
    )


@cache
def _defaults(overload: Any) -> dict[str, Any]:
    return {x.name: x.default_value for x in overload._schema.arguments if x.has_default_value()}
